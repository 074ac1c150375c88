"""Reaching the floating-point tensors inside a network's arguments and results."""

import copy
import dataclasses
from collections import UserDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
CASTABLE = (*HALVES, torch.float32)


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """`value` with `change` applied to each half or fp32 tensor in it.

    A container in which nothing changes is returned itself, so that a list which a module
    appends to stays the caller's list.
    """
    return _mapped(change, value)[0]


def _mapped(change: Callable[[Tensor], Tensor], value: Any) -> tuple[Any, bool]:
    # The flag says whether anything changed: the compiler can't apply `is` to containers.
    if isinstance(value, Tensor):
        new = change(value) if value.dtype in CASTABLE else value
        return new, new is not value
    if isinstance(value, (tuple, list)):
        items, changed = [], False
        for item in value:
            new, differs = _mapped(change, item)
            items.append(new)
            changed = changed or differs
        if not changed:
            return value, False
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items), True
    if isinstance(value, (dict, UserDict)):
        items, changed = _mapped(change, list(value.values()))
        if changed:
            keys, value = list(value), value.copy() if type(value) is dict else copy.copy(value)
            for key, item in zip(keys, items, strict=True):
                value[key] = item
        return value, changed
    if hasattr(type(value), "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(value)]
        items, changed = _mapped(change, [getattr(value, name) for name in names])
        if changed:
            value = copy.copy(value)
            for name, item in zip(names, items, strict=True):
                object.__setattr__(value, name, item)  # it may be frozen
        return value, changed
    return value, False


def floats_in(value: Any) -> list[Tensor]:
    """The half and fp32 tensors in `value`, in order."""
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_floats(note, value)
    return found


def to_fp32(value: Any) -> Any:
    return map_floats(lambda tensor: tensor.float(), value)
