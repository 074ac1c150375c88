"""Opening a store on every rank, and agreeing on the checkpoint to go on from."""

import secrets
import time
import warnings
from collections.abc import Callable
from typing import Any, Protocol

from truestep.checkpoint.format import Damaged, verify
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError

SHARING_SECONDS = 5
"""How long a network file system may take to show one rank's file to another."""


class Peers(Protocol):
    """The ranks of a run, as the trainer shows them to any callback."""

    rank: int
    world_size: int

    def gather(self, value: Any) -> list[Any]: ...


def on_every_rank(ranks: Peers, work: Callable[[], Any]) -> list[Any]:
    """Each rank's result of `work`. One rank's `CheckpointError` is raised on all."""
    try:
        outcome = work()
    except CheckpointError as error:
        if ranks.world_size == 1:
            raise
        outcome = error
    outcomes = ranks.gather(outcome)
    for outcome in outcomes:
        if isinstance(outcome, CheckpointError):
            raise outcome
    return outcomes


def open_store(store: Store, ranks: Peers, separate: bool) -> None:
    on_every_rank(ranks, lambda: store.open() if separate or ranks.rank == 0 else None)
    if separate or ranks.world_size == 1:
        return
    token = store.directory / f".writing-step-{ranks.gather(secrets.token_hex(8))[0]}"
    on_every_rank(ranks, lambda: token.mkdir() if ranks.rank == 0 else None)
    deadline = time.monotonic() + SHARING_SECONDS
    while not token.exists() and time.monotonic() < deadline:
        time.sleep(0.1)
    seen = ranks.gather(token.exists())
    if ranks.rank == 0:
        token.rmdir()
    if not all(seen):
        raise CheckpointError(
            f"The ranks don't share the checkpoint folder {store.directory}: rank "
            f"{seen.index(False)} can't see what rank 0 writes there. Use a folder on a shared "
            "disk, or Checkpoint(save_on='rank')."
        )


def newest_common(store: Store, ranks: Peers, separate: bool) -> tuple[int, dict[str, Any]]:
    """The newest checkpoint that is whole for every rank, and its manifest."""
    if not separate or ranks.world_size == 1:
        return on_every_rank(ranks, lambda: ranks.rank or store.newest_good(store.steps()))[0]

    def look(step: int) -> dict[str, Any] | str:
        try:
            return verify(store.path(step))
        except Damaged as fault:
            return str(fault)

    held = ranks.gather(store.steps())
    faults: list[str] = []
    for step in sorted(set(held[0]).intersection(*held), reverse=True):
        found = on_every_rank(ranks, lambda: look(step))  # noqa: B023
        if not any(isinstance(outcome, str) for outcome in found):
            for fault in faults if ranks.rank == 0 else ():
                warnings.warn(f"A checkpoint is damaged: {fault}. Using step {step}.", stacklevel=2)
            return step, found[0]
        faults += [outcome for outcome in found if isinstance(outcome, str)]
    holdings = "; ".join(f"rank {rank} holds steps {steps}" for rank, steps in enumerate(held))
    raise CheckpointError(
        f"No checkpoint is whole on every rank: {'; '.join([holdings, *faults])}. Nothing was "
        "deleted. Copy one to the ranks that lack it, or start a new run in another folder."
    )
