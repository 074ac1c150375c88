"""Opening a store on every rank, and agreeing on the checkpoint to resume from."""

import contextlib
import logging
import secrets
import time
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Protocol

from truestep.checkpoint.format import Damaged, Reader, rank_part
from truestep.checkpoint.storage.base import Storage, cause
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError

logger = logging.getLogger("truestep")

SHARING_SECONDS = 65.0
"""How long a rank waits to see rank 0's folder. NFS caches an absence for up to a minute."""


class RankGroup(Protocol):
    """The members of `Trainer` that checkpoints need in order to coordinate the ranks."""

    rank: int
    world_size: int

    def gather(self, value: Any) -> list[Any]: ...


class SingleProcess:
    """The `RankGroup` of a process that reads a checkpoint without other ranks."""

    rank, world_size = 0, 1

    def gather(self, value: Any) -> list[Any]:
        return [value]


def on_every_rank(gather: Callable[[Any], list[Any]], work: Callable[[], Any]) -> list[Any]:
    """Call `work` on every rank, and return all the results by rank.

    If `work` raises a `CheckpointError` on any rank, every rank raises that error (the lowest
    rank's, if there are several), so that no rank is left waiting in the next collective.

    Args:
        gather: Takes this rank's value and returns every rank's, as `Trainer.gather` does.
    """
    try:
        outcome = work()
    except CheckpointError as error:
        outcome = error
    outcomes = gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


@contextlib.contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn an `OSError` into a `CheckpointError` that names `place`.

    The error is not `Damaged`: a store that fails says nothing about the checkpoint in it.
    """
    try:
        yield
    except OSError as error:
        raise CheckpointError(f"Can't read {place}: {cause(error)}. Nothing was lost.") from None


@contextlib.contextmanager
def opened(store: Store, ranks: RankGroup, separate: bool) -> Iterator[None]:
    """Hold the lock of a folder of checkpoints for a `with` block, which every rank must enter.

    On entry it checks that the folder is writable and, if the ranks share it, that each can see
    what rank 0 writes there.

    Args:
        separate: Whether each rank has a separate store. Otherwise rank 0 locks the shared one.
    """
    keeps = separate or ranks.rank == 0
    probe = f"step-{ranks.gather(secrets.token_hex(8))[0]}"

    def attempt(work: Callable[[], Any], wanted: bool) -> Any:
        try:
            return work() if wanted else True
        except OSError as error:
            raise store.unwritable(error) from None

    with contextlib.ExitStack() as stack:
        on_every_rank(
            ranks.gather, partial(attempt, lambda: stack.enter_context(store.held()), keeps)
        )
        on_every_rank(ranks.gather, partial(attempt, lambda: store.storage.begin(probe), keeps))
        seen = on_every_rank(
            ranks.gather, partial(attempt, lambda: _shows(store, probe), not keeps)
        )
        on_every_rank(ranks.gather, partial(attempt, store.clear_unfinished, keeps))
        if not all(seen):
            raise CheckpointError(
                f"The ranks don't share the checkpoint folder {store.storage}: rank "
                f"{seen.index(False)} can't see what rank 0 writes there. Use a folder on a shared "
                "disk or in an object store, or Checkpoint(save_on='rank')."
            )
        if not separate:
            sharing = partial(store.storage.share_lock, ranks.gather)
            on_every_rank(ranks.gather, partial(attempt, sharing, True))
        yield


def _shows(store: Store, probe: str) -> bool:
    """Return whether this rank sees `probe`, a subfolder that rank 0 has made as a test.

    It waits up to `SHARING_SECONDS`, since a network file system may show the subfolder late.
    """
    began, told = time.monotonic(), False
    while not any(name.endswith(probe) for name in store.storage.names()):
        waited = time.monotonic() - began
        if waited > SHARING_SECONDS:
            return False
        if waited > SHARING_SECONDS / 10 and not told:
            logger.warning("Waiting for %s to show what rank 0 has written.", store.storage)
            told = True
        time.sleep(0.1)
    return True


def held_steps(store: Store, ranks: RankGroup, separate: bool) -> list[list[int]]:
    """Return the step numbers of the saved checkpoints, newest first. Every rank must call it.

    The result has a list for each rank if the ranks have `separate` stores, and otherwise one list.
    """
    steps = reading(store.storage)(store.steps)
    held = on_every_rank(ranks.gather, lambda: steps() if separate or ranks.rank == 0 else None)
    return held if separate else held[:1]


def newest_common(store: Store, held: list[list[int]], ranks: RankGroup, separate: bool) -> Reader:
    """Return a reader of the newest checkpoint that all ranks have intact, or raise if none is.

    `held` lists the saved steps of each rank's store, or of the one shared store. Every rank must
    call it.
    """
    steps = sorted(set(held[0]).intersection(*held), reverse=True)
    if len(held) == 1:
        return first_whole(store, steps, ranks)
    reader, faults = _search(store, steps, ranks, separate)
    if reader is None:
        holdings = [f"rank {rank} holds steps {steps}" for rank, steps in enumerate(held)]
        raise CheckpointError(
            f"No checkpoint is whole on every rank: {'; '.join([*holdings, *faults])}. Nothing was "
            "deleted. Copy one to the ranks that lack it, or start a new run in another folder."
        )
    return reader


def set_aside_later(store: Store, steps: Iterable[int], separate: bool) -> None:
    """Rename the checkpoints of `steps`, which are later than the one that the run resumes from.

    Training will save those steps again. In a shared store they were passed over as damaged, and
    get the suffix ".damaged". In a rank's `separate` store they may be intact, and get ".unused".
    """
    try:
        for step in steps:
            store.set_aside(step, "unused" if separate else "damaged")
    except OSError as error:
        raise store.unwritable(error) from None


def first_whole(store: Store, steps: Iterable[int], ranks: RankGroup) -> Reader:
    """Return a reader of the first intact checkpoint among `steps`, in a store that ranks share.

    Raises `CheckpointError` if all are damaged.
    """
    reader, faults = _search(store, steps, ranks, separate=False)
    if reader is None:
        raise CheckpointError(
            f"No checkpoint in {store.storage} is whole: {'; '.join(faults)}. Nothing was "
            "deleted. Restore one from a copy, or start a new run in another folder."
        )
    return reader


def _search(
    store: Store, steps: Iterable[int], ranks: RankGroup, separate: bool
) -> tuple[Reader | None, list[str]]:
    """Verify the checkpoints of `steps` in order, until one is intact on every rank.

    Returns its reader, or None if none is intact, and a message for each damaged file that was met.
    If a checkpoint is found, rank 0 also gives those messages as warnings.
    """
    readers: list[Reader] = []
    faults: list[str] = []

    def find_fault(step: int) -> str | None:
        try:
            readers[:] = [verified(store.folder(step), ranks, separate)]
        except Damaged as fault:
            return str(fault)
        return None

    for step in steps:
        found = on_every_rank(ranks.gather, partial(find_fault, step))
        if not any(found):
            for fault in faults if ranks.rank == 0 else ():
                warnings.warn(
                    f"A checkpoint is damaged: {fault}. Using step-{step:08d}.", stacklevel=2
                )
            return readers[0], faults
        faults += dict.fromkeys(filter(None, found))
    return None, faults


def verified(folder: Storage, ranks: RankGroup, separate: bool) -> Reader:
    """Return a reader of a checkpoint, or raise `Damaged` if a file that this rank checks is bad.

    With `separate` stores each rank checks all files. Otherwise the ranks divide them.
    """
    with reading(folder):
        reader = Reader(folder)
        reader.verify(None if separate else _share(reader, ranks))
    return reader


def _share(reader: Reader, ranks: RankGroup) -> list[str]:
    """Return the names of the files whose checksums this rank verifies.

    Saved rank r's files go to rank r modulo the world size, and the common files to rank 0.
    """
    checkers = {rank_part(rank): rank % ranks.world_size for rank in range(reader.ranks)}
    names = reader.manifest["files"]
    return [name for name in names if checkers.get(name.partition(".")[0], 0) == ranks.rank]
