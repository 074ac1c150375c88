"""Detects a write to a tensor without reading its values.

A tensor's version counter misses writes through `.data`, and those of kernels such as BatchNorm's.
So the tensor's storage is also marked as copy-on-write. PyTorch clears that mark as soon as any
code asks for a writable pointer to the storage.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from truestep._support import private

LARGE = 65_536
"""A buffer with more elements than this is copied or sent between ranks only if it has changed."""

_latest_mark = 0
_MARKS: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()


class Stamp(NamedTuple):
    """A value that changes whenever a tensor is written to.

    Attributes:
        mark: The serial number of the storage's current copy-on-write mark. It is 0 for memory that
            can't be marked: that of NumPy, a file or another process.
        version: The tensor's version counter.
    """

    mark: int
    version: int


def write_stamp(tensor: Tensor) -> Stamp:
    """Return a dense tensor's `Stamp`, which stays equal only until the tensor is written to."""
    global _latest_mark
    storage = tensor.untyped_storage()
    mark = _MARKS.get(storage)
    if mark is None or (mark and not private.is_copy_on_write(tensor)):
        _latest_mark += 1
        mark = _MARKS[storage] = _latest_mark if private.mark_copy_on_write(tensor) else 0
    return Stamp(mark, private.version(tensor))


def latest_mark() -> int:
    """Return a counter that rises whenever `write_stamp` marks a storage as copy-on-write.

    A write clears that mark. Code that checks the mark itself needs this counter to notice that
    another caller has set it again after a write.
    """
    return _latest_mark
