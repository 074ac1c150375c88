"""Noticing that weights have been loaded into a network, at no cost to a step."""

import contextlib
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.private import add_load_hook, local
from truestep._support.tensors import checksum

_Place = tuple[int, str]
"""The id of a module's table of parameters or buffers, and a tensor's key in it."""


class LoadWatch:
    """Tells which of a network's tensors have been replaced, as opposed to trained or edited.

    Between two steps, only `load_state_dict` counts, since a write in place may be an edit such as
    clipping. So each watched module gets a hook on loading, for as long as this object lives. After
    `note_all`, any change counts. Checksums are compared, so that swapping other weights in and out
    again counts as no change.

    Attributes:
        before: Each tensor's dtype and checksum before its first load.
    """

    def __init__(self) -> None:
        self.before: dict[_Place, tuple[torch.dtype, int] | None] = {}
        self._watched: dict[int, dict[str, dict[str, Any]]] = {}
        self._loaded: set[_Place] = set()
        self._routine: set[_Place] = set()
        self._is_paused = False

    def add(self, module: nn.Module, table: dict[str, Any], key: str) -> None:
        """Watch the tensor under `key` in one of the module's tables of parameters or buffers."""
        if id(module) not in self._watched:
            handle = add_load_hook(module, _Hook(self))
            weakref.finalize(self, handle.remove)
        self._watched.setdefault(id(module), {})[key] = table

    def note(self, module: nn.Module) -> None:
        """Record the checksums of a module's watched tensors, which are about to be loaded."""
        for key, table in () if self._is_paused else self._watched.get(id(module), {}).items():
            self._loaded.add(place := (id(table), key))
            if place not in self.before and place not in self._routine:
                self.before[place] = _checksum(table[key])

    def note_all(self, but: Iterable[tuple[dict[str, Any], str]] = ()) -> None:
        """Record the checksums of the watched tensors, so that a write of any kind is noticed.

        The tensors in `but`, each given as its table and key, are still watched only for loads.
        """
        self._routine, left_out = set(), {(id(table), key) for table, key in but}
        for tables in self._watched.values():
            for key, table in tables.items():
                if (id(table), key) not in self.before and (id(table), key) not in left_out:
                    self.before[id(table), key] = _checksum(table[key])

    def was_loaded(self, table: dict[str, Any], key: str) -> bool:
        """Return whether `load_state_dict` has reached a tensor since the last `forget`."""
        return (id(table), key) in self._loaded

    def has_changed(self, table: dict[str, Any], key: str) -> bool:
        """Return whether a tensor's values differ from those recorded. A cast doesn't count."""
        then = self.before.get((id(table), key))
        now = then and _checksum(table[key])
        return bool(then and now and then[0] == now[0] and then[1] != now[1])

    def forget(self, *, as_edits: bool = False) -> None:
        """Forget the changes so far.

        With `as_edits`, the loads are taken to be a loop's way of editing weights after each step,
        and further loads of the same tensors are ignored until the next call.
        """
        self._routine = self._loaded if as_edits else set()
        self.before, self._loaded = {}, set()

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Ignore the loads inside the block."""
        was_paused, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = was_paused


class _Hook:
    """The hook of a `LoadWatch`. In a copied or pickled network, it does nothing."""

    def __init__(self, watch: LoadWatch) -> None:
        self._watch = weakref.ref(watch)

    def __call__(self, module: nn.Module, *_: Any) -> None:
        if (watch := self._watch()) is not None:
            watch.note(module)

    def __reduce__(self) -> Any:
        return getattr, ("", "format")  # It takes any arguments, and unpickles without truestep.


def _checksum(tensor: Tensor | None) -> tuple[torch.dtype, int] | None:
    """Return the dtype and checksum of this rank's shard, or None for a tensor without values."""
    return None if tensor is None or tensor.is_meta else (tensor.dtype, checksum(local(tensor)))
