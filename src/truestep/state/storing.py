"""Converting the user's objects to plain values for a checkpoint, and writing those back."""

import copy
from collections import deque
from collections.abc import Collection
from pathlib import PurePath
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep._support.generators import (
    generator_state,
    is_restorable_generator,
    set_generator_state,
)
from truestep._support.tree import map_tensors
from truestep.state import scope
from truestep.state.copies import refill, write
from truestep.state.places import ABSENT
from truestep.state.walker import (
    CODE,
    has_state_dict,
    holder_of_attributes,
    is_plain_tensor,
    is_state_attribute,
    is_writable,
)

_TAG = "$state"
_PLAIN = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device, range)
_DEEPEST = 50


class NotStorable(Exception):
    """Raised if a value can't be saved or restored. Its text follows the value's name in a log."""


def _tagged(kind: str, value: Any = None) -> dict[str, Any]:
    return {_TAG: kind, "value": value}


class Serializer:
    """Converts objects to plain values, and writes those into the objects of a new process.

    A checkpoint names no classes or functions, so that loading it runs no code. A custom object is
    therefore not created on a resume: the script must have built it already.

    Args:
        device: The device for a restored tensor that is not written into an existing one.
        elsewhere: The ids of objects that the trainer saves separately, such as the optimizers.
    """

    def __init__(self, device: torch.device, elsewhere: Collection[int]) -> None:
        self._device, self._elsewhere = device, elsewhere

    def stored(self, value: Any, holders: tuple[int, ...] = ()) -> Any:
        """Return `value` as plain values and containers, or raise `NotStorable`.

        As in a `state_dict`, tensors are not copied. `holders` has the enclosing objects' ids.
        """
        if type(value) in _PLAIN or isinstance(value, np.generic | PurePath):
            return value
        if value is ABSENT:
            return _tagged("absent")
        if id(value) in self._elsewhere or id(value) in holders or isinstance(value, CODE):
            return _tagged("as built")
        if len(holders) > _DEEPEST:
            raise NotStorable(f"is nested over {_DEEPEST} deep")
        holders += (id(value),)
        if isinstance(value, Tensor) and (is_plain_tensor(value) or value.is_sparse):
            is_apart = value.is_cpu and self._device.type != "cpu"
            return _tagged("on the host", value.detach()) if is_apart else value.detach()
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return np.asarray(value)
        if is_restorable_generator(value):
            return _tagged("generator", generator_state(value))
        if isinstance(value, nn.Module | Optimizer | LRScheduler) or has_state_dict(value):
            return _tagged("state_dict", self._checked(value.state_dict()))
        if isinstance(value, dict):
            items = {self._checked(k): self.stored(item, holders) for k, item in value.items()}
            return _tagged("dict", items) if _TAG in items else items
        if isinstance(value, list | tuple | deque | set | frozenset):
            return self._stored_items(value, holders)
        if scope.is_service(value):
            return _tagged("as built")
        holder, keys = holder_of_attributes(value)
        if isinstance(value, Tensor) or not keys or scope.package_of(type(value)) == "torch":
            raise NotStorable(f"holds a {type(value).__name__}, which a checkpoint can't store")
        attributes = {key: holder.get(key, ABSENT) for key in filter(is_state_attribute, keys)}
        return _tagged("object", self.stored(attributes, holders))

    def _stored_items(self, container: Any, holders: tuple[int, ...]) -> Any:
        if isinstance(container, set | frozenset):
            return set(self._checked(list(container)))
        items = [self.stored(item, holders) for item in container]
        if isinstance(container, deque):
            return deque(items, container.maxlen)
        if hasattr(container, "_fields"):
            return _tagged("named tuple", items)
        return items if isinstance(container, list) else tuple(items)

    def _checked(self, value: Any) -> Any:
        """Return `value`, or raise if it holds anything but plain values, tensors and arrays."""
        if isinstance(value, dict):
            self._checked(list(value.items()))
        elif isinstance(value, list | tuple | deque | set | frozenset):
            for item in value:
                self._checked(item)
        elif not isinstance(value, (*_PLAIN, Tensor, np.ndarray, np.generic, PurePath)):
            raise NotStorable(f"holds a {type(value).__name__}, which a checkpoint can't store")
        return value

    def restored(self, stored: Any, live: Any, *, in_place: bool) -> Any:
        """Undo `stored`, and return the object that is to replace the current value `live`.

        With `in_place`, the saved values are written into `live` where they fit, and it is
        returned. Otherwise new tensors and containers are made, since the user's code may use
        `live` again as an initial value.
        """
        if isinstance(stored, dict) and _TAG in stored:
            return self._restored_tagged(stored[_TAG], stored["value"], live, in_place)
        if isinstance(stored, Tensor):
            device = live.device if isinstance(live, Tensor) and in_place else self._device
            return _restored_tensor(stored, live, device, in_place)
        if isinstance(stored, np.ndarray):
            fits = isinstance(live, np.ndarray) and live.shape == stored.shape
            if not (in_place and fits and live.flags.writeable):
                return stored.copy()
            live[...] = stored
            return live
        if isinstance(stored, dict | list | tuple | deque | set):
            return self._restored_items(stored, live, in_place)
        is_wrapped = isinstance(live, np.generic) and type(stored) is type(live.item())
        return type(live)(stored) if is_wrapped or isinstance(live, PurePath) else stored

    def _restored_items(self, stored: Any, live: Any, in_place: bool) -> Any:
        is_alike = isinstance(live, type(stored))
        if isinstance(stored, dict):
            current = live if is_alike else {}
            items: Any = {
                key: self.restored(item, current.get(key, ABSENT), in_place=in_place)
                for key, item in stored.items()
            }
        else:
            current = list(live) if is_alike and not isinstance(live, set) else []
            # `[torch.zeros(3)] * 2` is one tensor, which can't take the values of two.
            in_place &= len(set(map(id, current))) == len(current)
            current += [ABSENT] * (len(stored) - len(current))
            pairs = zip(stored, current, strict=False)
            items = [self.restored(item, each, in_place=in_place) for item, each in pairs]
        if isinstance(stored, tuple):
            return tuple(items)
        container = live if is_alike and in_place else copy.copy(live if is_alike else stored)
        refill(container, items)
        return container

    def _restored_tagged(self, kind: str, stored: Any, live: Any, in_place: bool) -> Any:
        if kind == "absent":
            return ABSENT
        if kind == "on the host":
            return _restored_tensor(stored, live, torch.device("cpu"), in_place)
        if kind == "dict":
            return self._restored_items(stored, live, in_place)
        if kind == "named tuple" and hasattr(live, "_fields"):
            return type(live)(*self._restored_items(tuple(stored), live, in_place))
        if kind == "generator" and isinstance(stored, Tensor) and (live is None or live is ABSENT):
            # A network may make its generator in its first pass, once it knows the device.
            is_on_host = stored.shape == torch.default_generator.get_state().shape
            live = torch.Generator("cpu" if is_on_host else self._device)
        if kind == "generator" and is_restorable_generator(live):
            set_generator_state(live, stored)
        elif kind == "state_dict" and has_state_dict(live):
            live.load_state_dict(map_tensors(Tensor.clone, stored))
        elif kind == "object" and live is not ABSENT and holder_of_attributes(live)[1]:
            holder = holder_of_attributes(live)[0]
            for key, item in stored.items():
                value = self.restored(item, holder.get(key, ABSENT), in_place=in_place)
                if value is not ABSENT:
                    holder[key] = value
        elif kind != "as built" or live is ABSENT or live is None:
            raise NotStorable("held an object that this run has not built")
        return live


def _restored_tensor(stored: Tensor, live: Any, device: torch.device, in_place: bool) -> Tensor:
    is_alike = isinstance(live, Tensor) and is_writable(live) and live.dtype == stored.dtype
    if is_alike and (in_place or isinstance(live, nn.Parameter)):
        write(live, stored)
        return live
    return stored.to(device, copy=True)
