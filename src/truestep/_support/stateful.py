"""The interface by which each component of the trainer saves and restores its own state."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Write = Callable[[], Any]
"""A function that makes one of a step's changes to the state, with all memory already allocated.

It is either a single call into PyTorch, or has the same effect when it is called again.
"""


class Change(NamedTuple):
    """A setting that the user has changed since a state was saved, with both of its values."""

    name: str
    then: Any
    now: Any


@dataclasses.dataclass(frozen=True)
class SavedState:
    """A checkpoint's contents while they are being restored, as one rank sees them.

    Attributes:
        entries: What the trainer's components saved, by key.
        changed_options: The values in `trainer.settings` that have changed since the save, by name.
        place: `place(value, like)` returns a saved tensor with the sharding of the live tensor
            `like`.
    """

    entries: Mapping[str, Any]
    changed_options: Mapping[str, Change]
    place: Callable[[Any, Any], Any]

    @property
    def steps(self) -> int:
        return self.entries["ledger"]["steps"]

    @property
    def updates(self) -> int:
        return self.steps - self.entries["ledger"]["skips"]

    @property
    def epochs(self) -> int:
        return self.entries["progress"]["epoch"]

    @property
    def ranks_changed(self) -> bool:
        """Whether the data is divided among the ranks in another way than at the save."""
        return not self.changed_options.keys().isdisjoint({"world_size", "tensor_parallel_size"})

    def rank_table(self, key: str) -> dict[str, Any]:
        """Return this rank's version of the dict under `key`.

        That is the entry "own_<key>", in which None stands for rank 0's value. A rank without that
        entry gets rank 0's dict.
        """
        common = self.entries[key]
        own = self.entries.get(f"own_{key}", common)
        return {name: common[name] if value is None else value for name, value in own.items()}

    def placed(self, key: str, like: Mapping[str, Any]) -> dict[str, Any]:
        """Return the tensors under `key`, each sharded like the tensor of its name in `like`."""
        tensors = self.entries[key] or {}
        return {name: self.place(value, like.get(name)) for name, value in tensors.items()}


class Stateful:
    """The base class of a component of the trainer whose state a checkpoint must hold.

    A subclass overrides the methods that it needs. The keys that it saves under belong to the
    checkpoint format. A new key that is always written needs a new format version, with a migration
    in `truestep.migrations`.
    """

    def shared_state(self) -> dict[str, Any]:
        """Return the entries to save that are the same on every rank."""
        return {}

    def replica_state(self) -> dict[str, Any]:
        """Return the entries to save that follow the weights, such as optimizer state.

        They are the same on all data-parallel ranks, unless the weights differ, as under local SGD.
        """
        return {}

    def rank_state(self) -> dict[str, Any]:
        """Return the entries that are specific to this rank.

        They are restored only if the number of ranks is unchanged.
        """
        return {}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        """Return the settings that differ from those in `saved`, which the resume then logs.

        Raises `CheckpointError` if the checkpoint can't be used. It is called on every component
        before any is restored, and must modify nothing.
        """
        return ()

    def restore(self, saved: SavedState) -> None:
        """Load this component's entries from `saved`."""


class Nested(Stateful):
    """A wrapper that saves a component's state under keys that start with "prefix/".

    A trainer with several objectives has a loss scale, a schedule and so on for each of them, whose
    keys would otherwise clash.
    """

    def __init__(self, prefix: str, part: Stateful) -> None:
        self._prefix, self._part = f"{prefix}/", part

    def _prefixed(self, entries: dict[str, Any]) -> dict[str, Any]:
        return {self._prefix + key: value for key, value in entries.items()}

    def _seen_from_inside(self, saved: SavedState) -> SavedState:
        """Return `saved` with the prefixed entries also under their keys without the prefix."""
        inner = {
            key.removeprefix(self._prefix): value
            for key, value in saved.entries.items()
            if key.startswith(self._prefix)
        }
        return dataclasses.replace(saved, entries={**saved.entries, **inner})

    def shared_state(self) -> dict[str, Any]:
        return self._prefixed(self._part.shared_state())

    def replica_state(self) -> dict[str, Any]:
        return self._prefixed(self._part.replica_state())

    def rank_state(self) -> dict[str, Any]:
        return self._prefixed(self._part.rank_state())

    def changes(self, saved: SavedState) -> Iterable[Change]:
        changes = self._part.changes(self._seen_from_inside(saved))
        return (change._replace(name=f"{self._prefix}{change.name}") for change in changes)

    def restore(self, saved: SavedState) -> None:
        self._part.restore(self._seen_from_inside(saved))
