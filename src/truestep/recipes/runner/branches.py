"""Branches: runs that go on from a checkpoint of another run, which stays as it is."""

from __future__ import annotations

import json
import logging
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from truestep.checkpoint import checkpoint_at, is_checkpoint, newest_step
from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles, write_whole
from truestep.recipes.runner.earlier_configs import as_at_step
from truestep.recipes.runner.mirrored import open_run
from truestep.recipes.runner.run_folder import RunFolder

logger = logging.getLogger("truestep")


@dataclass(frozen=True)
class Parent:
    """The run from whose checkpoint a new run (a branch) starts, and that checkpoint's step."""

    folder: RunFolder
    step: int

    @property
    def checkpoint(self) -> Path | str:
        """The path or URL of the checkpoint to start from. Raises `CheckpointError` if absent."""
        return checkpoint_at(self.folder.checkpoints, self.step)

    def record_in(self, branch: RunFolder) -> None:
        """Write to the branch's `parent.json` which run and step it starts from.

        Between local folders the path is relative, so that the two runs can be moved together.
        """
        place = self.folder.location
        if isinstance(place, Path):
            place = place.resolve()
            if isinstance(branch.location, Path):
                place = Path(os.path.relpath(place, branch.location.resolve()))
            place = place.as_posix()
        record = {"run": place, "step": self.step, "log_time": _log_time(self.folder)}
        write_whole(branch.parent, lambda path: path.write_text(json.dumps(record) + "\n"))

    def hand_down(self, files: RunFiles) -> None:
        """Copy the parent's `files/`, such as its class names, to the branch.

        Hidden files, checkpoints and the files that the branch already has are left out. Every
        rank must call it.
        """
        source = self.folder.run_files().folder
        for path in sorted(source.rglob("*")):
            name = path.relative_to(source)
            is_passing = any(part.startswith((".", "step-")) for part in name.parent.parts)
            if path.is_file() and not is_passing and not path.name.startswith("."):
                files.keep(name.as_posix(), partial(_copy, path))


def new_parent(run: RunFolder, step: int | None, branch: RunFolder) -> Parent | None:
    """Return the checkpoint of `run` from which the run in the folder `branch` is to start.

    That is the one at `step`, or the newest for None. Returns None if `branch` was already started
    from there and has a checkpoint, so that the same command resumes it. Raises an `InputError` if
    `branch` holds any other run. The parent's `config` has the settings of that step.
    """
    if branch.has_started():
        recorded = _read_record(branch)
        if not recorded or not _is_parent(run, recorded) or step not in (None, recorded[1]):
            wanted = "" if step is None else f" at step {step}"
            raise InputError(
                f"{branch.location} already holds a run that is no branch of {run.location}"
                f"{wanted}. Give --out a new folder."
            )
        if is_checkpoint(branch.checkpoints):
            return None
        step = recorded[1]
    step = newest_step(run.checkpoints) if step is None else step
    if step is None:
        raise InputError(f"{run.location} has no checkpoint yet, so it can't have a branch.")
    checkpoint_at(run.checkpoints, step)
    then = as_at_step(run, step)
    if then.config != run.config:
        earlier = run.location_of(then.config)
        logger.info("The run's settings changed after step %d. The branch takes %s.", step, earlier)
    return Parent(then, step)


def recorded_parent(branch: RunFolder) -> Parent | None:
    """Return the run and step that `branch` was started from, or None if it began from scratch.

    They are read from its `parent.json`. Raises an `InputError` if that run is no longer there.
    """
    recorded = _read_record(branch) if branch.has_started() else None
    if recorded is None:
        return None
    place, step, _ = recorded
    parent = open_run(place)
    if not (parent.has_started() and _is_parent(parent, recorded)):
        raise InputError(
            f"{branch.location} needs step {step} of its parent, which is no longer in {place}. "
            f"Give the parent's new place: truestep resume PARENT --out {branch.location}"
        )
    return Parent(parent, step)


_Record = tuple[Path | str, int, float | None]
"""The parent's path or URL, the step, and the time of the first row in the parent's log."""


def _read_record(branch: RunFolder) -> _Record | None:
    if not branch.parent.is_file():
        return None
    try:
        record = json.loads(branch.parent.read_bytes())
        place = record["run"] if "://" in record["run"] else (branch.path / record["run"]).resolve()
        return place, int(record["step"]), record["log_time"]
    except (ValueError, TypeError, KeyError, RecursionError):
        damaged = branch.location_of(branch.parent)
        raise InputError(f"{damaged} is damaged. Copy the run again.") from None


def _is_parent(run: RunFolder, recorded: _Record) -> bool:
    """Return whether `run` is the run that a branch's `parent.json` describes.

    The time of its log's first row identifies it, even after a move. If no time was recorded, the
    paths are compared.
    """
    place, _, log_time = recorded
    if log_time is not None:
        return _log_time(run) == log_time
    return place == (run.location.resolve() if isinstance(run.location, Path) else run.location)


def _log_time(run: RunFolder) -> float | None:
    run.fetch(run.metrics)
    with suppress(OSError, ValueError, TypeError, KeyError), run.metrics.open("rb") as log:
        return json.loads(log.readline())["time"]
    return None


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
