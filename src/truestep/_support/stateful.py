"""How a part of the trainer saves and restores its own state."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

Write = Callable[[], Any]
"""One of the changes that a step makes, for which all memory has been allocated.

It is either a single call into PyTorch, or has the same effect when it is called again.
"""


class Change(NamedTuple):
    """Something that the user has changed since a state was saved."""

    name: str
    then: Any
    now: Any


@dataclasses.dataclass(frozen=True)
class SavedState:
    """A state that is being restored, as one rank sees it.

    Attributes:
        entries: What the parts saved, by key.
        changed_options: The values in `trainer.settings` that have changed since, by name.
        place: `place(value, like)` gives a saved tensor the sharding that `like` has now.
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
        """Whether the data is now divided among other ranks."""
        return not self.changed_options.keys().isdisjoint({"world_size", "tensor_parallel_size"})

    def own_table(self, key: str) -> dict[str, Any]:
        """This rank's "own_<key>", in which None stands for the value that rank 0 has in `key`."""
        common = self.entries[key]
        own = self.entries.get(f"own_{key}", common)
        return {name: common[name] if value is None else value for name, value in own.items()}

    def placed(self, key: str, like: Mapping[str, Any]) -> dict[str, Any]:
        """The tensors under `key`, each sharded as its namesake in `like` is."""
        tensors = self.entries[key] or {}
        return {name: self.place(value, like.get(name)) for name, value in tensors.items()}


class Stateful:
    """A part with state that affects a later step. It overrides the methods that it needs.

    The keys that it saves under belong to the checkpoint format. A new key that is always written
    needs a new format version, with a migration in `truestep.migrations`.
    """

    def shared_state(self) -> dict[str, Any]:
        """Entries that are the same on every rank."""
        return {}

    def replica_state(self) -> dict[str, Any]:
        """Entries that differ between ranks when the weights do, as under local SGD."""
        return {}

    def rank_state(self) -> dict[str, Any]:
        """Entries that are this rank's alone. They are restored only on as many ranks."""
        return {}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        """What to tell the user has changed. Raises `CheckpointError` to refuse the state.

        It is called on every part before any is restored, and must change nothing.
        """
        return ()

    def restore(self, saved: SavedState) -> None:
        """Take on the state."""


class Nested(Stateful):
    """A part whose keys are put under a prefix, so that there can be several of its kind."""

    def __init__(self, prefix: str, part: Stateful) -> None:
        self._prefix, self._part = f"{prefix}/", part

    def _prefixed(self, entries: dict[str, Any]) -> dict[str, Any]:
        return {self._prefix + key: value for key, value in entries.items()}

    def _seen_from_inside(self, saved: SavedState) -> SavedState:
        own = {
            key.removeprefix(self._prefix): value
            for key, value in saved.entries.items()
            if key.startswith(self._prefix)
        }
        return dataclasses.replace(saved, entries={**saved.entries, **own})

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
