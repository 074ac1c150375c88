"""The host's counts of steps and skips, which may trail the device by a few of them."""

import dataclasses
import logging
import math
from collections import deque
from typing import Any

from truestep._support.stateful import SavedState, Stateful
from truestep.step.result import StepResult

logger = logging.getLogger("truestep")

MOST_PENDING = 64
"""How many steps the host may run ahead of what it has read back."""

_COUNTS = ("steps", "skips", "stuck", "last_skip", "no_targets")


@dataclasses.dataclass
class EpochTotals:
    """Sums over the steps of the current epoch."""

    weighted_loss: float = 0.0
    weight: float = 0.0
    skipped: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0

    @property
    def loss(self) -> float:
        """The mean over the epoch's updates."""
        return self.weighted_loss / self.weight if self.weight else math.nan


class StepCounters(Stateful):
    """Counts each step at once, and its outcome when the device has delivered that."""

    def __init__(self, dynamic_scale: bool, logs: bool) -> None:
        self._dynamic_scale, self._logs = dynamic_scale, logs
        self._pending: deque[StepResult] = deque()
        self.steps = 0
        self.skips = 0
        self.stuck = 0
        """Skips since the last update that could not lower the scale."""
        self.last_skip = 0
        self.no_targets = False
        """Whether the last skip was for want of a valid target."""
        self.epoch = EpochTotals()

    @property
    def updates(self) -> int:
        """Exact on a CPU and after `settle`; otherwise pending steps count as updates."""
        return self.steps - self.skips

    def record(self, result: StepResult) -> None:
        self.steps += 1
        self.epoch.data_seconds += result.data_seconds
        self._pending.append(result)
        while self._pending and (self._pending[0].ready or len(self._pending) > MOST_PENDING):
            self._count(self._pending.popleft())

    def settle(self) -> None:
        """Wait for the device, and count every step's outcome."""
        while self._pending:
            self._count(self._pending.popleft())

    def _count(self, result: StepResult) -> None:
        figures = result._read()
        if figures.applied:
            self.stuck = 0
            self.epoch.weighted_loss += figures.loss * figures.weight
            self.epoch.weight += figures.weight
            return
        self.skips += 1
        self.last_skip = result.step
        self.epoch.skipped += 1
        self.no_targets = figures.weight == 0
        # A dynamic scale finds its value by overflowing now and then, which is no cause for alarm.
        routine = self._dynamic_scale and figures.loss_scale > 1 and not self.no_targets
        self.stuck += not routine
        if self._logs:
            logger.log(
                logging.DEBUG if routine or self.stuck > 1 else logging.WARNING,
                "Step %d was skipped: %s.",
                result.step,
                "it has no valid target" if self.no_targets else "it was not finite",
            )

    def end_epoch(self) -> dict[str, Any]:
        """The figures of the epoch's summary. Starts the next epoch's totals."""
        self.settle()
        totals, self.epoch = self.epoch, EpochTotals()
        return {
            "step": self.steps,
            "loss": totals.loss,
            "skipped": totals.skipped,
            "seconds": totals.seconds,
            "data_seconds": totals.data_seconds,
        }

    def shared_state(self) -> dict[str, Any]:
        self.settle()
        counts = {name: getattr(self, name) for name in _COUNTS}
        return {"ledger": counts | {"epoch": dataclasses.asdict(self.epoch)}}

    def restore(self, saved: SavedState) -> None:
        self._pending.clear()
        state = saved.entries["ledger"]
        for name in _COUNTS:
            setattr(self, name, state.get(name, 0))
        self.epoch = EpochTotals(**state["epoch"])
