"""Writing a snapshot to the store, while training goes on."""

import contextlib
import logging
import os
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

from safetensors import SafetensorError

from truestep._support.interrupts import DelayedInterrupt
from truestep.checkpoint.format import write_manifest
from truestep.checkpoint.resume import on_every_rank
from truestep.checkpoint.snapshot import Snapshot
from truestep.checkpoint.storage.base import cause
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError

logger = logging.getLogger("truestep")

_latest_writes: dict[str, Future[None]] = {}
os.register_at_fork(after_in_child=_latest_writes.clear)


def wait_for_earlier_write(store: Store) -> None:
    """Wait for a background write to this store that outlived its `train` call, after Ctrl-C."""
    if earlier := _latest_writes.get(str(store.storage)):
        wait([earlier])


class Writer:
    """A background thread that writes checkpoints one at a time, from one copy of the state.

    Args:
        gather: Takes this rank's value and returns every rank's. It is called from the thread.
        separate: Whether each rank has a separate store. Otherwise rank 0 manages the shared one.
        keep: How many of the latest checkpoints to keep. None keeps all.
        before_commit: Called on rank 0's thread, when every file but the manifest is stored.

    Attributes:
        keeps_store: Whether this rank begins, commits and prunes checkpoints.
        has_failed: Whether the latest write has failed.
        is_staged: Whether there is a copy whose write has not begun.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        gather: Callable[[Any], list[Any]],
        separate: bool,
        keep: int | None,
        before_commit: Callable[[], object] | None = None,
    ) -> None:
        self._store, self._rank, self._gather = store, rank, gather
        self._separate, self._keep, self._before_commit = separate, keep, before_commit
        self.keeps_store = separate or rank == 0
        self.has_failed = self._has_held_back = False
        self._snapshot = Snapshot()
        self._thread = ThreadPoolExecutor(1, "checkpoint")
        self._writing: Future[None] | None = None
        self._error: BaseException | None = None
        self._facts: Mapping[str, Any] = {}
        self._spared: Collection[int] = ()
        self.is_staged = self._must_prune = False

    def stage(
        self, state: Mapping[str, Any], facts: Mapping[str, Any], spared: Collection[int]
    ) -> None:
        """Copy `state` as the checkpoint of `facts["step"]`, in place of any unwritten copy.

        Args:
            facts: The entries for the manifest.
            spared: The steps whose checkpoints must not be pruned afterwards.
        """
        self.wait()
        self.is_staged = self._must_prune = False
        self._snapshot.take(state, self._rank, with_common=self.keeps_store)
        self._facts, self._spared = facts, spared
        self.is_staged = self._must_prune = True

    def start(self, *, prune: bool = True) -> None:
        """Begin writing the copy that `stage` has made, unless that has begun already.

        Without `prune`, the checkpoints that it supersedes stay until a later call.
        """
        with DelayedInterrupt():
            if self.is_staged:
                self._submit(self._write)
            if prune and self._must_prune:
                self._submit(self._prune)
            self.is_staged, self._must_prune = False, self._must_prune and not prune

    def withdraw(self) -> None:
        """Remove the checkpoint that was started without `prune`. The next `start` rewrites it."""
        self.wait()
        with DelayedInterrupt():
            self._submit(self._remove)
            self.is_staged = True
        self.wait()

    def _submit(self, work: Callable[[int], None]) -> None:
        self._writing = self._thread.submit(self._run, work)
        _latest_writes[str(self._store.storage)] = self._writing

    @property
    def is_writing(self) -> bool:
        return self._writing is not None and not self._writing.done()

    def wait(self) -> None:
        """Wait for the write in progress, and raise its error if it fails."""
        if self._writing is not None:
            self._writing.result()
        self.check()

    def close(self) -> None:
        """Wait for the last write, and end the thread."""
        self._thread.shutdown()
        self.wait()

    def check(self) -> None:
        """Raise the error of a write that has failed, once, without waiting."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, work: Callable[[int], None]) -> None:
        try:
            work(self._facts["step"])
        except BaseException as error:
            with contextlib.suppress(OSError, CheckpointError):  # The next start also cleans up.
                self._store.clear_unfinished() if self.keeps_store else None
            self.has_failed, self._error = True, error

    def _write(self, step: int) -> None:
        store, snapshot = self._store, self._snapshot
        names = self._write_on_every_rank(step, lambda: self.keeps_store and store.begin(step))
        folder = store.storage / names[self._rank if self._separate else 0]
        parts = self._write_on_every_rank(
            step, lambda: (snapshot.write(folder), snapshot.count_not_finite())
        )
        ours = [parts[self._rank]] if self._separate else parts
        files = {name: entry for entries, _ in ours for name, entry in entries.items()}
        not_finite = sum(count for _, count in parts)

        def commit() -> None:
            if self._before_commit and self._rank == 0:
                self._before_commit()
            if self.keeps_store:
                write_manifest(folder, {**self._facts, "not_finite": not_finite}, files)
                store.commit(step)

        self._write_on_every_rank(step, commit)
        self.has_failed = False

    def _remove(self, step: int) -> None:
        self._write_on_every_rank(
            step, lambda: self._store.remove(step) if self.keeps_store else None
        )

    def _write_on_every_rank(self, step: int, work: Callable[[], Any]) -> list[Any]:
        """Run `work` through `on_every_rank`, with a failure to write as a `CheckpointError`."""

        def explained() -> Any:
            try:
                return work()
            except (OSError, SafetensorError) as error:
                is_local = self._store.storage.is_local
                repair = "Make room or mend the folder" if is_local else "Mend that"
                raise CheckpointError(
                    f"Can't write {self._store.folder(step)}: {cause(error)}. The checkpoints "
                    f"before it are intact. {repair}, and run again."
                ) from None

        return on_every_rank(self._gather, explained)

    def _prune(self, step: int) -> None:
        if self.has_failed or not self.keeps_store:  # Otherwise every rank has committed.
            return
        try:
            held_back = self._store.prune(step, self._keep, self._spared)
        except (OSError, CheckpointError) as error:  # The new checkpoint is safe, so go on.
            logger.warning("Can't remove an old checkpoint: %s.", cause(error))
            return
        if held_back and self._store.count_not_finite(step) and not self._has_held_back:
            self._has_held_back = True
            logger.warning(
                "%s holds values that are not finite, so %s is kept.",
                self._store.folder(step),
                self._store.folder(held_back[0]),
            )
