"""Loading saved values into a network, whose buffers and extra state may have had other shapes."""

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
    """Whether it is the key of what some module's `get_extra_state` returns."""
    return key.rpartition(".")[2] == "_extra_state"


def _owner(network: nn.Module, key: str) -> tuple[nn.Module | None, str]:
    path, _, name = key.rpartition(".")
    try:
        return network.get_submodule(path), name
    except AttributeError:  # A hook has added a key that names no module.
        return None, name


def may_be_buffer(network: nn.Module, key: str) -> bool:
    """Whether the key is that of a saved buffer, or one that a module is free to register."""
    module, name = _owner(network, key)
    if module is None or is_extra_state(key) or not private.is_saved_buffer(module, name):
        return False
    return name in private.buffer_table(module) or not hasattr(module, name)


def is_placeholder(network: nn.Module, key: str) -> bool:
    """Whether it is a buffer that gets its shape in a pass: None, empty, or a quantiser's."""
    module, name = _owner(network, key)
    if module is None or not may_be_buffer(network, key):
        return False
    if name not in (table := private.buffer_table(module)):
        return False
    is_quantiser = type(module).__module__.startswith(("torch.ao.quantization", "torchao."))
    return table[name] is None or table[name].numel() <= is_quantiser


@torch.no_grad()
def load_values(network: nn.Module, values: Mapping[str, Any], *, strict: bool = True) -> None:
    """Load these entries of a `state_dict`. The others stay, and a buffer given None is unset."""
    live = network.state_dict()
    misfits = [key for key, value in values.items() if not _fits(value, live.get(key))]
    if buffers := [key for key in misfits if may_be_buffer(network, key)]:
        for key in buffers:
            _make_room(network, key, values[key])
        live = network.state_dict()
    # The dict itself is kept, since it has the layers' versions, which loading consults.
    for key in live.keys() & values.keys():
        own = is_extra_state(key)
        live[key] = _retyped(copy.deepcopy(values[key]), live[key]) if own else values[key]
    load_state_dict(network, live, strict=strict)


def _fits(value: Any, live: Any) -> bool:
    is_dense = isinstance(live, Tensor) and live.layout == torch.strided
    return is_dense and isinstance(value, Tensor) and value.shape == live.shape


def _make_room(network: nn.Module, key: str, value: Tensor | None) -> None:
    module, name = _owner(network, key)
    assert module is not None
    table = private.buffer_table(module)
    if value is None:
        table[name] = None
    elif (old := table.get(name)) is None:
        beside = next(network.parameters(), value)
        table[name] = value.to(beside.device, copy=True)
    elif old.layout == value.layout == torch.strided:
        old.data = old.new_empty(value.shape, dtype=value.dtype)  # Others may hold this tensor.
    else:
        table[name] = value.to(old.device, copy=True)


def _retyped(saved: Any, live: Any) -> Any:
    """A checkpoint stores a subclass as its base. The module's own value shows which it was."""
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
