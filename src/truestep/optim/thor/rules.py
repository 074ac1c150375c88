"""The two ways in which THOR makes a step of its preconditioned directions."""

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
    """Each direction is as long as its weight, and other parameters follow RMSprop.

    The empirical Fisher matrix gives a good direction but no good length. It shrinks with the
    square of the gradient, so that a raw step grows as a layer's gradient vanishes.
    """

    nesterov = True
    damping = None
    """In proportion to each factor."""

    ROW_LENGTHS = 0.01, 2.0
    """The bounds on a weight's RMS row length, as far as it sets a step's length. The lower lets a
    weight of zeros start. Without the upper, a weight before a norm layer grows exponentially."""

    LONGEST_ROW = 8.0
    """Of a direction, in the weight's RMS rows. Else the few rows of a large embedding that a batch
    uses would take the whole length."""

    OTHERS_SIZE, OTHERS_DECAY = 0.05, 0.99
    """The RMS of an element's direction where there are no factors, and the decay of its mean."""

    def factor_decay(self, refreshes: int) -> float:
        """Low at first, while the factors change quickly."""
        return min(refreshes / (refreshes + 8), 0.9)

    def measure(self, direction: Tensor, gradient: Tensor, weight: Tensor, lr: float) -> Tensor:
        """The weight's length over the direction's. Only `weight` may be sharded."""
        length = shards.whole(torch.linalg.vector_norm(weight, dtype=_at_least_fp32(weight)))
        row = (length / math.sqrt(len(weight))).clamp(*self.ROW_LENGTHS)
        rows = torch.linalg.vector_norm(direction.flatten(1), dim=1)
        own_row = torch.maximum(rows.square().mean().sqrt(), rows.max() / self.LONGEST_ROW)
        return row / own_row.clamp_min(_SHORTEST_ROW)

    def set_lengths(self, directions: Sequence[Tensor], measures: Sequence[Tensor]) -> None:
        for direction, ratio in zip(directions, measures, strict=True):
            direction.mul_(ratio)

    def without_factors(
        self, gradients: list[Tensor], states: list[dict[str, Any]]
    ) -> list[Tensor]:
        gradients = [each.to_dense() if each.is_sparse else each for each in gradients]
        squares = [size.to(_at_least_fp32(size)) for size in private.foreach_abs(gradients)]
        private.foreach_mul_(squares, squares)
        for square, state in zip(squares, states, strict=True):
            if "mean_square" not in state:
                state["mean_square"], state["squares"] = torch.zeros_like(square), 0
            state["squares"] += 1
        means = [state["mean_square"] for state in states]
        shares = [max(1 - self.OTHERS_DECAY, 1 / state["squares"]) for state in states]
        private.foreach_lerp_(all_local(means), all_local(squares), shares)
        divisors = private.foreach_sqrt(means)
        private.foreach_add_(divisors, _EPSILON)
        private.foreach_div_(divisors, self.OTHERS_SIZE)
        return list(private.foreach_div(gradients, divisors))


@dataclass(frozen=True)
class PublishedRule:
    """Directions keep their own length, up to the KL clip, and other parameters their gradient."""

    kl_clip: float | None
    nesterov = False
    damping = 0.003

    def factor_decay(self, refreshes: int) -> float:
        return 0.9

    def measure(self, direction: Tensor, gradient: Tensor, weight: Tensor, lr: float) -> Tensor:
        """The layer's share of the step's divergence."""
        return (direction * gradient).sum() * lr**2

    def set_lengths(self, directions: Sequence[Tensor], measures: Sequence[Tensor]) -> None:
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
