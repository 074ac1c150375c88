"""Identifies the place in the user's code from which a function is called."""

import functools
import inspect
import itertools
from types import CodeType

import torch

_ENTRIES = ("truestep.step.", "truestep.training.")


def call_site() -> int:
    """Return a hash of the user's call stack between the trainer and this call.

    Frames of PyTorch and of truestep (other than recipes) are left out. The hash is the same on
    every rank. It is 0 in compiled code.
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
    """Return the source lines and columns of the instruction at a bytecode offset.

    The offset itself can't identify a call, since it changes as Python specialises the code.
    """
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    return tuple(number or 0 for number in position)
