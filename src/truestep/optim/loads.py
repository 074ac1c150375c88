"""Noticing that weights have been loaded into a network, at no cost to a step."""

import weakref
from typing import Any

from torch import Tensor, nn

from truestep._support.private import add_load_hook, local
from truestep._support.tensors import checksum


class LoadWatch:
    """Tells which of a network's tensors `load_state_dict` has changed.

    Version counters can't tell a load from an edit between steps, such as clipping the weights. So
    each watched module gets a hook on loading, for as long as this object lives. Checksums are
    compared, so that swapping other weights in and out again counts as no change.

    Attributes:
        before: The checksum of each tensor before its first load, by its table's id and its key.
            Empty it to forget those loads.
    """

    def __init__(self) -> None:
        self.before: dict[tuple[int, str], int | None] = {}
        self._watched: dict[int, dict[str, dict[str, Any]]] = {}

    def add(self, module: nn.Module, table: dict[str, Any], key: str) -> None:
        """Watch the tensor under `key` in one of the module's tables of parameters or buffers."""
        if id(module) not in self._watched:
            handle = add_load_hook(module, _Hook(self))
            weakref.finalize(self, handle.remove)
        self._watched.setdefault(id(module), {})[key] = table

    def note(self, module: nn.Module) -> None:
        """Record the checksums of a module's watched tensors, which are about to be loaded."""
        for key, table in self._watched.get(id(module), {}).items():
            if (id(table), key) not in self.before:
                self.before[id(table), key] = _checksum(table[key])

    def has_changed(self, table: dict[str, Any], key: str) -> bool:
        """Return whether a module's parameter or buffer differs from what it was before a load."""
        place = id(table), key
        return place in self.before and _checksum(table[key]) not in (self.before[place], None)


class _Hook:
    """The hook of a `LoadWatch`. In a copied or pickled network, it does nothing."""

    def __init__(self, watch: LoadWatch) -> None:
        self._watch = weakref.ref(watch)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if (watch := self._watch()) is not None:
            watch.note(module)

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # It takes any arguments, and unpickles without truestep.


def _checksum(tensor: Tensor | None) -> int | None:
    """Return the checksum of this rank's shard, or None for a tensor without values."""
    return None if tensor is None or tensor.is_meta else checksum(local(tensor))
