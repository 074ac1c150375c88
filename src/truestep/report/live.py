"""The callback that keeps a run's report up to date while the run trains."""

import logging
import time
from pathlib import Path

import truestep as ts
from truestep.report.page import write_page

logger = logging.getLogger("truestep")

FIRST_SECONDS = 5.0
LEAST_SECONDS = 15.0
TRAINING_PER_WRITING = 100
"""Between two reports, training goes on for at least this many times as long as a report took."""


class LiveReport(ts.Callback):
    """A callback that rewrites a run's report between steps, on rank 0. It never raises.

    Drawing blocks training. A thread would not help, since drawing is Python code that holds the
    GIL. So the pause between reports is at least 100 times as long as the last one took to write.

    Args:
        run: The run's folder on this machine.
        out: The report's path.
    """

    def __init__(self, run: Path, out: Path) -> None:
        self._run, self._out = run, out
        self._due = 0.0
        self._has_written = self._has_warned = False

    def on_train_ready(self, trainer: ts.Trainer) -> None:
        self._due = time.monotonic() + FIRST_SECONDS

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        if trainer.rank == 0 and (start := time.monotonic()) >= self._due:
            is_first = not self._has_written
            self._write(is_live=True)
            now = time.monotonic()
            # The first report also pays for Plotly's lazy imports.
            pause = 0 if is_first else TRAINING_PER_WRITING * (now - start)
            self._due = now + max(pause, LEAST_SECONDS)

    def on_interrupt(self, trainer: ts.Trainer) -> None:
        if self._has_written:  # Otherwise the page would still say that the run trains.
            self._write(is_live=False)

    def _write(self, *, is_live: bool) -> None:
        self._has_written = True
        try:
            write_page([self._run], self._out, is_live=is_live)
        except Exception as error:
            if not self._has_warned:
                self._has_warned = True
                logger.warning("Training goes on without an up-to-date report: %s", error)
