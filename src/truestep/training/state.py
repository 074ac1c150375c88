"""The trainer's state: all that affects a later step, as nested tensors and plain values."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from truestep._support.stateful import SavedState, Stateful
from truestep.devices.randomness import RunSeed
from truestep.errors import CheckpointError
from truestep.migrations.checkpoints import FORMAT, migrate_state
from truestep.parallel.engine import Engine
from truestep.training.settings import Settings

logger = logging.getLogger("truestep")


class TrainerState:
    """Collects the states of the trainer's components into one dict, and restores them in order.

    The state's "own" entry holds what differs from rank to rank, and is None if nothing does.

    Args:
        open_seed: The run's seed if the user gave none, or else None. Restoring a state sets it to
            the saved seed.
    """

    def __init__(
        self,
        parts: Sequence[Stateful],
        settings: Settings,
        engine: Engine,
        open_seed: RunSeed | None,
    ) -> None:
        self._open_seed = open_seed
        self._parts, self._settings, self._engine = [*parts, settings], settings, engine

    def capture(self) -> dict[str, Any]:
        """Return the states of all components as one dict. Every rank must call it."""
        shared: dict[str, Any] = {"format": FORMAT}
        per_rank: dict[str, Any] = {}
        for part in self._parts:
            replica = part.replica_state()
            for key, value in replica.items():
                shared[key] = self._engine.agreed(value) if isinstance(value, Mapping) else value
            shared |= part.shared_state()
            per_rank |= (replica if self._engine.ranks_differ else {}) | part.rank_state()
        return shared | {"own": per_rank or None}

    @torch.no_grad()
    def restore(self, state: Mapping[str, Any]) -> None:
        """Load a state into all components, or raise `CheckpointError` before changing any."""
        state = migrate_state(state)  # The user may have kept a `state_dict()` with torch.save.
        changed = self._settings.changed_since(state["settings"])
        if self._open_seed is not None:
            changed.pop("seed", None)
        saved = SavedState(state, changed, self._engine.place)
        per_rank = {} if saved.ranks_changed else state["own"] or {}
        entries = {**state, **per_rank} if self._engine.ranks_differ else {**per_rank, **state}
        saved = dataclasses.replace(saved, entries=entries)
        try:
            changes = [change for part in self._parts for change in part.changes(saved)]
        except CheckpointError as error:
            raise CheckpointError(
                f"Can't go on from the state at step {saved.steps}: {error}. Restore that, or "
                "start a new run in another folder."
            ) from None
        for change in changes if self._engine.ranks.rank == 0 else ():
            logger.warning(
                "Changed since the checkpoint, and applied: %s was %r and is now %r.", *change
            )
        for notice in state.get("notices", ()) if self._engine.ranks.rank == 0 else ():
            logger.warning("%s", notice)
        if self._open_seed is not None:
            self._open_seed.value = self._settings.values["seed"] = state["settings"]["seed"]
        for part in self._parts:
            part.restore(saved)
