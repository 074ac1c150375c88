"""Reaching the floating-point tensors inside a network's arguments and results."""

import copy
import dataclasses
from collections.abc import Callable, MutableMapping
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
    if isinstance(value, Tensor):
        return change(value) if value.dtype in CASTABLE else value
    if isinstance(value, (tuple, list)):
        items = [map_floats(change, item) for item in value]
        if all(new is old for new, old in zip(items, value, strict=True)):
            return value
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if isinstance(value, MutableMapping):
        return _replace(value, dict(value.items()), change, type(value).__setitem__)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
        return _replace(value, fields, change, object.__setattr__)
    return value


def _replace(
    value: Any, items: dict[Any, Any], change: Callable[[Tensor], Tensor], put: Callable[..., None]
) -> Any:
    result = value
    for key, old in items.items():
        new = map_floats(change, old)
        if new is not old:
            if result is value:
                result = copy.copy(value)
            put(result, key, new)
    return result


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
