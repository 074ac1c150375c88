"""A shallow copy of the user's data, which shows what reading has changed and can undo it."""

import operator
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset, IterableDataset

from truestep._support.generators import generator_state, set_generator_state
from truestep._support.private_loaders import attributes_without_iterator
from truestep.data.parts import SCALARS, generators_in, parts_of

MOST_ARRAY_BYTES = 2**26
MOST_LIST_ITEMS = 2**25


class DataSnapshot:
    """A copy of the attributes, containers, small arrays and generator states inside `data`.

    It shows whether reading has changed a sampler or stream, and can undo that. Map-style datasets
    are left out, since they have no effect on the order. So are the objects for which `leave_out`
    returns True.

    Attributes:
        iterator: The path of an iterator inside the data, if there is one. Its position can be
            neither compared nor restored.
    """

    def __init__(self, data: Any, leave_out: Callable[[Any], bool] = lambda part: False) -> None:
        self.iterator: str | None = None
        self._copies: list[tuple[str, Any, Any]] = []
        self._generators = [(each, generator_state(each)) for each in generators_in(data).values()]

        def is_copied(part: Any) -> bool:
            is_indexed = isinstance(part, Dataset) and not isinstance(part, IterableDataset)
            return not (is_indexed or leave_out(part))

        array_bytes, items = MOST_ARRAY_BYTES, MOST_LIST_ITEMS
        for path, part in parts_of(data, is_copied, buckets=True):
            if not is_copied(part):
                continue
            if _may_hold_order(part):
                if part.nbytes <= array_bytes:
                    array_bytes -= part.nbytes
                    then = part.clone() if isinstance(part, Tensor) else part.copy()
                    self._copies.append((path, part, then))
            elif isinstance(part, list | deque | set | dict):
                if len(part) <= items:
                    items -= len(part)
                    self._copies.append((path, part, _contents(part)))
            elif isinstance(part, Iterator) and not _is_plain_object(part):
                self.iterator = self.iterator or path
            elif _is_plain_object(part):
                self._copies.append((path, part, _contents(part)))

    def change(self, epoch: int | None = None) -> str | None:
        """Return the path of something that has changed since the snapshot, or None.

        Generators don't count, nor does an attribute such as `self.epoch` that was set to `epoch`.
        """
        for path, part, then in self._copies:
            if isinstance(then, dict):
                now = _contents(part)
                for key in now | then:
                    value = now.get(key, _ABSENT)
                    is_epoch = type(value) is int and value == epoch and "epoch" in str(key)
                    if not is_epoch and not _is_same(value, then.get(key, _ABSENT)):
                        return f"{path}.{key}"
            elif _differs(part, then):
                return path
        return None

    def restore(self) -> None:
        """Write the copied values back into the data, in place."""
        for generator, state in self._generators:
            set_generator_state(generator, state)
        for _, part, then in self._copies:
            if isinstance(then, dict):
                target = part if isinstance(part, dict) else vars(part)
                for key in _contents(part).keys() - then.keys():
                    del target[key]
                target.update(then)
            elif not _differs(part, then):
                continue
            elif isinstance(part, np.ndarray):
                part[...] = then
            elif isinstance(part, Tensor):
                (part if part.shape == then.shape else part.resize_as_(then)).data.copy_(then)
            else:
                part.clear()
                (part.update if isinstance(part, set) else part.extend)(then)


_ABSENT = object()


def _is_plain_object(part: Any) -> bool:
    """Return whether all of `part`'s state is in its attributes, unlike a file's or a loader's."""
    package = type(part).__module__.partition(".")[0]
    if isinstance(part, Iterator) and package in ("torch", "torchdata", "_io", "gzip"):
        return False
    return hasattr(part, "__dict__") and not isinstance(part, Tensor | np.ndarray)


def _may_hold_order(part: Any) -> bool:
    """Return whether `part` is an array or a tensor that may hold an order or a position."""
    if type(part) is Tensor and part.is_cpu and part.layout == torch.strided:
        return part.dtype in (torch.int32, torch.int64, torch.bool)
    return type(part) is np.ndarray and part.flags.writeable


def _contents(part: Any) -> Any:
    if isinstance(part, dict):
        return dict(part)
    return list(part) if isinstance(part, list | deque | set) else attributes_without_iterator(part)


def _differs(part: Any, then: Any) -> bool:
    if isinstance(part, np.ndarray):
        return part.tobytes() != then.tobytes()
    if isinstance(part, Tensor):
        return not torch.equal(part, then)
    if len(part) != len(then):
        return True
    return not (all(map(operator.is_, part, then)) or all(map(_is_same, part, then)))


def _is_same(now: Any, then: Any) -> bool:
    return now is then or (type(now) is type(then) and isinstance(now, SCALARS) and now == then)
