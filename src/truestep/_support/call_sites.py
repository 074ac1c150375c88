"""Telling apart the places in the user's code from which a function is called."""

import functools
import inspect
import itertools
from types import CodeType

import torch

_ENTRIES = ("truestep.step.", "truestep.training.")


def call_site() -> int:
    """A number for the calls that led from the trainer to here. It is 0 in compiled code.

    It is the same on every rank, and doesn't depend on PyTorch's frames or on the trainer's.
    """
    if torch.compiler.is_compiling():
        return 0
    frame, positions = inspect.currentframe(), []
    while frame and not (module := frame.f_globals.get("__name__") or "").startswith(_ENTRIES):
        is_ours = module.startswith(("torch.", "truestep.")) and ".recipes." not in module
        if not is_ours:
            positions.append(_position(frame.f_code, frame.f_lasti))
        frame = frame.f_back
    return hash(tuple(positions)) >> 16


@functools.lru_cache(4096)
def _position(code: CodeType, offset: int) -> tuple[int, ...]:
    """Lines and columns, since the offset of one call changes as Python optimises it."""
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    return tuple(number or 0 for number in position)
