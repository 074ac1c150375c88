"""THOR's refresh: from one step's sums of outer products to the layers' new curvatures.

Each stage runs for all layers before the next begins. So how often the host waits for the device
depends on the number of block sizes, and not on the number of layers.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from truestep._support.floats import widest_float_dtype
from truestep.optim.thor.factors import Curvature, Damped, FactorSums, invert_all, with_shape
from truestep.optim.thor.layers import Layer

RELATIVE_DAMPING = 1.0, 0.15
"""The damping of the left and the right factor, as multiples of their mean eigenvalues."""

FEW_POSITIONS = 512
"""The most uses of the average weight in a step at which `block_size="auto"` takes narrow blocks.

Multiplying a gradient by both inverses costs as much as the layer's forward and backward pass over
two thirds of a block's size in positions. With more positions, narrow blocks would save little.
"""

_TINY = torch.finfo(torch.float32).tiny


class Refresh(NamedTuple):
    """One refresh of the factors.

    Attributes:
        layers: The layers by name.
        old: The curvatures from before the refresh, for the layers that have been measured.
        damping: λ, or None for a damping in proportion to each factor.
        decay: The share of a running factor that is kept.
        narrows: Whether a layer that is measured for the first time may get narrow blocks.
        invert_above, freeze_below: The thresholds on the relative change of a layer's trace.
    """

    layers: Mapping[str, Layer]
    old: Mapping[str, Curvature]
    damping: float | None
    decay: float
    narrows: bool
    invert_above: float
    freeze_below: float

    def __call__(
        self, sums: Mapping[str, FactorSums], items: Tensor | float | None
    ) -> dict[str, Curvature]:
        """Return the new curvature of each layer that was measured.

        `items` is how many items the step's mean loss covers. None stands for each layer's batch
        size.
        """
        # A block's place in a batch can change its rounding, so all ranks must use one order.
        sums = {name: sums[name] for name in sorted(sums)}
        factors = dict(self._averaged(sums, None if items is None else float(items)))
        measures = iter(_read([each for pair in factors.values() for each in _measures(*pair)]))
        new, inverted, damped = {}, [], list[Damped]()
        for name, (left, right) in factors.items():
            of_left, of_right, block_norms = itertools.islice(measures, 3)
            trace = sum(a * b for a, b in zip(of_left, of_right, strict=True))
            trace += (self.damping or 0) * math.prod(self.layers[name].shape)
            # Outer products can overflow although the gradients are finite. No entry of a factor
            # exceeds its diagonal's largest, so the trace shows that, and the old factors are kept.
            if not math.isfinite(trace):
                continue
            old = self.old.get(name)
            change = abs(trace / old.inverted_trace - 1) if old and old.inverted_trace else math.inf
            if old and change < self.invert_above:
                frozen = change < self.freeze_below
                new[name] = dataclasses.replace(old, left=left, right=right, frozen=frozen)
            else:
                inverted.append((name, trace))
                damped += self._damped(left, right, sum(of_left), sum(of_right), fmean(block_norms))
        inverses = iter(invert_all(damped))
        for name, trace in inverted:
            new[name] = Curvature(*factors[name], next(inverses), next(inverses), trace)
        return new

    def _averaged(
        self, sums: Mapping[str, FactorSums], items: float | None
    ) -> Iterator[tuple[str, tuple[Tensor, Tensor]]]:
        """Yield each measured layer's name, and its running factors with this step's averaged in.

        A step's factors are the mean outer products, each multiplied by √P. P is the number of
        positions per item of the loss, and the Fisher matrix is about P times the Kronecker product
        of the two means. Sharing P evenly between the factors gives THOR's damping of a
        convolution, √(λ / P), and its division of the direction by P.
        """
        counts = _read([each.counts for each in sums.values()])
        sizes = [math.prod(self.layers[name].shape) for name in sums]
        uses = sum(size * positions for size, (positions, _) in zip(sizes, counts, strict=True))
        measured = sum(
            size for size, (positions, _) in zip(sizes, counts, strict=True) if positions
        )
        narrows = self.narrows and uses <= FEW_POSITIONS * measured
        for (name, each), (positions, examples) in zip(sums.items(), counts, strict=True):
            if not positions:
                continue
            divisor = math.sqrt(positions * (examples if items is None else items))
            left, right = each.left / divisor, each.right / divisor
            old = self.old.get(name)
            if old or narrows:
                shapes = old.shapes if old else self.layers[name].narrowed_shapes()
                left, right = with_shape(left, shapes[0]), with_shape(right, shapes[1])
            if old:
                left.lerp_(old.left.to(left.device), self.decay)
                right.lerp_(old.right.to(left.device), self.decay)
            yield name, (left, right)

    def _damped(
        self, left: Tensor, right: Tensor, left_trace: float, right_trace: float, block_norm: float
    ) -> tuple[Damped, Damped]:
        """Return the two matrices to invert. `block_norm` is the right factor's mean over blocks.

        Without a λ, the factors are scaled to a mean eigenvalue of 1. Inputs with a nonzero mean,
        or with much in common, put most of the right factor's trace into one eigenvalue of each
        block. That eigenvalue, estimated by the block's Frobenius norm, is left out of the mean, so
        that the damping doesn't swamp the smaller ones.
        """
        if self.damping is not None:
            return Damped(left, 1, self.damping**0.5), Damped(right, 1, self.damping**0.5)
        left_mean = max(left_trace / math.prod(left.shape[:-1]), _TINY)
        right_mean = max(right_trace / math.prod(right.shape[:-1]), _TINY)
        others = max(1 - block_norm / right_mean / right.shape[-1], 0.02)
        of_left, of_right = RELATIVE_DAMPING
        return Damped(left, left_mean, of_left), Damped(right, right_mean, of_right * others)


def _measures(left: Tensor, right: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return each group's trace of both factors, and the Frobenius norm of each right block."""
    dtype = widest_float_dtype(left.device)
    return (
        left.diagonal(0, -2, -1).sum((1, 2), dtype=dtype),
        right.diagonal(0, -2, -1).sum((1, 2), dtype=dtype),
        torch.linalg.vector_norm(right, dim=(2, 3), dtype=dtype).view(-1),
    )


def _read(vectors: Sequence[Tensor]) -> list[list[float]]:
    """Return the values of several 1-D tensors, with one wait for the device."""
    if not vectors:
        return []
    values = iter(torch.cat([each.to(vectors[0].device) for each in vectors]).tolist())
    return [list(itertools.islice(values, each.shape[0])) for each in vectors]
