"""Starting a run from another run's checkpoint, and leaving that run untouched."""

import logging
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from truestep.callbacks.early_stopping import EarlyStopping
from truestep.callbacks.reporter import Reporter
from truestep.callbacks.trackers.logs import TrackerLog
from truestep.checkpoint.finding import find_checkpoint
from truestep.checkpoint.loading import load_on_every_rank
from truestep.checkpoint.storage.base import Storage
from truestep.errors import InputError
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


def start_branch(
    trainer: Trainer,
    folder: Storage,
    parent: Storage,
    options: Mapping[str, Any] | None,
    load: Callable[[dict[str, Any]], None],
) -> None:
    """Start a run in `folder` from a checkpoint of `parent`, by calling `load` with its state.

    The states of tracker callbacks are dropped, and the logging callbacks are told that this is a
    branch, so that they begin new logs. If the parent has stopped early, the branch gets fresh
    patience. `options` are the storage options of `parent`.
    """

    def load_without_trackers(state: dict[str, Any]) -> None:
        _drop_tracker_runs(state)
        load(state)

    reader = find_checkpoint(parent, options, trainer)
    load_on_every_rank(reader, trainer, load_without_trackers)
    for callback in trainer.callbacks:
        if isinstance(callback, Reporter):
            callback.start, callback.branch_folder = "branch", _own_folder(folder, parent)
        elif isinstance(callback, EarlyStopping):
            callback.renew_patience()
    if trainer.rank == 0:
        logger.info("Starting a branch from %s.", reader.folder)


def _own_folder(folder: Storage, parent: Storage) -> Path | None:
    """Return the local run folder of a branch, unless the branch's parent is inside that folder."""
    own = Path(_resolved(folder).removesuffix("/checkpoints"))
    return own if folder.is_local and not Path(_resolved(parent)).is_relative_to(own) else None


def _resolved(place: Storage) -> str:
    return os.path.realpath(place.location) if place.is_local else str(place).rstrip("/")


def is_of_run(folder: Storage, place: Storage) -> bool:
    """Return whether `place` is `folder`, a checkpoint in it, or the run folder that holds it."""
    ours, theirs = _resolved(folder), _resolved(place)
    is_inside = re.fullmatch(rf"{re.escape(ours)}(/rank-\d+)?(/step-\d+)?", theirs)
    return bool(is_inside) or ours == f"{theirs}/checkpoints"


def note_resume(trainer: Trainer) -> None:
    """Tell the logging callbacks that their restored state is that of the run's newest checkpoint.

    Their later rows are then a killed run's, which this run writes again.
    """
    for callback in trainer.callbacks:
        if isinstance(callback, Reporter) and callback.start == "restored":
            callback.start = "resumed"


def refuse_own_parent(folder: Storage, parent: Storage) -> None:
    """Raise if `start_from` names the run that is saved into `folder`, or a checkpoint of it."""
    if is_of_run(folder, parent):
        raise InputError(
            f"start_from={str(parent)!r} is of the run in {folder} itself. Give the branch a new "
            "folder, or leave start_from out to resume from the newest checkpoint."
        )


def _drop_tracker_runs(state: Mapping[str, Any]) -> None:
    """Remove the trackers' states from a parent's state, so that the branch opens new runs."""
    names = set(_class_names(TrackerLog))
    for states in (state["callbacks"], (state["own"] or {}).get("own_callbacks", {})):
        for key in [key for key in states if key.rpartition(" ")[0] in names]:
            del states[key]


def _class_names(base: type[Any]) -> Iterator[str]:
    yield base.__name__
    for subclass in base.__subclasses__():
        yield from _class_names(subclass)
