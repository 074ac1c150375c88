"""The host's counts of steps and skips, which may be a few steps behind the device."""

import copy
import dataclasses
import functools
import logging
import math
import operator
import time
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError
from truestep.step.result import PhaseOutcome, StepResult

logger = logging.getLogger("truestep")

MOST_PENDING = 64
"""The most steps that the host runs ahead of the results which it has read from the device."""


@dataclasses.dataclass
class EpochTotals:
    """Sums over the steps of the current epoch. `terms` has a total and its divisor, by name."""

    weighted_loss: float = 0.0
    weight: float = 0.0
    skipped: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    terms: dict[str, list[float]] = dataclasses.field(default_factory=dict)

    @property
    def loss(self) -> float:
        """The mean loss over the items of the epoch's applied steps."""
        return self.weighted_loss / self.weight if self.weight else math.nan

    def add_terms(self, terms: Mapping[str, float], weight: float) -> None:
        for name, value in terms.items():
            total, so_far = self.terms.get(name, (0.0, 0.0))
            self.terms[name] = [total + value * weight, so_far + weight]

    def add_logged(self, phase: PhaseOutcome, samples: int) -> None:
        """Add a step's figures from `truestep.log`, each in the way that its `reduce` asks for."""
        figures = phase.fields.terms.logged
        for (name, value), figure in zip(phase.logged.items(), figures, strict=True):
            if figure.reduce == "mean":
                self.add_terms({name: value}, samples)
            else:
                combine = np.maximum if figure.reduce == "max" else np.add
                total = float(combine(self.terms[name][0], value)) if name in self.terms else value
                self.terms[name] = [total, 1.0]


@dataclasses.dataclass
class SkipCounts(Stateful):
    """How many steps have run, and how many of those were skipped.

    A trainer with phases (objectives with their own optimizers, as in a GAN) has one for each.

    Attributes:
        stuck: The skips since the last update, other than spikes and overflows that lowered the
            loss scale. Too many of them end the run.
        no_targets: Whether the last skipped step had no valid target.
    """

    steps: int = 0
    skips: int = 0
    stuck: int = 0
    last_skip: int = 0
    no_targets: bool = False

    @property
    def updates(self) -> int:
        """The number of steps not skipped. One whose result is not read yet counts as applied."""
        return self.steps - self.skips

    def shared_state(self) -> dict[str, Any]:
        return {"ledger": dataclasses.asdict(self)}

    def restore(self, saved: SavedState) -> None:
        for field in dataclasses.fields(self):
            setattr(self, field.name, saved.entries["ledger"][field.name])


class StepCounters(SkipCounts):
    """Counts each step when it is run, and counts it as skipped once the device has said so.

    Attributes:
        of_phase: The counts of each phase (an objective with its own optimizers), by name. Without
            phases, the key None gives this object.
    """

    def __init__(self, phases: Sequence[str | None], *, dynamic_scale: bool, logs: bool) -> None:
        super().__init__()
        self.of_phase = {name: self if name is None else SkipCounts() for name in phases}
        self._dynamic_scale, self._logs = dynamic_scale, logs
        self._pending: deque[StepResult] = deque()
        self.epoch = EpochTotals()
        self._timed_since: float | None = None
        self._items: float = 0
        """The items of all steps other than the pending ones."""

    @property
    def items(self) -> float:
        """How many items, such as tokens, the losses of all steps so far have covered.

        This waits for the device only if a recent step's count is known on the device alone.
        """
        if any(result._known_items is None for result in self._pending):
            self.settle()
        return functools.reduce(operator.add, (each.items for each in self._pending), self._items)

    def start_clock(self) -> None:
        """Start to count the elapsed time towards the epoch's seconds."""
        self._timed_since = time.perf_counter()

    def stop_clock(self) -> None:
        if self._timed_since is not None:
            self.epoch.seconds += time.perf_counter() - self._timed_since
        self._timed_since = None

    def record(self, result: StepResult, phases_run: Iterable[str | None]) -> None:
        self.steps += 1
        for name in filter(None, phases_run):
            self.of_phase[name].steps += 1
        self.epoch.data_seconds += result.data_seconds
        self._pending.append(result.without_outputs())
        while self._pending and (self._pending[0].ready or len(self._pending) > MOST_PENDING):
            self._count(self._pending.popleft())

    def settle(self) -> None:
        """Wait for the device to finish all steps so far, and count their skips and losses.

        The wait is added to the epoch's seconds, even while the clock is stopped.
        """
        if not self._pending:
            return
        began, last = time.perf_counter(), self._pending[-1]
        while self._pending:
            self._count(self._pending.popleft())
        if self._timed_since is None:
            last._queued_seconds.append(waited := time.perf_counter() - began)
            self.epoch.seconds += waited

    def _count(self, result: StepResult) -> None:
        first, *_ = phases = result._phases()
        self._items += result.items
        if first.fields.ran and first.figures.applied:
            self.epoch.weighted_loss += first.figures.loss * first.figures.weight
            self.epoch.weight += first.figures.weight
        skipped = False
        for phase in phases:
            if not phase.figures.applied:
                skipped = True
                self._count_skip(phase, result.step)
            elif phase.fields.ran:
                self.of_phase[phase.fields.name].stuck = 0
                if phase.losses or phase.logged:
                    self.epoch.add_terms(phase.losses, phase.figures.weight)
                    self.epoch.add_logged(phase, result.samples)
        if skipped:
            self.skips += first.fields.name is not None
            self.epoch.skipped += 1

    def _count_skip(self, phase: PhaseOutcome, step: int) -> None:
        counts, figures = self.of_phase[phase.fields.name], phase.figures
        counts.skips += 1
        if figures.spike:
            level, cause = (
                logging.INFO,
                f"its gradient norm of {figures.grad_norm:.3g} is a spike",
            )
        else:
            counts.last_skip, counts.no_targets = step, figures.weight == 0
            # A dynamic scale finds its value by overflowing now and then, which is routine.
            routine = self._dynamic_scale and figures.loss_scale > 1 and not counts.no_targets
            counts.stuck += not routine
            level = logging.DEBUG if routine or counts.stuck > 1 else logging.WARNING
            cause = "it has no valid target" if counts.no_targets else "it was not finite"
        if self._logs:
            logger.log(
                level, "Step %d was skipped%s: %s.", step, in_phase(phase.fields.name), cause
            )

    def end_epoch(self) -> dict[str, Any]:
        """Return the figures for the epoch's summary, and start the next epoch's totals."""
        self.settle()
        totals, self.epoch = self.epoch, EpochTotals()
        terms = {name: total / weight for name, (total, weight) in totals.terms.items() if weight}
        return {
            "step": self.steps,
            "loss": totals.loss,
            "skipped": totals.skipped,
            "seconds": totals.seconds,
            "data_seconds": totals.data_seconds,
        } | ({"terms": terms} if terms else {})

    def shared_state(self) -> dict[str, Any]:
        self.settle()
        more = {
            "epoch": dataclasses.asdict(self.epoch),
            "phases": list(filter(None, self.of_phase)),
            "items": self._items,
        }
        return {"ledger": super().shared_state()["ledger"] | more}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        then, now = saved.entries["ledger"]["phases"], list(filter(None, self.of_phase))
        if sorted(then) != sorted(now):
            raise CheckpointError(
                f"its phases are {then or 'none'}, and this run's {now or 'none'}"
            )
        return ()

    def restore(self, saved: SavedState) -> None:
        super().restore(saved)
        self._pending.clear()
        self._items = saved.entries["ledger"]["items"]
        self.epoch = EpochTotals(**copy.deepcopy(saved.entries["ledger"]["epoch"]))


def in_phase(name: str | None) -> str:
    """Return " in phase 'name'" for a message, or an empty string without phases."""
    return "" if name is None else f" in phase {name!r}"
