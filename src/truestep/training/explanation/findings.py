"""What an explanation holds, and how its samples are ranked."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

HUGE = 20
"""A sample's values are huge from this many times those of the step's median sample."""


@dataclasses.dataclass
class SampleFinding:
    """One sample, taken on its own.

    Attributes:
        position: Its place in the step, from 0.
        index, name: In the dataset, where that has them.
        loss, grad_norm: None if the network or the loss refuses a batch of one.
        weight: How many items its loss covers, such as tokens.
        size: Its largest value, over that of the step's median sample.
        has_finite_values: Whether the sample itself is free of NaN and infinity.
        share: The mean of its shares of the step's loss and of the samples' gradient norms.
    """

    position: int
    index: Any = None
    name: str | None = None
    loss: float | None = None
    grad_norm: float | None = None
    weight: float = 1.0
    size: float = 1.0
    has_finite_values: bool = True
    share: float = 0.0

    @property
    def is_finite(self) -> bool:
        if self.loss is None or self.grad_norm is None:
            return self.has_finite_values
        return not self.weight or math.isfinite(self.loss + self.grad_norm)

    @property
    def fault(self) -> str | None:
        """What is wrong with it, other than that it is hard."""
        if not (self.is_finite or self.has_finite_values):
            return "it holds NaN or infinity"
        if self.size >= HUGE:
            return f"its values are {float(f'{self.size:.2g}'):,g} times the usual"
        if not self.is_finite:
            return f"its {'gradient' if math.isfinite(self.loss or 0) else 'loss'} is not finite"
        return None


@dataclasses.dataclass
class Explanation:
    """What is behind a step.

    Attributes:
        samples: All of them, the likeliest cause first.
        layers: Each layer's share of the squared gradient norm, the largest first. Empty if the
            gradient is not finite.
        not_finite: Where NaN or infinity first appears in the passes, in words.
    """

    step: int
    epoch: int
    samples: list[SampleFinding]
    layers: dict[str, float]
    not_finite: str | None


def ranked(samples: Sequence[SampleFinding]) -> list[SampleFinding]:
    """Those that are not finite, then the huge ones, then the rest by their shares."""
    measured = [s for s in samples if s.is_finite and s.weight and s.loss is not None]
    floor = min([0.0, *(s.loss or 0 for s in measured)])  # A density's loss may be negative.
    losses = [s.weight * ((s.loss or 0) - floor) for s in measured]
    norms = [s.weight * (s.grad_norm or 0) for s in measured]
    for parts in (losses, norms):
        total = sum(parts)
        for sample, part in zip(measured, parts, strict=True):
            sample.share += part / total / 2 if total else 0.0

    def badness(s: SampleFinding) -> tuple[Any, ...]:
        is_source = not (s.is_finite or s.has_finite_values)
        return is_source, not s.is_finite, s.size if s.size >= HUGE else 0, s.share

    return sorted(samples, key=badness, reverse=True)
