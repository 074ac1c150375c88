"""What the callbacks that show or log steps share: reading results without waiting for them."""

import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from truestep.callbacks.base import Callback
from truestep.callbacks.row_file import Row, RowFile
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer


class Reporter(Callback):
    """Hands each step to `report_step` as plain values, in order, once the device has finished it.

    On a GPU the host runs ahead of the device, and reading a result at once would stall it. So
    results queue until they are ready, or until `catch_up`, which is for the moments at which the
    host waits anyway: an evaluation, the end of an epoch, a checkpoint.
    """

    def __init__(self) -> None:
        self.reporting = False
        self._queue: deque[tuple[StepResult, float, float]] = deque()
        self._step_began = 0.0

    def report_step(self, row: Row, result: StepResult) -> None:
        """`row` is `result.as_dict()`, the step's `seconds`, and the Unix `time` of its end."""
        raise NotImplementedError

    def close(self) -> None:
        """Release what was opened for this call of `train`."""

    def catch_up(self, wait: bool = True) -> None:
        while self._queue and (wait or self._queue[0][0].ready):
            result, seconds, ended = self._queue.popleft()
            self.report_step({**result.as_dict(), "seconds": seconds, "time": ended}, result)

    def on_train_begin(self, trainer: Trainer) -> None:
        self.reporting = trainer.rank == 0
        self._step_began = time.perf_counter()

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if self.reporting:
            self._queue.append((result, time.perf_counter() - self._step_began, time.time()))
            self.catch_up(wait=False)

    def on_step_settled(self, trainer: Trainer) -> None:
        # Restarting the clock here keeps evaluation out of the next step's time.
        self._step_began = time.perf_counter()

    def on_train_exit(self, trainer: Trainer) -> None:
        try:
            self.catch_up()
        finally:
            self._queue.clear()
            self.reporting = False
            self.close()


@dataclass
class Tally:
    """Totals over a stretch of steps."""

    steps: int = 0
    skipped: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    seconds: float = 0.0
    data_seconds: float = 0.0

    def add(self, row: Row) -> None:
        self.steps += 1
        self.samples += row["samples"]
        self.seconds += row["seconds"]
        self.data_seconds += row["data_seconds"]
        if row["skipped"]:
            self.skipped += 1
        else:
            self.loss_sum += row["loss"]

    @property
    def loss(self) -> float:
        """The mean over the steps that were applied."""
        updates = self.steps - self.skipped
        return self.loss_sum / updates if updates else math.nan

    def speed(self) -> str:
        """Samples a second, and the share of the time that went on waiting for data."""
        seconds = max(self.seconds, 1e-9)
        rate = self.samples / seconds
        waiting = min(self.data_seconds / seconds, 1.0)
        return f"{rate:,.{0 if rate >= 100 else 1}f} samples/s  data wait {waiting:.0%}"


class FileReporter(Reporter):
    """A reporter that may keep its rows in a file."""

    _file: RowFile | None = None

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint must not get ahead of the log. The log itself is the only state."""
        self.catch_up()
        if self._file is not None:
            self._file.sync()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def flat_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """The scores of several evaluation sets on one level, named `set/score`."""
    flat: dict[str, Any] = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{inner}": score for inner, score in flat_scores(value).items()}
        else:
            flat[str(name)] = value
    return flat
