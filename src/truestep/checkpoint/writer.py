"""Writing a snapshot to the store, while training goes on."""

import threading
from collections.abc import Callable, Collection, Mapping
from typing import Any

from safetensors import SafetensorError

from truestep.checkpoint.format import Snapshot, write_manifest
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError


class Writer:
    """Writes checkpoints on a thread, one at a time, so that there is one copy of the state.

    Args:
        gather: Gives each rank's value, and may be called from that thread.
        separate: Whether each rank has a store of its own. Otherwise rank 0 keeps the one.
    """

    def __init__(
        self,
        store: Store,
        rank: int,
        gather: Callable[[Any], list[Any]],
        separate: bool,
        keep: int | None,
    ) -> None:
        self._store, self._rank, self._gather = store, rank, gather
        self._separate, self._keep = separate, keep
        self.keeps_store = separate or rank == 0
        self._snapshot = Snapshot()
        self._thread: threading.Thread | None = None
        self._error: BaseException | None = None

    def start(
        self, state: Mapping[str, Any], facts: Mapping[str, Any], spared: Collection[int]
    ) -> None:
        """Copy the state, and begin writing it as the checkpoint of `facts["step"]`."""
        self.wait()
        self._snapshot.take(state, self._rank, with_common=self.keeps_store)
        self._thread = threading.Thread(target=self._run, args=(facts, spared), name="checkpoint")
        self._thread.start()

    def wait(self) -> None:
        if self._thread is not None:
            self._thread.join()
        self.check()

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        error, self._error = self._error, None
        if error is not None:
            raise error

    def _run(self, facts: Mapping[str, Any], spared: Collection[int]) -> None:
        step = facts["step"]
        try:
            files = self._attempt(step, lambda: self._snapshot.write(self._store.begin(step)))
            self._attempt(step, lambda: self._commit(facts, files))
            if self.keeps_store:  # Only now that every rank's new checkpoint is safe.
                self._store.prune(step, self._keep, spared)
        except BaseException as error:
            if self.keeps_store:
                self._store.abandon(step)
            self._error = error

    def _commit(self, facts: Mapping[str, Any], files: Mapping[str, Any]) -> dict[str, Any]:
        if self.keeps_store:
            write_manifest(self._store.begin(facts["step"]), facts, files)
            self._store.commit(facts["step"])
        return {}

    def _attempt(self, step: int, work: Any) -> dict[str, Any]:
        """Do `work` on every rank. Returns the files that it wrote to this rank's store."""
        try:
            outcome = work()
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", None) or error
            outcome = (
                f"Can't write {self._store.path(step)}: {cause}. The checkpoints before it are "
                "intact. Make room or mend the folder, and run again."
            )
        outcomes = self._gather(outcome)
        for failure in outcomes:
            if isinstance(failure, str):
                raise CheckpointError(failure)
        return outcome if self._separate else {k: v for files in outcomes for k, v in files.items()}
