"""Checking what a run has logged and saved, by taking its steps again in one process."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from truestep._support.version import __version__
from truestep.callbacks.base import Callback
from truestep.devices import device_for
from truestep.devices.base import cpu_threads
from truestep.errors import InputError, NonFiniteError
from truestep.explain.parting import Comparison, step_rows
from truestep.explain.retraining import (
    PlanReader,
    Retraining,
    read_log,
    saved_steps,
    start_of,
    state_at,
    steps_text,
)
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run, Start
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer


def verify_run(
    folder: RunFolder, read_plan: PlanReader, step: int | None, overrides: Sequence[str]
) -> tuple[bool, list[str]]:
    """Return whether the steps up to `step` give what the run stored, and lines that say how.

    They are taken from the checkpoint before `step`, which by default is the last checkpoint's.
    `overrides` are the changes that `read_plan` makes to the run's settings.
    """
    run = read_log(folder)
    saved = saved_steps(folder)
    last = step or max(saved, default=0) or run.last_step
    start = start_of(run, last)
    if start is None or not run.first_step < last <= run.last_step:
        logged = f", only {steps_text(run.first_step + 1, run.last_step)}" if run.last_step else ""
        raise InputError(f"the run has logged no step {last or 1}{logged}.")
    retraining = Retraining(folder, read_plan, run, last)
    _require_repeatable(run, retraining.first, last)
    check = _Check(folder, run, retraining.first, last)
    with (
        cpu_threads(int(start.platform["threads"])),
        retraining,
        contextlib.suppress(NonFiniteError),
    ):
        retraining.until(last, [check])

    found = check.comparison
    if found.parted_at is None and last in found.steps:
        verdict = f"{steps_text(retraining.first + 1, last)} gave the same bits again, in the log"
        if check.has_compared_state:
            return True, [f"Verified: {verdict}, and the checkpoint of step {last}."]
        if last in saved:
            return False, [f"The checkpoint of step {last} is damaged, though {verdict}."]
        return True, [f"Verified: {verdict}."]
    findings = found.findings or [f"The replay ended before step {last}."]
    causes = _causes(start, check.device, overrides)
    return False, ["The run and its replay differ.", *findings, *causes]


def _require_repeatable(run: Run, first: int, last: int) -> None:
    """Raise `InputError` if several ranks took any of these steps without `reproducible=True`."""
    for start in [start_of(run, first + 1), *(s for s in run.starts if first < s.step < last)]:
        ranks = int(start.platform["world_size"]) if start else 1
        if start and ranks > 1 and start.settings.get("reproducible") != "true":
            raise InputError(
                f"this run had {ranks} ranks without reproducible=true, so one process can't "
                "repeat its bits. Train it again in another folder, and use truestep diff."
            )


def _causes(start: Start, device: str | None, overrides: Sequence[str]) -> Iterator[str]:
    now = {"device": device, "torch": str(torch.__version__), "truestep": __version__}
    changed = [name for name, value in now.items() if value and start.platform[name] != value]
    for name in changed:
        yield f"The run had {name} {start.platform[name]}, and the replay has {now[name]}."
    if overrides:
        yield f"The replay has {' '.join(overrides)}."
    if start.settings.get("device") != "cpu" and start.settings.get("deterministic") != "true":
        yield "Without deterministic=true, an accelerator's kernels may give other bits each time."
    elif not (changed or overrides):
        yield "Unless its data or code has changed since, one of the two had a faulty device."


class _Check(Callback):
    """Compares the steps after `first` with the log, and the state at `last` with its checkpoint.

    It stops training at the first difference.
    """

    def __init__(self, folder: RunFolder, run: Run, first: int, last: int) -> None:
        self._folder, self._last = folder, last
        self._rows = step_rows(run, after=first)
        self.comparison = Comparison(weights_agreed_at=first or None)
        self.has_compared_state = False
        self.device: str | None = None

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        self.device = self.device or device_for(trainer.device).name
        row = next((row for row in self._rows if row["step"] >= result.step), None)
        if row is None or row["step"] != result.step:
            raise InputError(f"the run's log lacks step {result.step}.")
        self.comparison.add_step(row, result.as_dict())
        if self.comparison.parted_at is not None:
            trainer.stop()

    def on_step_settled(self, trainer: Trainer) -> None:
        agrees_to_last = trainer.global_step == self._last and self.comparison.parted_at is None
        if agrees_to_last and (stored := state_at(self._folder, self._last)):
            self.comparison.add_states(self._last, stored, trainer.state_dict())
            self.has_compared_state = True
