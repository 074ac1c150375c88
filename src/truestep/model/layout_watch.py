"""Following a pass's operations, so that it can be compared between two memory formats."""

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.tree import tensors_in


class LayoutWatch(private.TorchDispatchMode):
    """Counts lost writes, and makes random numbers independent of a tensor's strides.

    `flatten`, `reshape` and `contiguous` give a view in one memory format and a copy in another. A
    write is lost if one of the tensor and its copy is written to, and the other is read afterwards.
    That shows even where the write, such as a clamp, changes no value of this batch.
    """

    def __init__(self) -> None:
        super().__init__()
        self.lost_writes = 0
        self._twins: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._outdated: weakref.WeakSet[Any] = weakref.WeakSet()

    def note_read(self, value: Any) -> None:
        for storage in _storages(value):
            self.lost_writes += storage in self._outdated
            self._outdated.discard(storage)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        self.note_read((args, kwargs))
        written = private.written_by(func, args, kwargs)
        for storage in _storages(written):
            self._outdated.update(self._twins.get(storage, ()))
        if torch.Tag.nondeterministic_seeded in func.tags and args and _is_plain(args[0]):
            # Kernels hand out their numbers in the order of the memory.
            result = func(args[0].contiguous(), *args[1:], **kwargs)
            return args[0].copy_(result) if written and written[0] is args[0] else result
        result = func(*args, **kwargs)
        if func is torch.ops.aten.clone.default and kwargs.get("memory_format") in _FORMATS:
            for source, copy in zip(_storages(args), _storages(result), strict=False):
                self._twins[copy] = weakref.WeakSet([source, *self._twins.get(source, ())])
                for twin in self._twins[copy]:
                    self._twins.setdefault(twin, weakref.WeakSet()).add(copy)
        return result


_FORMATS = (torch.contiguous_format, torch.channels_last)


def _is_plain(value: Any) -> bool:
    is_dense = type(value) in (Tensor, nn.Parameter) and value.layout == torch.strided
    return is_dense and not value.is_nested


def _storages(value: Any) -> list[Any]:
    return [tensor.untyped_storage() for tensor in tensors_in(value) if _is_plain(tensor)]
