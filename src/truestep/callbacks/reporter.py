"""The base classes and helpers of the callbacks that print or log steps."""

import io
import math
import time
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from truestep._support.interrupts import DelayedInterrupt
from truestep.callbacks.base import OfOneRun
from truestep.callbacks.row_file import Row, RowFile, Start
from truestep.devices import device_for
from truestep.step.result import StepResult
from truestep.training.evaluation.scores import flat_scores
from truestep.training.profiling.flops import FlopMeter
from truestep.training.trainer import Trainer

MEMORY_SECONDS = 0.25
"""How often the peak memory is read. On a GPU, reading it takes as long as several kernels."""


class Reporter(OfOneRun):
    """A base for callbacks that print or log each step's result without stalling the device.

    On a GPU the host runs ahead of the device, and reading a result at once would make it wait. So
    results are queued, and passed in order to `report_step` once the device has finished them.
    Subclasses call `catch_up` where the host waits anyway: at an evaluation, the end of an
    epoch, or a checkpoint.

    Attributes:
        reporting: Whether this rank reports. By default only rank 0 does, inside `train`.
        start: How the run has come to its first step. It is "new" until a `FileReporter` loads its
            state, and then "restored". `Checkpoint` changes that to "resumed" if the state is its
            newest, and to "branch" if the state is another run's.
        branch_folder: The local folder of a run that starts as a branch, or None.
    """

    start: Start = "new"
    branch_folder: Path | None = None
    _meter: FlopMeter | None = None

    def __init__(self) -> None:
        self.reporting = False
        self._queue: deque[tuple[StepResult, float, float, float | None]] = deque()
        self._step_began = self._memory_read_at = self._peak_flops = 0.0

    def report_step(self, row: Row, result: StepResult) -> None:
        """Print or log one finished step.

        `row` is `result.as_dict()`, plus the step's `items`, its `seconds`, the Unix `time` of its
        end, the `peak_memory_bytes` so far, and `mfu` if the FLOPs and the peak rate are known.
        """
        raise NotImplementedError

    def close(self) -> None:
        """Release what was opened for this call of `train`, such as files."""

    def catch_up(self, wait: bool = True, *, before: float = math.inf) -> None:
        """Pass the queued steps whose number is below `before` to `report_step`.

        Without `wait`, stop at the first step that the device has not finished.
        """
        while self._queue and self._queue[0][0].step < before and (wait or self._queue[0][0].ready):
            result, seconds, ended, flops = self._queue[0]
            queued = result.queued_seconds
            row = self._row_of(result)
            row["items"], row["seconds"], row["time"] = (
                result.items,
                seconds + queued,
                ended + queued,
            )
            if abs(ended - self._memory_read_at) > MEMORY_SECONDS:
                self._memory_read_at, self._peak_memory = ended, self._device.peak_memory_bytes()
            row["peak_memory_bytes"] = self._peak_memory
            if flops:
                row["mfu"] = flops / self._peak_flops / max(row["seconds"], 1e-9)
            with DelayedInterrupt(max_delayed_presses=2):
                self._queue.popleft()
                self.report_step(row, result)

    def _row_of(self, result: StepResult) -> Row:
        return result.as_dict()

    def on_train_begin(self, trainer: Trainer) -> None:
        self._trainer, self.reporting = trainer, trainer.rank == 0
        self._device, self._peak_memory, self._memory_read_at = device_for(trainer.device), 0, 0.0
        self._peak_flops = 1e12 * (trainer.peak_tflops or 0) * trainer.world_size
        if self.reporting and self._peak_flops:
            meters = (each._meter for each in trainer.callbacks if isinstance(each, Reporter))
            self._meter = next(filter(None, meters), None) or trainer.watch_flops()
        self._step_began = time.perf_counter()

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if self.reporting:
            seconds = time.perf_counter() - self._step_began
            flops = self._meter.flops if self._meter else None
            self._queue.append((result.without_outputs(), seconds, time.time(), flops))

    def on_step_settled(self, trainer: Trainer) -> None:
        self.catch_up(wait=False)  # By now every callback has added its values.
        # Restarting the clock here keeps evaluation out of the next step's time.
        self._step_began = time.perf_counter()

    def on_train_exit(self, trainer: Trainer) -> None:
        try:
            self.catch_up()
        finally:
            self._queue.clear()
            if meter := vars(self).pop("_meter", None):
                meter.close()
            self.reporting, self.start = False, "new"
            self.close()
            vars(self).pop("_trainer", None)  # It would keep the network in memory.


@dataclass
class StepTotals:
    """Running totals of loss, samples and time over consecutive steps."""

    steps: int = 0
    samples: int = 0
    loss_sum: float = 0.0
    losses: int = 0
    seconds: float = 0.0
    data_seconds: float = 0.0
    items: float = 0
    peak_memory_bytes: int = 0
    seconds_with_mfu: float = 0.0
    seconds_at_peak: float = 0.0
    """How long the steps that have an MFU would have taken at the devices' peak rate."""

    def add(self, row: Row) -> None:
        self.steps += 1
        self.samples += row["samples"]
        self.seconds += row["seconds"]
        self.data_seconds += row["data_seconds"]
        self.items += row["items"]
        self.peak_memory_bytes = row["peak_memory_bytes"]
        if "mfu" in row:
            self.seconds_with_mfu += row["seconds"]
            self.seconds_at_peak += row["mfu"] * row["seconds"]
        # The loss is NaN where the first phase was not due.
        if not row["skipped"] and math.isfinite(row["loss"]):
            self.loss_sum += row["loss"]
            self.losses += 1

    @property
    def loss(self) -> float:
        """The mean loss of the steps that were not skipped, or NaN if there are none."""
        return self.loss_sum / self.losses if self.losses else math.nan

    def speed(self) -> list[str]:
        """Return the figures of speed and memory as text, with the most telling first.

        The items a second are left out where the items are the samples.
        """
        seconds = max(self.seconds, 1e-9)
        rates = [f"{format_rate(self.samples / seconds)} samples/s"]
        if self.items != self.samples:
            rates.insert(0, f"{format_rate(self.items / seconds)} items/s")
        fields = [rates[0], f"peak {format_bytes(self.peak_memory_bytes)}"]
        if self.seconds_with_mfu:
            fields.append(f"MFU {self.seconds_at_peak / self.seconds_with_mfu:.1%}")
        return [*fields, f"data wait {min(self.data_seconds / seconds, 1.0):.0%}", *rates[1:]]


class FileReporter(Reporter):
    """A base for callbacks that log steps to a JSON Lines file, which a subclass opens as `_file`.

    The file is synced to disk at each checkpoint, and closed when training ends.
    """

    _file: RowFile | None = None

    def state_dict(self) -> dict[str, Any]:
        """Sync the log, so that it reaches the checkpoint's step, and return an empty state."""
        self.catch_up()
        if self._file is not None:
            self._file.sync()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.start = "restored"

    def close(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None


def curve_names(trainer: Trainer, values: Mapping[str, Any]) -> dict[str, Any]:
    """Return `values` with "provisional/" before each name if the current scores are provisional.

    Such scores come from an evaluation that runs only because `train` ends, and a resume drops
    them. TensorBoard and trackers can't delete a point, so the prefix keeps them off the curves.
    """
    prefix = "provisional/" if trainer.scores_are_provisional else ""
    return {prefix + name: value for name, value in values.items()}


def step_numbers(row: Row) -> dict[str, float]:
    """Return a step's values under their names in TensorBoard and trackers, as "train/loss"."""
    names = ("loss", "lr", "loss_scale", "grad_norm", "skipped")
    numbers = {f"train/{name}": row[name] for name in names}
    numbers |= {f"terms/{name}": value for name, value in row.get("terms", {}).items()}
    numbers["speed/samples_per_second"] = row["samples"] / max(row["seconds"], 1e-9)
    numbers["speed/items_per_second"] = row["items"] / max(row["seconds"], 1e-9)
    measured = ("data_seconds", "peak_memory_bytes", "mfu")
    return numbers | {f"speed/{name}": row[name] for name in measured if name in row}


def format_rate(rate: float) -> str:
    return f"{rate:,.{0 if rate >= 100 else 1}f}"


def format_bytes(count: float) -> str:
    return f"{count / 1e9:,.1f} GB" if count >= 999.5e6 else f"{count / 1e6:.0f} MB"


def numbers_in(scores: Mapping[str, Any], longest_list: int) -> dict[str, float]:
    """Flatten nested scores to a dict of floats.

    A list of at most `longest_list` numbers becomes `name/0`, `name/1` and so on. Other values that
    are not floats are dropped.
    """
    numbers: dict[str, float] = {}
    for name, score in flat_scores(scores).items():
        if isinstance(score, list) and len(score) <= longest_list:
            numbers |= {f"{name}/{i}": x for i, x in enumerate(score) if isinstance(x, float)}
        elif isinstance(score, float):
            numbers[name] = score
    return numbers


def as_png(pixels: np.ndarray) -> bytes:
    """Encode an (H, W, C) array of uint8 as PNG."""
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(file, "PNG")
    return file.getvalue()


def printable(text: str) -> str:
    """Escape control characters, so that a name chosen by the user can't control the terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
