"""A linear warm-up for the recipes whose learning rate decays over the whole run."""

import warnings
from collections.abc import Callable

import truestep as ts

_NOTABLE_DROP = 0.1


def warmed_up(
    falling: Callable[[int], ts.schedules.Schedule], total_steps: int, steps: int, *, overlap: bool
) -> ts.schedules.Schedule:
    """Return a schedule that rises linearly for `steps`, and then decays until `total_steps`.

    `falling(length)` builds the decay for that many steps. With `overlap` the decay starts at step
    0 and the warm-up replaces its start, as in MindSpore's model zoo. The rate then drops where the
    warm-up ends.
    """
    if not overlap:
        fall = falling(max(total_steps - steps, 1))
        return ts.schedules.ramp(lambda step: fall(max(step - steps, 0)), steps)
    fall = falling(total_steps)
    if steps < total_steps and (drop := 1 - fall(steps) / fall(0)) > _NOTABLE_DROP:
        message = f"With warmup_overlaps=true the rate drops by {drop:.0%} when the warm-up ends."
        warnings.warn(message, stacklevel=1)
    return ts.schedules.ramp(fall, steps)


def warmup_stable_decay(
    lr: float, total_steps: int, warmup_steps: int, cooldown: float
) -> ts.schedules.Schedule:
    """Return a schedule that rises linearly to `lr`, holds it, and then falls linearly to 0.

    The fall takes the last fraction `cooldown` of the run, but never begins before the warm-up
    ends.
    """
    decay_steps = min(cooldown * total_steps, max(total_steps - warmup_steps, 0))
    return ts.schedules.ramp(ts.schedules.wsd(lr, total_steps, 0, decay_steps), warmup_steps)
