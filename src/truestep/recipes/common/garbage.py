"""Keeping Python's garbage collector from slowing down the reading of data."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def no_full_collections() -> Iterator[None]:
    """Keep the garbage collector to young objects while many objects are made.

    A full collection would visit all that has been read and imported, and free nothing.
    """
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, 1 << 30)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
