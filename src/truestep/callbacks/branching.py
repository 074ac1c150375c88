"""Keeping a run apart from the checkpoint and the trackers of the run that it starts from."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from truestep.callbacks.reporter import Reporter
from truestep.callbacks.trackers.logs import TrackerLog
from truestep.checkpoint.finding import is_one_checkpoint
from truestep.checkpoint.resume import reading
from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError, InputError


def refuse_step_folder(folder: Storage, is_branch: bool) -> None:
    """Raise if `folder` is a single checkpoint, or is named like one that has been pruned."""
    with reading(folder):
        is_named_so = not is_branch and re.search(r"(^|/)step-\d{8,}/?$", str(folder))
        if is_one_checkpoint(folder) or (is_named_so and not Store(folder).steps()):
            raise CheckpointError(
                f"{folder} is one step's checkpoint, and Checkpoint needs a folder to save into. "
                "Give the folder above it to resume that run, or go on from this step with "
                f"Checkpoint(new_folder, start_from={str(folder)!r})."
            )


def refuse_own_parent(folder: Storage, parent: Storage) -> None:
    """Raise if `start_from` names the folder that is saved into, or a checkpoint in it."""
    ours, theirs = (
        os.path.realpath(each.location) if each.is_local else str(each).rstrip("/")
        for each in (folder, parent)
    )
    if re.fullmatch(rf"{re.escape(ours)}(/rank-\d+)?(/step-\d+)?", theirs):
        raise InputError(
            f"start_from={str(parent)!r} is of the run in {folder} itself. Give the branch a new "
            "folder, or leave start_from out to resume from the newest checkpoint."
        )


def drop_tracker_runs(state: Mapping[str, Any]) -> None:
    """Remove the trackers' states from a parent's state, so that the branch opens new runs."""
    names = set(_class_names(TrackerLog))
    for states in (state["callbacks"], (state["own"] or {}).get("own_callbacks", {})):
        for key in [key for key in states if key.rpartition(" ")[0] in names]:
            del states[key]


def announce_branch(callbacks: Iterable[Any]) -> None:
    """Tell the logs that the run is a new branch, so that none continues the parent's."""
    for callback in callbacks:
        if isinstance(callback, Reporter):
            callback.start = "branch"


def _class_names(base: type[Any]) -> Iterator[str]:
    yield base.__name__
    for subclass in base.__subclasses__():
        yield from _class_names(subclass)
