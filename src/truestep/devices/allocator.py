"""Keeping the memory that a step frees in glibc's heap, so that the next step has no page faults.

By default glibc returns a step's activations to the system, and the next step gets them back page
by page, each zeroed by the kernel. That takes up to a quarter of a step on a CPU.
"""

import contextlib
import ctypes
import os
import sys
import threading
from collections.abc import Iterator

from torch import nn

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MIB = 2**20

_LARGEST_KEPT_BYTES = 128 * _MIB
"""Each kept block may leave a hole in the heap, so larger ones would raise peak memory too much."""

_LARGEST_KEPT_WITH_VOCABULARY = 32 * _MIB + 4096
"""A language model's largest blocks are copies of its logits, whose holes nothing else fills.

So it keeps what glibc puts in the heap anyway, and tensors of exactly 32 MiB. That size is common,
and passes glibc's own limit only by a block's header.
"""

_USUAL_MMAP_BYTES, _USUAL_TRIM_BYTES = 32 * _MIB, 64 * _MIB
"""The limits to which glibc raises its thresholds as a program frees large blocks.

`mallopt` ends that adjustment for good. So the documented defaults of 128 KiB would stay, and make
later code that allocates arrays several times slower.
"""


class _Heap:
    """The thresholds of glibc's allocator, which all threads and trainers of a process share."""

    def __init__(self, libc: ctypes.CDLL) -> None:
        self._libc, self._lock = libc, threading.Lock()
        self._holders: dict[object, int] = {}
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    @contextlib.contextmanager
    def kept(self, largest_bytes: int) -> Iterator[None]:
        """Keep freed memory until this block and all other such blocks have ended."""
        holder = object()
        try:
            with self._lock:
                self._holders[holder] = largest_bytes
                self._set_thresholds()
            yield
        finally:
            with self._lock:
                self._holders.pop(holder, None)
                self._set_thresholds()
                if not self._holders:
                    self._trim()

    def _set_thresholds(self) -> None:
        # Before 2.35, glibc refuses a threshold above the usual one, which then stays.
        self._libc.mallopt(_M_MMAP_THRESHOLD, _USUAL_MMAP_BYTES)
        if self._holders:
            self._libc.mallopt(_M_MMAP_THRESHOLD, min(self._holders.values()))
        self._libc.mallopt(_M_TRIM_THRESHOLD, -1 if self._holders else _USUAL_TRIM_BYTES)

    def _trim(self) -> None:
        self._libc.malloc_trim(ctypes.c_size_t(0))

    def _before_fork(self) -> None:
        """Return the free pages, since the child would keep a copy of each that is used again."""
        if self._holders:
            self._trim()

    def _after_fork(self) -> None:
        """Give a child, such as a loader's worker, the usual thresholds."""
        self._lock = threading.Lock()
        if self._holders:
            self._holders.clear()
            self._set_thresholds()


def _find_heap() -> _Heap | None:
    libc = ctypes.CDLL(None) if sys.platform == "linux" else None
    return _Heap(libc) if libc and hasattr(libc, "gnu_get_libc_version") else None


_HEAP = _find_heap()


def _is_tuned_by_user() -> bool:
    return "glibc.malloc." in os.environ.get("GLIBC_TUNABLES", "") or any(
        name.startswith("MALLOC_") for name in os.environ
    )


def freed_memory_kept(network: nn.Module) -> contextlib.AbstractContextManager[None]:
    """Return a context in which freed memory stays in the process. Leaving it returns the memory.

    It does nothing without glibc, or if the environment configures the allocator.
    """
    if _HEAP is None or _is_tuned_by_user():
        return contextlib.nullcontext()
    has_vocabulary = any(isinstance(module, nn.Embedding) for module in network.modules())
    return _HEAP.kept(_LARGEST_KEPT_WITH_VOCABULARY if has_vocabulary else _LARGEST_KEPT_BYTES)
