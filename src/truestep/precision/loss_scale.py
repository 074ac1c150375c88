"""The loss scale, which keeps small fp16 gradients from rounding to zero."""

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.checks import check_choice, check_count, check_flag, check_number
from truestep._support.stateful import SavedState, Stateful, Write
from truestep.errors import InputError

FLOAT32_MAX = torch.finfo(torch.float32).max


@dataclasses.dataclass(frozen=True)
class DynamicLossScale:
    """A policy for a loss scale that grows after finite steps and shrinks after overflows.

    Pass it to `create_trainer` as `loss_scale`. The scale never falls below 1.

    MindSpore's default is `DynamicLossScale(2**24)`. The default of Paddle's `decorate` is
    `DynamicLossScale(2**15, growth_interval=1000, backoff_factor=0.8, backoff_after=2)`.

    Args:
        initial: The first scale, at least 1.
        growth_factor: The factor by which the scale grows, at least 1.
        growth_interval: The number of finite steps in a row after which the scale grows.
        backoff_factor: The factor by which the scale shrinks, between 0 and 1.
        backoff_after: The number of overflows in a row after which the scale shrinks.
    """

    initial: float = 65536.0
    growth_factor: float = 2.0
    growth_interval: int = 2000
    backoff_factor: float = 0.5
    backoff_after: int = 1

    def __post_init__(self) -> None:
        check_number("The initial loss_scale", self.initial, least=1, below=FLOAT32_MAX)
        check_number("growth_factor", self.growth_factor, least=1)
        check_count("growth_interval", self.growth_interval)
        check_number("backoff_factor", self.backoff_factor, above=0, below=1)
        check_count("backoff_after", self.backoff_after)


def resolve_loss_scale(
    loss_scale_type: str,
    loss_scale: float | DynamicLossScale | None,
    drop_overflow_update: bool,
    dtype: torch.dtype,
) -> float | DynamicLossScale:
    """Return the fixed scale or the dynamic policy that `create_trainer`'s options ask for."""
    kind = check_choice("loss_scale_type", loss_scale_type, ("auto", "fixed", "dynamic"))
    if isinstance(loss_scale, DynamicLossScale):
        if kind == "fixed":
            raise InputError(
                f"loss_scale_type='fixed' contradicts loss_scale={loss_scale!r}. "
                "Pass a number, or loss_scale_type='dynamic'."
            )
        policy = loss_scale
    else:
        if loss_scale is not None:
            loss_scale = check_number("loss_scale", loss_scale, least=1, below=FLOAT32_MAX)
        if kind == "fixed" or (kind == "auto" and dtype != torch.float16):
            return loss_scale or 1.0
        policy = DynamicLossScale(loss_scale) if loss_scale else DynamicLossScale()
    if not check_flag("drop_overflow_update", drop_overflow_update):
        raise InputError(
            "drop_overflow_update=False contradicts a dynamic loss scale, which finds its value "
            "by skipping overflows. Pass loss_scale_type='fixed', or drop_overflow_update=True."
        )
    return policy


class LossScale(Stateful):
    """The current loss scale, with the counters that drive a dynamic policy, all on the device.

    Attributes:
        policy: The dynamic policy, or None for a fixed scale.
        is_one: Whether the scale is fixed at 1, so that gradients need no unscaling.
        value: The scale, as a float32 scalar that is updated in place.
    """

    def __init__(self, setting: float | DynamicLossScale, device: torch.device) -> None:
        self.policy = setting if isinstance(setting, DynamicLossScale) else None
        self.is_one = setting == 1
        first = setting.initial if isinstance(setting, DynamicLossScale) else setting
        self.value = torch.tensor(first, dtype=torch.float32, device=device)
        self._clean = torch.zeros((), dtype=torch.int64, device=device)
        self._overflows = torch.zeros_like(self._clean)

    def writes(self, finite: Tensor, has_targets: Tensor | bool) -> list[Write]:
        """Return the calls that will update the scale and its counters after a step.

        Args:
            finite: A boolean scalar that says whether the step had items, and was finite.
            has_targets: Whether the step had any item to learn from. A step without items does not
                count as an overflow.
        """
        policy = self.policy
        if policy is None:
            return []
        overflowed = ~finite & has_targets
        clean = (self._clean + finite).masked_fill_(overflowed, 0)
        overflows = (self._overflows + overflowed).masked_fill_(finite, 0)
        grow = clean >= policy.growth_interval
        shrink = overflows >= policy.backoff_after
        grown = self.value * policy.growth_factor
        shrunk = (self.value * policy.backoff_factor).clamp_(min=1)
        kept = torch.where(grow & (grown <= FLOAT32_MAX), grown, self.value)
        counts = [clean.masked_fill_(grow, 0), overflows.masked_fill_(shrink, 0)]
        return [
            functools.partial(torch.where, shrink, shrunk, kept, out=self.value),
            functools.partial(private.foreach_copy_, [self._clean, self._overflows], counts),
        ]

    def shared_state(self) -> dict[str, Any]:
        counts = {"clean": int(self._clean), "overflows": int(self._overflows)}
        return {"loss_scale": {"value": float(self.value)} | counts}

    def restore(self, saved: SavedState) -> None:
        if "loss_scale" not in saved.changed_options:
            state = saved.entries["loss_scale"]
            self.value.fill_(state["value"])
            self._clean.fill_(state["clean"])
            self._overflows.fill_(state["overflows"])
