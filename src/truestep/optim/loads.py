"""Noticing that weights have been loaded into a network, at no cost to a step."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.private import local
from truestep._support.tensors import checksum


class LoadWatch:
    """Tells which of a network's tensors `load_state_dict` has changed.

    Version counters can't tell a load from an edit between steps, such as clipping the weights. So
    each module with tensors gets a hook on loading, for as long as this object lives. Checksums are
    compared, so that swapping other weights in and out again counts as no change.

    Attributes:
        before: The checksum of each tensor before its first load, by its table's id and its key.
            Empty it to forget those loads.
    """

    def __init__(self, network: nn.Module) -> None:
        self.before: dict[tuple[int, str], int | None] = {}
        for module in network.modules():
            if private.parameter_table(module) or private.buffer_table(module):
                handle = module.register_load_state_dict_pre_hook(_Hook(self))
                weakref.finalize(self, handle.remove)

    def note(self, module: nn.Module) -> None:
        """Record the checksums of a module's tensors, which are about to be loaded."""
        for table in (private.parameter_table(module), private.buffer_table(module)):
            for key in [key for key in table if (id(table), key) not in self.before]:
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
    """Return the checksum of this rank's shard, or None for what can have no average."""
    if tensor is None or (not tensor.is_floating_point() and not tensor.is_complex()):
        return None
    tensor = local(tensor)
    is_plain = type(tensor) in (Tensor, nn.Parameter) and tensor.layout == torch.strided
    return checksum(tensor) if is_plain and not tensor.is_meta else None
