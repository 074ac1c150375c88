"""The progress bar, which falls back to plain lines where there is no terminal."""

import math
import time
from typing import Any

from rich import progress_bar
from rich.console import Group
from rich.constrain import Constrain
from rich.table import Table
from rich.text import Text

from truestep.callbacks.footer import Footer
from truestep.callbacks.reporter import Reporter, StepTotals, printable
from truestep.callbacks.row_file import Row
from truestep.step.result import StepResult
from truestep.training.evaluation.scores import flat_scores
from truestep.training.trainer import Trainer

BAR_SECONDS = 0.25
LINE_SECONDS = 10.0


class ProgressBar(Reporter):
    """A callback that shows training's progress on rank 0, and prints each epoch and evaluation.

    The bar has the loss, learning rate, loss scale, number of skipped steps, samples a second,
    share of time spent waiting for data, and time left. The loss and speed are means since the last
    redraw. It stays on the terminal's last rows, and anything that you print scrolls above it.
    Where standard output is not a terminal, a plain line every ten seconds replaces the bar.
    """

    def __init__(self) -> None:
        super().__init__()
        self._skipped = 0
        self._footer = Footer()
        self._unshown_scores: dict[str, Any] | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        if trainer.global_step == 0:
            self._skipped = 0
        self._trainer = trainer
        self._recent = StepTotals()
        self._first: Row | None = None
        self._next_draw = 0.0

    def report_step(self, row: Row, result: StepResult) -> None:
        self._first = self._first or row
        self._skipped += row["skipped"]
        self._recent.add(row)
        if time.monotonic() >= self._next_draw:
            self._draw(row)
            self._recent = StepTotals()
            pause = BAR_SECONDS if self._footer.is_shown else LINE_SECONDS
            self._next_draw = time.monotonic() + pause

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        # An epoch's evaluation comes before its summary, and reads better after it.
        if self.reporting:
            self.catch_up()
            self._unshown_scores = scores

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        if self.reporting:
            self.catch_up()
            self._print(
                f"{self._epoch(summary['epoch'])}  step {summary['step']}  "
                f"loss {_format_number(summary['loss'])}  skipped {summary['skipped']}  "
                f"{summary['seconds']:.1f} s{_format_scores(summary.get('terms', {}))}",
                bold=True,
            )
            self._print_scores()

    def on_step_settled(self, trainer: Trainer) -> None:
        self._print_scores()
        super().on_step_settled(trainer)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {"skipped": self._skipped}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._skipped = state["skipped"]

    def close(self) -> None:
        self._footer.remove()
        self._print_scores()

    def _draw(self, row: Row) -> None:
        total = self._trainer.total_steps
        epoch = self._epoch(row["epoch"])
        step = f"step {row['step']}" + (f"/{total}" if total else "")
        left = self._time_left(row)
        figures = (
            f"loss {_format_number(self._recent.loss)}  lr {row['lr']:.3g}  "
            f"scale {row['loss_scale']:.10g}  skipped {self._skipped}  {self._recent.speed()}"
        )
        bar = progress_bar.ProgressBar(total, row["step"], complete_style="cyan")
        heading = Table.grid(padding=(0, 2), expand=True)
        for ratio in (None, 1, None, None):
            heading.add_column(ratio=ratio, no_wrap=True)
        heading.add_row(Text(epoch, "bold"), bar, Text(step), Text(left, "cyan"))
        if not self._footer.show(Group(Constrain(heading, 80), Text(figures))):
            self._print(f"{epoch}  {step}  {figures}  {left}".rstrip())

    def _epoch(self, epoch: int) -> str:
        """Return "epoch N", or "epoch N/TOTAL" if the run's length is known."""
        total, per_epoch = self._trainer.total_steps, self._trainer.steps_per_epoch
        if total and per_epoch:
            return f"epoch {epoch}/{max(math.ceil(total / per_epoch), epoch)}"
        return f"epoch {epoch}"

    def _time_left(self, row: Row) -> str:
        """Return the estimated time left as text, or "" if it is unknown.

        The pace is measured from the end of the first step, which is slow, and includes evaluations
        and saves.
        """
        total, first = self._trainer.total_steps, self._first
        if not total or first is None or row is first:
            return ""
        pace = (row["time"] - first["time"]) / (row["step"] - first["step"])
        minutes, seconds = divmod(round(max(pace * (total - row["step"]), 0)), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02} left"

    def _print_scores(self) -> None:
        scores, self._unshown_scores = self._unshown_scores, None
        if scores is not None:
            self._print(
                f"  eval at step {self._trainer.global_step}{_format_scores(flat_scores(scores))}"
            )

    def _print(self, line: str, bold: bool = False) -> None:
        line = printable(line)
        print(f"\x1b[1m{line}\x1b[0m" if bold and self._footer.is_shown else line, flush=True)


def _format_scores(values: dict[str, Any]) -> str:
    return "".join(f"  {name} {_format_score(value)}" for name, value in values.items())


def _format_score(value: Any) -> str:
    """Format a score for one line. A list other than of up to ten floats becomes "[...]"."""
    if not isinstance(value, list):
        return _format_number(value) if isinstance(value, int | float | None) else str(value)[:40]
    if len(value) <= 10 and all(isinstance(item, float) for item in value):
        return f"[{', '.join(map(_format_number, value))}]"
    return "[...]"


def _format_number(value: float | None) -> str:
    if value is None:
        return "nan"
    return f"{value:.4f}" if 1e-3 <= abs(value) < 1e4 or value == 0 else f"{value:.3e}"
