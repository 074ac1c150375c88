"""Noticing a write to a tensor without reading its values.

A tensor's version counter misses writes through `.data`, and those of kernels such as BatchNorm's.
PyTorch's copy-on-write mark is on the memory itself, and goes as soon as any code asks for a
pointer to write through.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from truestep._support import private

LARGE = 65_536
"""Buffers with more elements than this are too large to copy or send between ranks for nothing."""

_latest_mark = 0
_MARKS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


class Stamp(NamedTuple):
    """`mark` is 0 for memory that can't be marked: that of NumPy, a file or another process."""

    mark: int
    version: int


def write_stamp(tensor: Tensor) -> Stamp:
    """What stays the same only while a dense tensor is not written to."""
    global _latest_mark
    storage = tensor.untyped_storage()
    mark = _MARKS.get(storage)
    if mark is None or (mark and not private.is_copy_on_write(tensor)):
        _latest_mark += 1
        mark = _MARKS[storage] = _latest_mark if private.mark_copy_on_write(tensor) else 0
    return Stamp(mark, private.version(tensor))


def latest_mark() -> int:
    """While this stays the same, memory that has a mark has not been written to since it got it."""
    return _latest_mark
