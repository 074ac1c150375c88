"""The moments at which a step goes from one part or layer to the next, by the device's clock."""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from truestep._support.private_profiling import trace_range
from truestep.devices import Device

PARTS = ("data", "forward", "backward", "reduce", "update", "hooks")

Place = tuple[str | None, str | None]
"""A part of the step, or None for work that is no part of it, and the path of a layer, or None."""


class Timeline:
    """Divides all the time from `start` to the last `end_step` among the parts of a step.

    On a GPU a moment is an event in its queue, so the host never waits. A part's time is then how
    long the device worked on that part, or stood idle until the host had got through it.

    Attributes:
        part, layer: Where the step is at present. Both are None before `start`.
        steps: The numbers of the steps that have ended.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self.part: str | None = None
        self.layer: str | None = None
        self.steps: list[int] = []
        self._moments: list[tuple[Any, Place]] = []
        self._in_whole_steps = 0
        self._step_range, self._part_range = contextlib.ExitStack(), contextlib.ExitStack()

    def start(self, step: int, part: str) -> None:
        """Begin to time the step of that number, in `part`."""
        self._step_range.enter_context(trace_range(f"step {step}"))
        self._switch(part)

    def end_step(self, step: int) -> None:
        """End the step, and time nothing until the next `start`."""
        self.stop()
        self.steps.append(step)
        self._in_whole_steps = len(self._moments)

    def stop(self) -> None:
        self._switch(None)
        self._step_range.close()

    def enter(self, part: str) -> None:
        """Go on to another part, unless nothing is being timed."""
        if self.part not in (None, part) and not self._device.is_capturing():
            self._switch(part)

    @contextlib.contextmanager
    def inside(self, part: str | None) -> Iterator[None]:
        """Count the block as `part`, or not at all if that is None, and then go back."""
        if (outer := self.part) is None or self._device.is_capturing():
            yield
            return
        self._switch(part)
        try:
            yield
        finally:
            self._switch(outer)

    def mark(self, part: str | None, layer: str | None) -> None:
        """Go on to a layer or a part, but not in the trace. Autograd's threads may call this."""
        if (part, layer) != (self.part, self.layer):
            self.part, self.layer = part, layer
            self._moments.append((self._device.timestamp(), (part, layer)))

    def _switch(self, part: str | None) -> None:
        self._part_range.close()
        self.mark(part, None)
        if part is not None:
            self._part_range.enter_context(trace_range(part))

    def seconds(self) -> dict[Place, float]:
        """Return each place's mean seconds in the steps that have ended. This waits for a GPU."""
        totals: dict[Place, float] = defaultdict(float)
        for (began, place), (ended, _) in itertools.pairwise(self._moments[: self._in_whole_steps]):
            totals[place] += self._device.seconds_between(began, ended) / len(self.steps)
        return totals
