"""The progress bar, which falls back to plain lines outside a terminal or a notebook."""

import time
from collections.abc import Sequence
from typing import Any

from truestep._support.status_line import NotebookLine, TerminalLine, status_line
from truestep.callbacks.reporter import Reporter, StepTotals, printable
from truestep.callbacks.row_file import Row
from truestep.step.result import StepResult
from truestep.training.evaluation.scores import flat_scores
from truestep.training.trainer import Trainer

BAR_SECONDS = 0.25
LINE_SECONDS = 10.0
_BAR_WIDTH = 12


class ProgressBar(Reporter):
    """A callback that shows training's progress on rank 0, and prints each epoch and evaluation.

    `train` adds one by default in a terminal or a notebook. The bar is one line that is redrawn. It
    has the time left, the loss, the learning rate and, as far as there is room, the skipped steps,
    the loss scale, the items (such as tokens) or samples a second, the peak memory, the MFU and the
    share of time spent waiting for data. The loss and speed are means since the last redraw.
    Elsewhere, a plain line every ten seconds replaces it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._skipped = 0
        self._line: TerminalLine | NotebookLine | None = None
        self._unshown_scores: dict[str, Any] | None = None

    def _forget_run(self) -> None:
        self._skipped = 0

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        if trainer.global_step == 0:
            self._skipped = 0
        self._line = status_line()
        self._recent = StepTotals()
        self._first: tuple[float, float] | None = None
        """The time at which this call's first step was shown, and the share of the run by then."""
        self._last: StepResult | None = None
        self._next_draw = 0.0

    def _row_of(self, result: StepResult) -> Row:
        # Most steps are never shown, so a row has only what the means need.
        return {
            "loss": result.loss,
            "skipped": result.skipped,
            "samples": result.samples,
            "data_seconds": result.data_seconds,
        }

    def report_step(self, row: Row, result: StepResult) -> None:
        self._skipped += row["skipped"]
        self._recent.add(row)
        self._last = result
        if time.monotonic() >= self._next_draw:
            self._draw(result)

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        # An epoch's evaluation comes before its summary, and reads better after it.
        if self.reporting:
            self.catch_up()
            self.clear()
            self._unshown_scores = scores

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        if self.reporting:
            self.catch_up()
            self._print(
                f"{self._epoch(summary['epoch'])}  step {summary['step']}  "
                f"loss {_format_number(summary['loss'])}  skipped {summary['skipped']}  "
                f"{summary['seconds']:.1f} s{_format_scores(summary.get('terms', {}))}",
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

    def clear(self) -> None:
        """Erase the bar from the terminal until its next redraw, so that a print takes its row."""
        if self._line is not None:
            self._line.clear()

    def close(self) -> None:
        if isinstance(self._line, NotebookLine) and self._last and self._recent.steps:
            self._draw(self._last)  # It stays in the cell.
        self.clear()
        self._line = None
        self._print_scores()

    def _draw(self, result: StepResult) -> None:
        trainer, line, recent = self._trainer, self._line, self._recent
        self._recent = StepTotals()
        self._next_draw = time.monotonic() + (BAR_SECONDS if line else LINE_SECONDS)
        total, share = trainer.total_steps, self._share(result.step)
        place = [f"step {result.step}" + (f"/{total}" if total else "")]
        if trainer.max_items:
            place.append(f"items {trainer.items_seen:,.0f}/{trainer.max_items:,}")
        epoch, left = self._epoch(result.epoch), self._time_left(share)
        figures = [f"loss {_format_number(recent.loss)}", f"lr {result.lr:.3g}"]
        scale, skipped = f"scale {result.loss_scale:.10g}", f"skipped {self._skipped}"
        if line is None:
            self._print(_joined([epoch, *place, *figures, scale, skipped, *recent.speed(), left]))
            return
        fields = [epoch, _bar(share, "█░" if line.is_unicode else "#-"), *place, left, *figures]
        fields += [skipped] * bool(self._skipped) + [scale] * (result.loss_scale != 1)
        fields += recent.speed()
        width = line.width
        while len(_joined(fields)) > width and fields[1:]:
            fields.pop()
        line.show(_joined(fields))

    def _epoch(self, epoch: int) -> str:
        total = self._trainer.total_steps and self._trainer.max_epochs
        return f"epoch {epoch}" + (f"/{total}" if total else "")

    def _share(self, step: int) -> float | None:
        """Return the fraction of the run that is done, or None if the run's length is unknown.

        With limits on both steps and items, it is the larger of the two fractions.
        """
        trainer = self._trainer
        shares = [step / trainer.total_steps] if trainer.total_steps else []
        shares += [trainer.items_seen / trainer.max_items] if trainer.max_items else []
        return min(max(shares), 1) if shares else None

    def _time_left(self, share: float | None) -> str:
        """Return the estimated time left as text, or "" if it is unknown.

        The pace is measured from the end of the first step, which is slow, and includes evaluations
        and saves.
        """
        if share is None:
            return ""
        now = time.monotonic()
        began, first_share = self._first = self._first or (now, share)
        if share <= first_share:
            return ""
        minutes, seconds = divmod(round((now - began) * (1 - share) / (share - first_share)), 60)
        hours, minutes = divmod(minutes, 60)
        return f"{hours}:{minutes:02}:{seconds:02} left"

    def _print_scores(self) -> None:
        scores, self._unshown_scores = self._unshown_scores, None
        if scores is not None:
            self._print(
                f"  eval at step {self._trainer.global_step}{_format_scores(flat_scores(scores))}"
            )

    def _print(self, line: str) -> None:
        self.clear()
        print(printable(line), flush=True)


def default_bars(progress: bool | str, callbacks: Sequence[Any]) -> list[ProgressBar]:
    """Return a list with the `ProgressBar` that `train` adds by default, or an empty list.

    A bar is added if `callbacks` has none, and `progress` is True or the output is a terminal or a
    notebook.
    """
    if any(isinstance(callback, ProgressBar) for callback in callbacks):
        return []
    return [ProgressBar()] if progress is True or status_line() is not None else []


def clear_bars(trainer: Trainer) -> None:
    """Erase the trainer's bar from the terminal, before another callback prints a line."""
    for callback in trainer.callbacks:
        if isinstance(callback, ProgressBar):
            callback.clear()


def _bar(share: float | None, characters: str) -> str:
    if share is None:
        return ""
    return (characters[0] * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, characters[1])


def _joined(fields: list[str]) -> str:
    return "  ".join(filter(None, fields))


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
