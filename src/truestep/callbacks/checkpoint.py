"""The callback that saves checkpoints during training, and resumes from the newest."""

import contextlib
import logging
import math
import os
import signal
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from truestep._support.checks import (
    check_choice,
    check_count,
    check_flag,
    check_function,
    check_number,
)
from truestep._support.interrupts import DelayedInterrupt
from truestep._support.loading import without_garbage_collection
from truestep._support.version import __version__
from truestep.callbacks.base import Callback
from truestep.callbacks.branching import is_of_run, note_resume, refuse_own_parent, start_branch
from truestep.callbacks.requeue import check_requeue, note_progress, requeue_if_warned
from truestep.callbacks.scores import FollowedScore
from truestep.checkpoint.finding import refuse_other_save_on, refuse_step_folder
from truestep.checkpoint.format import Damaged, rank_part, read_manifest
from truestep.checkpoint.frozen import FrozenWeights
from truestep.checkpoint.lineage import require_same_run
from truestep.checkpoint.loading import load_on_every_rank
from truestep.checkpoint.rank_state import without_repeats
from truestep.checkpoint.resume import (
    held_steps,
    newest_common,
    on_every_rank,
    opened,
    reading,
    set_aside_later,
)
from truestep.checkpoint.retention import Default, Retention
from truestep.checkpoint.storage.client import Signalled, waiting_until_signal
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.store import Store
from truestep.checkpoint.tree import Encoder
from truestep.checkpoint.writer import Writer, wait_for_earlier_write
from truestep.errors import CheckpointError, InputError
from truestep.training.signals import exit_exception
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class _LastSave(NamedTuple):
    """The trainer and the step of the latest copy of a state."""

    trainer: Trainer | None = None
    step: int | None = None


class Checkpoint(Callback):
    """A callback that saves the whole training state, and resumes a restarted run from it.

    Checkpoints go to `directory/step-NUMBER/`. At the start of a run, the newest undamaged
    checkpoint there is loaded. The callback also saves when training ends, and on SIGTERM, SIGUSR1
    or a first Ctrl-C, after which the process exits with 128 plus the signal's number.

    If a resumed run leaves out `keep`, `keep_every_steps`, `best` or `keep_best`, the checkpoints
    that an earlier start kept for that argument stay. A `keep` or `keep_best` that is given applies
    to them too.

    Args:
        directory: A path, or an fsspec URL such as `s3://bucket/run`.
        start_from: A checkpoint of another run, or a folder whose newest checkpoint is meant. While
            `directory` has no checkpoint, training goes on from there as a branch. The other run is
            only read, and the branch gets new runs in its trackers.
        every_steps: Save after every this many steps. None turns this off.
        every_epochs: Save after every this many epochs. None turns this off.
        every_minutes: Save when this much time has passed since the last save. None turns this off.
            If the argument is left out, these saves don't count towards `keep`, and each stays only
            until the next checkpoint is saved.
        keep: How many of the latest checkpoints to keep. None keeps all.
        keep_every_steps: Save at every multiple of this many steps, and never remove those
            checkpoints.
        best: The name of an evaluation score, or "set/score" for a dict of evaluation sets. The
            checkpoints with the best values of that score are saved and kept too.
        best_mode: "min" or "max". "auto" minimizes a score that is named like a loss, an error or a
            perplexity, and maximizes any other.
        keep_best: How many of the best checkpoints to keep.
        resume: Whether to resume. If False, a folder that holds checkpoints is refused.
        trainable_only: Whether to leave frozen weights out. Their checksums are saved instead, and
            checked on resume.
        save_on: "main" for a folder that all ranks share. With "rank", each rank keeps a copy in
            `directory/rank-NUMBER/`, and a resume takes the newest step that all ranks hold.
        background: Whether to write on a background thread, so that training waits only for a copy
            of the state in memory. An error in writing is then raised after the next step. `train`
            never returns with a write in flight.
        requeue: Whether SIGUSR1, in a SLURM batch job, also puts the job back in the queue after
            the save.
        storage_options: Options for the URL's fsspec file system, such as its endpoint.
        before_commit: A function without arguments, called on rank 0's writing thread just before
            each checkpoint becomes visible. Use it to store files, such as a log, that must be at
            least as new as the checkpoint.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        start_from: str | os.PathLike[str] | None = None,
        every_steps: int | None = None,
        every_epochs: int | None = 1,
        every_minutes: float | None = Default(10),
        keep: int | None = Default(3),
        keep_every_steps: int | None = None,
        best: str | None = None,
        best_mode: str = "auto",
        keep_best: int = Default(1),
        resume: bool = True,
        trainable_only: bool = False,
        save_on: str = "main",
        background: bool = True,
        requeue: bool = False,
        storage_options: Mapping[str, Any] | None = None,
        before_commit: Callable[[], object] | None = None,
    ) -> None:
        self._storage = open_storage(directory, storage_options)
        self.directory = self._storage.location
        self._parent = None if start_from is None else open_storage(start_from, storage_options)
        self._storage_options = storage_options
        if self._parent is not None:
            refuse_own_parent(self._storage, self._parent)
        for option, value in {"every_steps": every_steps, "every_epochs": every_epochs}.items():
            if value is not None:
                check_count(option, value)
        if every_minutes is not None:
            check_number("every_minutes", every_minutes, above=0)
        self._every_steps, self._every_epochs = every_steps, every_epochs
        self._every_seconds = math.inf if every_minutes is None else 60 * every_minutes
        self._timed_saves_roll = isinstance(every_minutes, Default)
        self._best = None if best is None else FollowedScore("best", best, "best_mode", best_mode)
        score = (self._best.name, self._best.mode) if self._best else None
        self._retention = Retention(keep, keep_every_steps, keep_best, score)
        self._resume = check_flag("resume", resume)
        self._trainable_only = check_flag("trainable_only", trainable_only)
        self._per_rank = check_choice("save_on", save_on, ("main", "rank")) == "rank"
        self._background = check_flag("background", background)
        self._requeue = check_flag("requeue", requeue)
        if before_commit is not None:
            check_function("before_commit", before_commit, "()")
        self._before_commit = before_commit

        self._store = self._store_of(0, self._per_rank)
        self._writer: Writer | None = None
        self._resources = contextlib.ExitStack()
        self._last = _LastSave()
        self._branched: Trainer | None = None
        self._save_is_due = self._has_unsaved_progress = self._has_opened = False

    @property
    def latest_path(self) -> Path | str | None:
        """The path or URL of the newest stored checkpoint, or None if there is none."""
        with reading(self.directory):
            return next((self._store.folder(step).location for step in self._store.steps()), None)

    @property
    def best_path(self) -> Path | str | None:
        """The path or URL of the checkpoint with the best `best` score so far, or None."""
        if not self._has_opened:
            self._retention.start(self._newest_manifest(), [])
        ranking = self._retention.ranking
        return self._store.folder(ranking[0]["step"]).location if ranking else None

    def _newest_manifest(self) -> Mapping[str, Any] | None:
        with reading(self.directory):
            for step in self._store.steps():
                with contextlib.suppress(Damaged):
                    return read_manifest(self._store.folder(step))
        return None

    def _store_of(self, rank: int, per_rank: bool) -> Store:
        return Store(self._storage / rank_part(rank) if per_rank else self._storage)

    def on_train_setup(self, trainer: Trainer) -> None:
        if self._best:
            self._best.check(trainer)
        folders = [c.directory for c in trainer.callbacks if isinstance(c, Checkpoint)]
        if folders.count(self.directory) > 1:
            raise InputError(f"Two Checkpoint callbacks share {self.directory}. Give each its own.")
        if self._requeue:
            check_requeue(trainer)
        is_branch = self._parent is not None
        on_every_rank(trainer.gather, partial(refuse_step_folder, self._storage, is_branch))
        trainer.catch_signals()
        try:  # SIGUSR1 only warns of the time limit, and may yet requeue the job.
            with waiting_until_signal(lambda: trainer.caught_signal, signal.SIGTERM, signal.SIGINT):
                self._open(trainer)
        except Signalled as signalled:
            raise exit_exception(128 + signalled.args[0]) from None

    def _open(self, trainer: Trainer) -> None:
        """Lock the folder, start the writer, and load the checkpoint to go on from, if any."""
        self._store = store = self._store_of(trainer.rank, self._per_rank)
        wait_for_earlier_write(store)
        with DelayedInterrupt(max_delayed_presses=2):  # Ctrl-C must not leave the lock held.
            self._resources.enter_context(opened(store, trainer, self._per_rank))
        gather = self._resources.enter_context(trainer.background_gather())
        self._writer = Writer(
            store, trainer.rank, gather, self._per_rank, self._retention.keep, self._before_commit
        )
        self._resources.callback(self._finish_writing, self._writer)
        self._frozen = FrozenWeights(trainer.network, trainer.gather)
        self._last_save_time, self._has_opened = trainer.clock, True

        # If the last `train` ended with a save still due, and this is the same trainer, save now.
        self._save_is_due &= self._last.trainer is trainer
        ranking = self._retention.ranking if self._save_is_due else []
        unsaved_best = [entry for entry in ranking if entry["step"] == trainer.global_step]
        self._has_unsaved_progress = self._save_is_due or trainer.global_step > 0
        if any(held := held_steps(store, trainer, self._per_rank)):
            self._branched = None
            self._resume_from_newest(trainer, held)
        else:
            on_every_rank(
                trainer.gather, partial(refuse_other_save_on, self._storage, self._per_rank)
            )
            self._retention.start(None, [])
            if self._parent is not None and self._branched is not trainer:
                load = partial(self._load, trainer)
                start_branch(trainer, self._storage, self._parent, self._storage_options, load)
                self._branched, self._has_unsaved_progress = trainer, True
        for entry in unsaved_best if self._save_is_due and self._best else ():
            self._retention.rank(entry)

    def _resume_from_newest(self, trainer: Trainer, held: list[list[int]]) -> None:
        """Load the newest checkpoint that all ranks can read, and set any later ones aside.

        `held` has the saved step numbers of each rank's store, or of the one shared store.
        """
        if not self._resume and self._last.trainer is not trainer:
            raise CheckpointError(
                f"{self.directory} already holds checkpoints, and resume=False. Choose an empty "
                "folder, or pass resume=True."
            )
        reader = newest_common(self._store, held, trainer, self._per_rank)
        step, stored = reader.manifest["step"], held[trainer.rank if self._per_rank else 0]
        if trainer.global_step < step:
            on_every_rank(trainer.gather, partial(self._refuse_to_undo_restore, trainer, step))
        self._retention.start(reader.manifest, [each for each in stored if each <= step])
        is_behind = trainer.global_step < max(step, 1)
        load = self._load if is_behind else self._compare
        load_on_every_rank(reader, trainer, partial(load, trainer))
        note_resume(trainer)
        if is_behind and trainer.rank == 0:
            logger.info("Resuming from %s.", reader.folder)
        assert self._writer is not None
        later = [each for each in stored if each > step and self._writer.keeps_store]
        on_every_rank(trainer.gather, partial(set_aside_later, self._store, later, self._per_rank))

    def _refuse_to_undo_restore(self, trainer: Trainer, newest_step: int) -> None:
        """Raise if `restore` has taken the trainer back to an earlier checkpoint of this folder."""
        restored = trainer.restored_from
        if restored and is_of_run(self._storage, open_storage(restored, self._storage_options)):
            raise CheckpointError(
                f"The trainer was restored from {restored}, and resuming from step {newest_step} "
                "of that folder would undo the restore. To train on from the earlier step, use "
                f"Checkpoint(new_folder, start_from={str(restored)!r})."
            )

    def _load(self, trainer: Trainer, state: dict[str, Any]) -> None:
        self._frozen.note_saved(state)
        self._frozen.put_back(state)
        trainer.load_state_dict(state)
        self._save_is_due = self._has_unsaved_progress = False

    def _compare(self, trainer: Trainer, state: dict[str, Any]) -> None:
        """Check, without loading it, that the newest checkpoint's `state` is of this trainer's run.

        This replaces a resume if the trainer has already reached that step, as in a second call of
        `train`. It also records whether the trainer is ahead of the checkpoint, and so needs a
        save.
        """
        self._frozen.note_saved(state)
        if self._last.trainer is not trainer:
            require_same_run(state, trainer.network, trainer.history)
        saved_at = state["ledger"]["steps"], state["progress"]["epoch"]
        is_ahead = (trainer.global_step, trainer.epoch) > saved_at
        self._has_unsaved_progress = self._save_is_due or is_ahead

    def on_train_ready(self, trainer: Trainer) -> None:
        # State that can't be saved is better found now than after an epoch.
        with without_garbage_collection():
            Encoder().encode(trainer.state_dict() | {"progress": None}, "")
        if self._trainable_only:
            self._frozen.start()
        if self._save_is_due:
            self._save(trainer)

    def on_step_end(self, trainer: Trainer, result: Any) -> None:
        note_progress()
        self._has_unsaved_progress = True
        step, retention = trainer.global_step, self._retention
        retention.drop_provisional()
        self._save_is_due |= _is_multiple(step, self._every_steps) or retention.is_milestone(step)

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        loop, best = trainer.own_loop, self._best
        if loop and trainer.scores_are_provisional:
            return  # The state has this step's scores already.
        if best and math.isfinite(value := best.read(scores)):
            entry = {"step": trainer.global_step, "value": value}
            entry |= {"provisional": True} if trainer.scores_are_provisional else {}
            self._save_is_due |= self._retention.rank(entry)
        self._has_unsaved_progress = True

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        self._has_unsaved_progress = True
        self._save_is_due |= _is_multiple(trainer.epoch, self._every_epochs)

    def on_step_settled(self, trainer: Trainer) -> None:
        assert self._writer is not None
        self._writer.check()
        loop = trainer.own_loop
        must_stay = self._save_is_due or bool(loop and loop.is_interrupted)
        # In the user's loop, an evaluation comes after its step has been copied.
        is_saved_again = loop is not None and self._last == (trainer, trainer.global_step)
        is_timed = trainer.clock - self._last_save_time >= self._every_seconds
        if must_stay or is_timed or is_saved_again:
            self._last_save_time = max(self._last_save_time, trainer.clock)
            self._stage(trainer, rolling=not must_stay and (self._timed_saves_roll or not is_timed))
            write = partial(self._write, wait=not self._background)
            loop.call_when_scored(write) if loop else write()
            if loop and not loop.awaits_eval:
                # If an evaluation follows after all, a kill during it must find the older ones.
                write(prune=False)
                if not loop.is_interrupted:  # The kill is near, and would cost all those steps.
                    loop.call_before_eval(self._writer.withdraw)

    def on_train_end(self, trainer: Trainer) -> None:
        # The last checkpoint must outlive the first save of a later start.
        self._has_unsaved_progress |= self._retention.rolling_step == trainer.global_step
        self._save(trainer)

    def on_interrupt(self, trainer: Trainer) -> None:
        self._save(trainer)
        if trainer.rank == 0:
            logger.warning("Stopped and saved at step %d. Run again to go on.", trainer.global_step)
        if self._requeue:
            requeue_if_warned(trainer)

    def on_train_exit(self, trainer: Trainer) -> None:
        self._writer = None
        self._resources.close()

    def _finish_writing(self, writer: Writer) -> None:
        try:
            writer.close()
        finally:
            self._save_is_due |= writer.has_failed or writer.is_staged

    def _save(self, trainer: Trainer) -> None:
        """Save the state, unless it is saved already, and wait for the write."""
        self._stage(trainer)
        self._write(wait=True)

    def _stage(self, trainer: Trainer, rolling: bool = False) -> None:
        """Copy the state for the next `_write`, unless it has been copied already.

        A `rolling` checkpoint doesn't count towards `keep`, and is pruned after the next save.
        """
        assert self._writer is not None
        if self._has_unsaved_progress:
            trainer.compare_ranks()
            state = trainer.state_dict()
            facts = {
                "truestep": __version__,
                "step": trainer.global_step,
                "world_size": trainer.world_size,
                "trainable_only": self._trainable_only,
                "ema": state["ema"] is not None,
                **self._retention.record(trainer.global_step, rolling),
            }
            state = self._frozen.leave_out(state) if self._trainable_only else state
            state = without_repeats(state, trainer.gather) if trainer.world_size > 1 else state
            self._writer.stage(state, facts, self._retention.spared())
            self._last = _LastSave(trainer, trainer.global_step)
            self._save_is_due = self._has_unsaved_progress = False

    def _write(self, wait: bool, prune: bool = True) -> None:
        assert self._writer is not None
        self._writer.start(prune=prune)
        if wait:
            self._writer.wait()


def _is_multiple(count: int, period: int | None) -> bool:
    return period is not None and count % period == 0
