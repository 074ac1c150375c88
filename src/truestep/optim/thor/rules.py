"""THOR's default and published rules for scaling preconditioned gradients into a step."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep._support import private, shards
from truestep._support.tensors import all_dense_fp32, all_local

_EPSILON = 1e-8
_SHORTEST_ROW = 1e-16
"""Well above the length whose square is zero in fp32."""


class Preconditioned(NamedTuple):
    """One layer's direction, before its length is set.

    Attributes:
        direction: The preconditioned gradient. It is sharded if `weight` is.
        weight: The parameter, or the layer's rows of it.
        measure: What the rule's `measure` returned for the whole direction.
    """

    direction: Tensor
    weight: Tensor
    measure: Tensor


class RelativeRule:
    """THOR's default rule, which scales each preconditioned gradient to the norm of its weight.

    The empirical Fisher matrix gives a good direction but a poor length. It shrinks with the square
    of the gradient, so an unscaled step would grow as a layer's gradient vanishes. Parameters
    without Kronecker factors follow RMSprop.
    """

    nesterov = True
    narrows_blocks = True
    damping = None
    """None stands for a damping in proportion to each factor's mean eigenvalue."""

    ROW_LENGTHS = 0.01, 2.0
    """The range to which a weight's RMS row norm is clamped before it sets the step's length.
    The lower bound lets a weight of zeros move. Without the upper bound, a weight that a
    normalisation layer follows would grow exponentially."""

    LONGEST_ROW = 8.0
    """The largest norm of a direction's row, as a multiple of the weight's RMS row norm. Otherwise
    the few rows of a large embedding that a batch uses would take the whole length."""

    RMSPROP_SIZE, RMSPROP_DECAY = 0.05, 0.99
    """For parameters without factors: the RMS size of an element's direction, and the decay of the
    running mean of squared gradients."""

    def factor_decay(self, refreshes: int) -> float:
        """Return the share of the running factors to keep: low at first, while they change fast."""
        return min(refreshes / (refreshes + 8), 0.9)

    def measure(self, direction: Tensor, gradient: Tensor, lr: float) -> Tensor:
        """Return the norm of each of the direction's rows."""
        return torch.linalg.vector_norm(direction, dim=tuple(range(1, direction.ndim)))

    def set_lengths(self, layers: Sequence[Preconditioned]) -> None:
        """Scale each direction in place to its weight's norm, within the limits on rows."""
        for device in dict.fromkeys(each.measure.device for each in layers):
            directions, weights, rows = zip(
                *(each for each in layers if each.measure.device == device), strict=True
            )
            ratios = self._ratios_on_host if device.type == "cpu" else self._ratios_on_device
            private.foreach_mul_(all_local(list(directions)), ratios(_norms(weights), rows))

    def _ratios_on_device(self, norms: Sequence[Tensor], rows: tuple[Tensor, ...]) -> Sequence[Any]:
        """Return each direction's multiplier, given its weight's norm and its rows' norms."""
        lengths = [*norms, *private.foreach_norm(rows), *private.foreach_norm(rows, math.inf)]
        weight, direction, longest = torch.stack(lengths).view(3, -1)
        roots = _square_roots(tuple(each.shape[0] for each in rows), weight.device)
        direction_row = torch.maximum(direction / roots, longest / self.LONGEST_ROW)
        row = (weight / roots).clamp(*self.ROW_LENGTHS)
        return (row / direction_row.clamp_min(_SHORTEST_ROW)).unbind()

    def _ratios_on_host(self, norms: Sequence[Tensor], rows: tuple[Tensor, ...]) -> Sequence[Any]:
        """Return the same as `_ratios_on_device`, in floats, which cost a CPU less than tensors."""
        ratios, (least, most) = [], self.ROW_LENGTHS
        for norm, lengths in zip(map(float, norms), map(Tensor.tolist, rows), strict=True):
            root = math.sqrt(len(lengths))
            direction_row = max(math.hypot(*lengths) / root, max(lengths) / self.LONGEST_ROW)
            ratios.append(min(max(norm / root, least), most) / max(direction_row, _SHORTEST_ROW))
        return ratios

    def without_factors(
        self, gradients: list[Tensor], states: list[dict[str, Any]]
    ) -> list[Tensor]:
        """Return RMSprop's directions for parameters without factors, and update their `states`."""
        sizes = gradients
        if not all_dense_fp32(gradients):
            sizes = [each.to(_at_least_fp32(each)) for each in private.foreach_abs(gradients)]
        squares = list(private.foreach_mul(sizes, sizes))
        for square, state in zip(squares, states, strict=True):
            if "mean_square" not in state:
                state["mean_square"], state["squares"] = torch.zeros_like(square), 0
            state["squares"] += 1
        means = [state["mean_square"] for state in states]
        kept = [min(self.RMSPROP_DECAY, 1 - 1 / state["squares"]) for state in states]
        # The squares become the new means, so that a step which fails leaves the old means intact.
        private.foreach_lerp_(all_local(squares), all_local(means), kept)
        for square, state in zip(squares, states, strict=True):
            state["mean_square"] = square
        divisors = private.foreach_sqrt(squares)
        private.foreach_add_(divisors, _EPSILON)
        private.foreach_div_(divisors, self.RMSPROP_SIZE)
        return list(private.foreach_div(gradients, divisors))


@dataclass(frozen=True)
class PublishedRule:
    """The rule of the THOR paper: preconditioned gradients are shortened only by the KL clip.

    Parameters without Kronecker factors move along their plain gradient.
    """

    kl_clip: float | None
    nesterov = narrows_blocks = False
    damping = 0.003

    def factor_decay(self, refreshes: int) -> float:
        return 0.9

    def measure(self, direction: Tensor, gradient: Tensor, lr: float) -> Tensor:
        """Return lr² ⟨direction, gradient⟩, this layer's term in the step's KL divergence."""
        return (direction * gradient).sum() * lr**2

    def set_lengths(self, layers: Sequence[Preconditioned]) -> None:
        """Shorten all directions by one factor, so that the step's KL is at most `kl_clip`."""
        if self.kl_clip is not None and layers:
            total = torch.stack(
                [each.measure.to(layers[0].measure.device) for each in layers]
            ).sum()
            factor = (self.kl_clip / total.abs()).sqrt().clamp_max(1)
            for each in layers:
                each.direction.mul_(factor.to(each.direction.device))

    def without_factors(
        self, gradients: list[Tensor], states: list[dict[str, Any]]
    ) -> list[Tensor]:
        return gradients


def _norms(weights: Sequence[Tensor]) -> Sequence[Tensor]:
    """Return each weight's norm over all of its shards, in fp32 or wider."""
    if all_dense_fp32(weights) and not any(map(private.is_sharded, weights)):
        return private.foreach_norm(list(weights))
    return [shards.whole(torch.linalg.vector_norm(w, dtype=_at_least_fp32(w))) for w in weights]


@functools.lru_cache(maxsize=16)  # Copying them to a GPU makes the host wait.
def _square_roots(counts: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(counts, dtype=torch.float32, device=device).sqrt()


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
