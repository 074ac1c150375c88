"""Callbacks that print loss and time as plain lines, named as in MindSpore."""

import os
from pathlib import Path
from typing import Any

from truestep._support.checks import check_count
from truestep.callbacks.progress import clear_bars
from truestep.callbacks.reporter import FileReporter, Reporter, StepTotals, printable
from truestep.callbacks.row_file import Row, RowFile
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer


class LossMonitor(FileReporter):
    """A callback that prints the loss of steps on rank 0, one line for each.

    Args:
        every_steps: Print every this many steps. A skipped step is always printed.
        rank_logs: A folder in which every rank also writes the mean loss of its batches, at every
            step, to `rank-NUMBER.jsonl`. That shows which rank's data made a step go wrong.
    """

    def __init__(
        self, every_steps: int = 1, *, rank_logs: str | os.PathLike[str] | None = None
    ) -> None:
        super().__init__()
        self.every_steps = check_count("every_steps", every_steps)
        self.rank_logs = None if rank_logs is None else Path(rank_logs)
        self._printing = False

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        self._printing = self.reporting
        if self.rank_logs is not None:
            path = self.rank_logs / f"rank-{trainer.rank}.jsonl"
            self._file = RowFile(path, trainer.global_step, self.start, self.branch_folder)
            self.reporting = True

    def report_step(self, row: Row, result: StepResult) -> None:
        step, epoch = row["step"], row["epoch"]
        if self._file is not None:
            local = {"loss": float(result.local_loss), "skipped": row["skipped"]}
            self._file.write("step", {"step": step, "epoch": epoch, **local})
        if self._printing and (row["skipped"] or step % self.every_steps == 0):
            note = f"  skipped at scale {row['loss_scale']:.10g}" if row["skipped"] else ""
            terms = "".join(f"  {printable(k)} {v:.6g}" for k, v in row.get("terms", {}).items())
            clear_bars(self._trainer)
            print(f"epoch {epoch}  step {step}  loss {row['loss']:.6g}{terms}{note}", flush=True)

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self.catch_up()


class TimeMonitor(Reporter):
    """A callback that prints each epoch's training time, time per step and throughput.

    Evaluation is not counted. For an epoch that was resumed or cut short, the figures cover the
    steps that this call of `train` ran.
    """

    def __init__(self) -> None:
        super().__init__()
        self._totals = StepTotals()
        self._epoch = 0

    def report_step(self, row: Row, result: StepResult) -> None:
        self._totals.add(row)
        self._epoch = row["epoch"]

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self.catch_up()
        self._print_totals()

    def close(self) -> None:
        self._print_totals()

    def _print_totals(self) -> None:
        totals, self._totals = self._totals, StepTotals()
        if totals.steps:
            print(
                f"epoch {self._epoch}  {totals.steps} steps in {totals.seconds:.2f} s  "
                f"{1000 * totals.seconds / totals.steps:.2f} ms/step  {'  '.join(totals.speed())}",
                flush=True,
            )
