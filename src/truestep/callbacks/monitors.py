"""Plain lines about loss and time, under the names that MindSpore scripts use."""

import os
from pathlib import Path
from typing import Any

from truestep._support.checks import check_count
from truestep.callbacks.reporter import FileReporter, Reporter, Tally, printable
from truestep.callbacks.row_file import Row, RowFile
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer


class LossMonitor(FileReporter):
    """Print the loss of every `every_steps`-th step, and of every skipped one.

    With `rank_logs`, a folder, each rank also writes the mean loss of its own batches at every
    step to `rank-<rank>.jsonl` there. That shows which rank's data made a step go wrong.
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
            self._file = RowFile(self.rank_logs / f"rank-{trainer.rank}.jsonl", trainer.global_step)
            self.reporting = True

    def report_step(self, row: Row, result: StepResult) -> None:
        step, epoch = row["step"], row["epoch"]
        if self._file is not None:
            own = {"loss": float(result.local_loss), "skipped": row["skipped"]}
            self._file.write("step", {"step": step, "epoch": epoch, **own})
        if self._printing and (row["skipped"] or step % self.every_steps == 0):
            note = f"  skipped at scale {row['loss_scale']:.10g}" if row["skipped"] else ""
            terms = "".join(f"  {printable(k)} {v:.6g}" for k, v in row.get("terms", {}).items())
            print(f"epoch {epoch}  step {step}  loss {row['loss']:.6g}{terms}{note}", flush=True)

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self.catch_up()


class TimeMonitor(Reporter):
    """After each epoch, print the time that its steps took, without evaluation.

    An epoch that was resumed, or that training ended inside, counts the steps that were run.
    """

    def __init__(self) -> None:
        super().__init__()
        self._tally = Tally()
        self._epoch = 0

    def report_step(self, row: Row, result: StepResult) -> None:
        self._tally.add(row)
        self._epoch = row["epoch"]

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self.catch_up()
        self._print_tally()

    def close(self) -> None:
        self._print_tally()

    def _print_tally(self) -> None:
        tally, self._tally = self._tally, Tally()
        if tally.steps:
            print(
                f"epoch {self._epoch}  {tally.steps} steps in {tally.seconds:.2f} s  "
                f"{1000 * tally.seconds / tally.steps:.2f} ms/step  {tally.speed()}",
                flush=True,
            )
