"""THOR's default and published rules for scaling preconditioned gradients into a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from truestep._support import private, shards
from truestep._support.tensors import all_local

_EPSILON = 1e-8
_SHORTEST_ROW = 1e-16
"""Well above the length whose square is zero in fp32."""


class RelativeRule:
    """THOR's default rule, which scales each preconditioned gradient to the norm of its weight.

    The empirical Fisher matrix gives a good direction but a poor length. It shrinks with the square
    of the gradient, so an unscaled step would grow as a layer's gradient vanishes. Parameters
    without Kronecker factors follow RMSprop.
    """

    nesterov = True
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

    def measure(self, direction: Tensor, gradient: Tensor, weight: Tensor, lr: float) -> Tensor:
        """Return the factor that scales `direction` to the norm of `weight`.

        `ROW_LENGTHS` and `LONGEST_ROW` limit it. `weight` may be sharded, but `direction` must be
        whole.
        """
        length = shards.whole(torch.linalg.vector_norm(weight, dtype=_at_least_fp32(weight)))
        row = (length / math.sqrt(len(weight))).clamp(*self.ROW_LENGTHS)
        rows = torch.linalg.vector_norm(direction.flatten(1), dim=1)
        direction_row = torch.maximum(rows.square().mean().sqrt(), rows.max() / self.LONGEST_ROW)
        return row / direction_row.clamp_min(_SHORTEST_ROW)

    def set_lengths(self, directions: Sequence[Tensor], measures: Sequence[Tensor]) -> None:
        """Multiply each direction in place by its factor from `measure`."""
        for direction, ratio in zip(directions, measures, strict=True):
            direction.mul_(ratio)

    def without_factors(
        self, gradients: list[Tensor], states: list[dict[str, Any]]
    ) -> list[Tensor]:
        """Return RMSprop's directions for parameters without factors, and update their `states`."""
        gradients = [each.to_dense() if each.is_sparse else each for each in gradients]
        squares = [size.to(_at_least_fp32(size)) for size in private.foreach_abs(gradients)]
        private.foreach_mul_(squares, squares)
        for square, state in zip(squares, states, strict=True):
            if "mean_square" not in state:
                state["mean_square"], state["squares"] = torch.zeros_like(square), 0
            state["squares"] += 1
        means = [state["mean_square"] for state in states]
        shares = [max(1 - self.RMSPROP_DECAY, 1 / state["squares"]) for state in states]
        private.foreach_lerp_(all_local(means), all_local(squares), shares)
        divisors = private.foreach_sqrt(means)
        private.foreach_add_(divisors, _EPSILON)
        private.foreach_div_(divisors, self.RMSPROP_SIZE)
        return list(private.foreach_div(gradients, divisors))


@dataclass(frozen=True)
class PublishedRule:
    """The rule of the THOR paper: preconditioned gradients are shortened only by the KL clip.

    Parameters without Kronecker factors move along their plain gradient.
    """

    kl_clip: float | None
    nesterov = False
    damping = 0.003

    def factor_decay(self, refreshes: int) -> float:
        return 0.9

    def measure(self, direction: Tensor, gradient: Tensor, weight: Tensor, lr: float) -> Tensor:
        """Return lr² ⟨direction, gradient⟩, this layer's term in the step's KL divergence."""
        return (direction * gradient).sum() * lr**2

    def set_lengths(self, directions: Sequence[Tensor], measures: Sequence[Tensor]) -> None:
        """Shorten all directions by one factor, so that the step's KL is at most `kl_clip`."""
        if self.kl_clip is not None and directions:
            total = torch.stack([each.to(measures[0].device) for each in measures]).sum()
            factor = (self.kl_clip / total.abs()).sqrt().clamp_max(1)
            for direction in directions:
                direction.mul_(factor.to(direction.device))

    def without_factors(
        self, gradients: list[Tensor], states: list[dict[str, Any]]
    ) -> list[Tensor]:
        return gradients


def _at_least_fp32(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)
