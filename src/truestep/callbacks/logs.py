"""Callbacks that log every step to files: JSON Lines and TensorBoard."""

from __future__ import annotations

import importlib.util
import os
import platform
import re
import time
import zlib
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from truestep._support.checks import check_count
from truestep._support.version import __version__
from truestep.callbacks.earlier_logs import event_files, move_events_aside, refuse_parents_log
from truestep.callbacks.reporter import (
    FileReporter,
    Reporter,
    as_png,
    curve_names,
    numbers_in,
    step_numbers,
)
from truestep.callbacks.row_file import Row, RowFile
from truestep.devices import device_for
from truestep.errors import InputError
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer

if TYPE_CHECKING:
    from torch.utils.tensorboard import SummaryWriter


class JsonLinesLog(FileReporter):
    """A callback that writes a line of JSON for each start, resume, step, evaluation and epoch.

    `truestep report` reads this log. Rank 0 writes it, and a value that is not finite is `null`. A
    value or an image that a callback logs gets a line too, and images go into `images/` beside the
    log. A skipped step's line names its samples.

    A resumed run continues the log from its checkpoint's step, so that no step is repeated or
    missing. A new run first moves an earlier run's log aside, as from `metrics.jsonl` to
    `metrics.1.jsonl`. So does a run that `trainer.restore` has taken back, at its next step, and
    until then it writes nothing. A branch is refused the path of its parent's log.

    Args:
        path: The log file. An existing file that is not such a log is refused.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self.path = Path(path)
        self._start_row: Row | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        if self.reporting:
            self._file = RowFile(self.path, trainer.global_step, self.start, self.branch_folder)
            self._start_row = _describe(trainer)

    def report_step(self, row: Row, result: StepResult) -> None:
        if row["skipped"] and (named := self._trainer.named_samples(row["step"])):
            indices, names = zip(*named, strict=True)
            row = (
                row | {"sample_indices": indices} | ({"sample_names": names} if any(names) else {})
            )
        row["items_per_second"] = round(row["items"] / max(row["seconds"], 1e-9), 3)
        self._write("step", row)

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        self.catch_up()
        self._write("eval", {"step": trainer.global_step, "eval": scores, "time": time.time()})

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self.catch_up()
        position = {"step": summary["step"], "epoch": summary["epoch"]}
        train = {key: value for key, value in summary.items() if key not in (*position, "eval")}
        self._write("epoch", {**position, "train": train, "time": time.time()})

    def on_log(self, trainer: Trainer, name: str, value: float) -> None:
        self.catch_up()
        row = {"step": trainer.global_step, "name": name, "value": value, "time": time.time()}
        self._write("value", row)

    def on_image(self, trainer: Trainer, name: str, pixels: np.ndarray) -> None:
        if self._file is None:
            return
        self.catch_up(before=trainer.global_step)
        # Two names must not share a file, nor may one lead out of the folder.
        stem = re.sub(r"[^a-z0-9_]", lambda m: f"-{ord(m[0]):x}-", name[:40])
        stem += f"-{zlib.crc32(name.encode()):x}" if len(name) > 40 else ""
        path = f"images/{stem}-{trainer.global_step:08d}.png"
        (self.path.parent / "images").mkdir(exist_ok=True)
        (self.path.parent / path).write_bytes(as_png(pixels))
        row = {"step": trainer.global_step, "name": name, "path": path, "time": time.time()}
        self._write("image", row)

    def _write(self, event: str, row: Row) -> None:
        if self._file is None or self._file.holds(event, row):
            return
        # The start row waits for another row, so that rerunning a finished run changes nothing.
        if self._start_row is not None:
            self._file.write("resume" if self._start_row["step"] else "start", self._start_row)
            self._start_row = None
        is_provisional = event != "step" and self._trainer.scores_are_provisional
        self._file.write(event, row | {"provisional": True} if is_provisional else row)


def _describe(trainer: Trainer) -> Row:
    """Return the log's "start" or "resume" row: the run's length, device, versions and settings."""
    return {
        "step": trainer.global_step,
        "total_steps": trainer.total_steps,
        "world_size": trainer.world_size,
        "device": device_for(trainer.device).name,
        "threads": torch.get_num_threads(),
        "versions": {
            "truestep": __version__,
            "torch": str(torch.__version__),
            "numpy": np.__version__,
            "python": platform.python_version(),
        },
        "settings": trainer.settings,
        "time": time.time(),
    }


class TensorBoardLog(Reporter):
    """A callback that writes scalars and images for TensorBoard. It needs the `tensorboard` extra.

    Rank 0 writes the scalars `train/*`, `terms/*`, `speed/*` and `eval/*`. A score that is a list
    of up to 100 numbers becomes as many scalars. After a resume, TensorBoard drops the steps that
    the killed run had logged beyond the checkpoint. A new run first moves an earlier run's event
    files to a subfolder, such as `earlier-1`. A branch is refused its parent's folder.

    Args:
        directory: The folder for the event files.
        every_steps: Write every this many steps. A skipped step is always written.
    """

    def __init__(self, directory: str | os.PathLike[str], *, every_steps: int = 1) -> None:
        super().__init__()
        if importlib.util.find_spec("tensorboard") is None:
            raise InputError(
                "TensorBoardLog needs the package tensorboard, which comes with an extra: "
                'pip install "path/to/truestep[tensorboard]"'
            )
        self.directory = Path(directory)
        self.every_steps = check_count("every_steps", every_steps)
        self._writer: SummaryWriter | None = None
        self._first_step = 1

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        self._first_step = trainer.global_step + 1
        if self.reporting:
            try:
                self.directory.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InputError(
                    f"Can't make the folder {str(self.directory)!r}: {error.strerror}. "
                    "Choose another path."
                ) from error
            if not trainer.global_step or self.start == "branch":
                self._clear_folder(trainer.global_step)

    def _clear_folder(self, step: int) -> None:
        """Move an earlier run's event files to a subfolder, before this run logs from `step` on.

        TensorBoard would otherwise hide that run's later steps. Raises `InputError` if the files
        begin before `step`, since they then belong to the run that this one branches from.
        """
        if earlier := event_files(self.directory):
            refuse_parents_log(self.directory, min(earlier.values()), step, self.branch_folder)
            move_events_aside(self.directory, list(earlier))

    def report_step(self, row: Row, result: StepResult) -> None:
        if row["skipped"] or row["step"] % self.every_steps == 0:
            self._write(step_numbers(row), row["step"], row["time"])

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        if self.reporting:
            self.catch_up()
            numbers = numbers_in({"eval": scores}, longest_list=100)
            self._write(curve_names(trainer, numbers), trainer.global_step, time.time())

    def on_log(self, trainer: Trainer, name: str, value: float) -> None:
        if self.reporting:
            self.catch_up()
            numbers = curve_names(trainer, {f"terms/{name}": value})
            self._write(numbers, trainer.global_step, time.time())

    def on_image(self, trainer: Trainer, name: str, pixels: np.ndarray) -> None:
        if self.reporting:
            self.catch_up(before=trainer.global_step)
            height, width, channels = pixels.shape
            image = {"height": height, "width": width, "colorspace": channels}
            (tag,) = curve_names(trainer, {name: None})
            value = {"tag": tag, "image": image | {"encoded_image_string": as_png(pixels)}}
            self._write_event([value], trainer.global_step, time.time())

    def _write(self, values: dict[str, float], step: int, walltime: float) -> None:
        # One event holds all the values, where `add_scalar` would write one for each.
        scalars = [{"tag": tag, "simple_value": x} for tag, x in values.items()]
        self._write_event(scalars, step, walltime)

    def _write_event(self, values: list[Any], step: int, walltime: float) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            # Event files can't be cut. `purge_step` has readers drop a killed run's later steps.
            self._writer = SummaryWriter(
                str(self.directory), purge_step=self._first_step, max_queue=100, flush_secs=10
            )
        assert self._writer.file_writer is not None
        self._writer.file_writer.add_summary(Summary(value=values), step, walltime)

    def state_dict(self) -> dict[str, Any]:
        """Flush the log, so that it reaches the checkpoint's step, and return an empty state."""
        self.catch_up()
        if self._writer is not None:
            self._writer.flush()
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
            self._writer = None
