"""Loads saved values into a network, even where its buffers had other shapes when saved."""

import copy
import enum
from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.loading import load_state_dict


def is_extra_state(key: str) -> bool:
    """Return whether a `state_dict` key holds the result of a module's `get_extra_state`."""
    return key.rpartition(".")[2] == "_extra_state"


def _owner(network: nn.Module, key: str) -> tuple[nn.Module | None, str]:
    path, _, name = key.rpartition(".")
    try:
        return network.get_submodule(path), name
    except AttributeError:  # A hook has added a key that names no module.
        return None, name


def may_be_buffer(network: nn.Module, key: str) -> bool:
    """Return whether a `state_dict` key names a persistent buffer, or one not yet registered."""
    module, name = _owner(network, key)
    if module is None or is_extra_state(key) or not private.is_saved_buffer(module, name):
        return False
    return name in private.buffer_table(module) or not hasattr(module, name)


def is_placeholder(network: nn.Module, key: str) -> bool:
    """Return whether a key names a buffer that gets its real shape only in a forward pass.

    Such a buffer is None or empty, or is a quantiser's buffer with at most one element.
    """
    module, name = _owner(network, key)
    if module is None or not may_be_buffer(network, key):
        return False
    if name not in (table := private.buffer_table(module)):
        return False
    is_quantiser = type(module).__module__.startswith(("torch.ao.quantization", "torchao."))
    return table[name] is None or table[name].numel() <= is_quantiser


@torch.no_grad()
def load_values(network: nn.Module, values: Mapping[str, Any], *, strict: bool = True) -> None:
    """Load some entries of a `state_dict` into the network, and leave its other values unchanged.

    A buffer is resized or registered to fit its value, and is unset if the value is None.
    """
    live = network.state_dict()
    misfits = [key for key, value in values.items() if not _fits(value, live.get(key))]
    if buffers := [key for key in misfits if may_be_buffer(network, key)]:
        for key in buffers:
            _make_room(network, key, values[key])
        live = network.state_dict()
    # The dict itself is kept, since it has the layers' versions, which loading consults.
    for key in live.keys() & values.keys():
        is_extra = is_extra_state(key)
        live[key] = _retyped(copy.deepcopy(values[key]), live[key]) if is_extra else values[key]
    load_state_dict(network, live, strict=strict)


def _fits(value: Any, live: Any) -> bool:
    is_dense = isinstance(live, Tensor) and live.layout == torch.strided
    return is_dense and isinstance(value, Tensor) and value.shape == live.shape


def _make_room(network: nn.Module, key: str, value: Tensor | None) -> None:
    """Give the buffer at `key` the shape and dtype of `value`, or unset it for None."""
    module, name = _owner(network, key)
    assert module is not None
    table = private.buffer_table(module)
    if value is None:
        table[name] = None
    elif (old := table.get(name)) is None:
        neighbour = next(network.parameters(), value)
        table[name] = value.to(neighbour.device, copy=True)
    elif old.layout == value.layout == torch.strided:
        old.data = old.new_empty(value.shape, dtype=value.dtype)  # Keeps references to `old` valid.
    else:
        table[name] = value.to(old.device, copy=True)


def _retyped(saved: Any, live: Any) -> Any:
    """Return the saved extra state with the types that the module's current value `live` has.

    A checkpoint stores a named tuple, an enum, a path and the like as the plain type behind it.
    """
    if type(saved) is dict and isinstance(live, dict):
        items = {key: _retyped(item, live.get(key)) for key, item in saved.items()}
        if isinstance(live, defaultdict):
            return defaultdict(live.default_factory, items)
        return OrderedDict(items) if isinstance(live, OrderedDict) else items
    if type(saved) in (list, tuple) and isinstance(live, type(saved)):
        if len(saved) == len(live):
            saved = type(saved)(map(_retyped, saved, live))
            if hasattr(live, "_fields"):
                return type(live)(*saved)
        return torch.Size(saved) if isinstance(live, torch.Size) else saved
    if isinstance(live, enum.Enum) and type(saved) is type(live.value):
        return type(live)(saved)
    if isinstance(live, np.generic) and type(saved) is type(live.item()):
        return type(live)(saved)
    return type(live)(saved) if isinstance(live, PurePath) and type(saved) is str else saved
