"""The result of `Trainer.explain_next_step`, and the ranking of its samples."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

HUGE = 20
"""A sample counts as huge if its largest value is at least this many times the median sample's."""


@dataclasses.dataclass
class SampleFinding:
    """The measurements of one sample of a step, from running that sample alone.

    Attributes:
        position: The sample's position in the step, from 0.
        index: The sample's index in the dataset, or None if the data has no indices.
        name: The sample's name, or None if the dataset gives no names.
        loss: The sample's loss, or None if the network or the loss refuses a batch of one.
        grad_norm: The norm of the sample's gradient, or None in the same case.
        weight: The number of items, such as tokens, that the sample's loss is the mean of.
        size: The sample's largest absolute value, divided by that of the step's median sample.
        has_finite_values: Whether the sample's tensors are free of NaN and infinity.
        share: The mean of the sample's share of the summed losses and of the summed gradient norms.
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
        """Whether the sample's loss and gradient are finite, or its values if it was not run."""
        if self.loss is None or self.grad_norm is None:
            return self.has_finite_values
        return not self.weight or math.isfinite(self.loss + self.grad_norm)

    @property
    def fault(self) -> str | None:
        """What is wrong with the sample, in words, or None. A high loss alone is not a fault."""
        if not (self.is_finite or self.has_finite_values):
            return "it holds NaN or infinity"
        if self.size >= HUGE:
            return f"its values are {float(f'{self.size:.2g}'):,g} times the usual"
        if not self.is_finite:
            return f"its {'gradient' if math.isfinite(self.loss or 0) else 'loss'} is not finite"
        return None


@dataclasses.dataclass
class Explanation:
    """The samples and layers that contribute most to one step.

    Attributes:
        step: The step's number, from 1.
        epoch: The number of the step's epoch, from 1.
        samples: All the step's samples, the likeliest cause of a bad step first.
        layers: Each layer's share of the squared gradient norm, the largest first. It is empty if
            the loss or the gradient is not finite.
        not_finite: Where NaN or infinity first appears in the passes, in words, or None.
    """

    step: int
    epoch: int
    samples: list[SampleFinding]
    layers: dict[str, float]
    not_finite: str | None


def ranked(samples: Sequence[SampleFinding]) -> list[SampleFinding]:
    """Set each sample's `share` of loss and gradient, and return them, most suspect first.

    Samples that are not finite come first, then those with values of at least `HUGE` times the
    median sample's, then the rest by their share.
    """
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
