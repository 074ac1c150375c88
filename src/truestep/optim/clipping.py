"""Gradient clipping: once a step, on the unscaled and averaged gradient."""

import dataclasses
import warnings
from collections.abc import Sequence

from truestep._support.checks import check_number
from truestep.optim.gradients import Gradients

DEFAULT_CLIP_VALUE = 15.0


@dataclasses.dataclass(frozen=True)
class Clip:
    """The base class of the ways to clip a step's gradients, given as `clip_grad=[...]`.

    Args:
        limit: The largest value or norm that is left unchanged. It must be above 0.
    """

    limit: float

    def __post_init__(self) -> None:
        check_number(f"The limit of {type(self).__name__}", self.limit, above=0)

    def _apply(self, gradients: Gradients) -> None:
        raise NotImplementedError


class ClipValue(Clip):
    """Gradient clipping that clamps every element to `[-limit, limit]`.

    Args:
        limit: The largest absolute value of an element.
    """

    def _apply(self, gradients: Gradients) -> None:
        gradients.clamp(self.limit)


class ClipNorm(Clip):
    """Gradient clipping by the global L2 norm, taken over all gradients together.

    Every gradient is multiplied by `limit / max(norm, limit)`.

    Args:
        limit: The largest global norm.
    """

    def _apply(self, gradients: Gradients) -> None:
        if not gradients.is_norm_within(self.limit):  # Even a divisor of 1 costs the update time.
            gradients.divide((gradients.norm() / self.limit).clamp_(min=1))


class ClipTensorNorm(Clip):
    """Gradient clipping by the L2 norm of each parameter's gradient separately.

    Each gradient is multiplied by `limit / max(norm, limit)`.

    Args:
        limit: The largest norm of one parameter's gradient.
    """

    def _apply(self, gradients: Gradients) -> None:
        gradients.divide_each((gradients.norms() / self.limit).clamp_(min=1))


def resolve_clips(clip_grad: bool | Clip | Sequence[Clip], clip_value: float) -> list[Clip]:
    """Turn `create_trainer`'s `clip_grad` and `clip_value` into the clips to apply, in order."""
    limit = check_number("clip_value", clip_value, above=0)
    if clip_grad is True:
        return [ClipNorm(limit)]
    clips = [] if clip_grad is False else [clip_grad] if isinstance(clip_grad, Clip) else clip_grad
    if not isinstance(clips, list | tuple) or not all(isinstance(clip, Clip) for clip in clips):
        raise TypeError(
            "clip_grad must be True, False or a sequence of ClipValue, ClipNorm and "
            f"ClipTensorNorm, got {clip_grad!r}."
        )
    if limit != DEFAULT_CLIP_VALUE:
        warnings.warn(
            f"clip_value={clip_value!r} has no effect without clip_grad=True.", stacklevel=4
        )
    return list(clips)
