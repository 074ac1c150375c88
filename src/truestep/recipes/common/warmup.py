"""The warm-up of the recipes whose rate falls over the whole run."""

import warnings
from collections.abc import Callable

import truestep as ts

_NOTABLE_DROP = 0.1


def warmed_up(
    falling: Callable[[int], ts.schedules.Schedule], total_steps: int, steps: int, *, overlap: bool
) -> ts.schedules.Schedule:
    """A line up to the peak over `steps`, and then `falling(length)` over the rest of the run.

    With `overlap` the fall starts at step 0 and the warm-up replaces its start, as in MindSpore's
    model zoo. The rate then drops where the warm-up ends.
    """
    if not overlap:
        fall = falling(max(total_steps - steps, 1))
        return ts.schedules.ramp(lambda step: fall(max(step - steps, 0)), steps)
    fall = falling(total_steps)
    if steps < total_steps and (drop := 1 - fall(steps) / fall(0)) > _NOTABLE_DROP:
        message = f"With warmup_overlaps=true the rate drops by {drop:.0%} when the warm-up ends."
        warnings.warn(message, stacklevel=1)
    return ts.schedules.ramp(fall, steps)
