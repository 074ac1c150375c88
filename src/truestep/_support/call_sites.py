"""Identifies the place in the user's code from which a function is called."""

import functools
import inspect
import itertools
from types import CodeType

import torch

_ENTRIES = ("truestep.step.", "truestep.training.")

CallStack = list[tuple[CodeType, int]]
"""The code and the bytecode offset of each call in progress, innermost first."""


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


def call_stack() -> CallStack:
    """Return the calls in progress on this thread. It keeps no frame or local variable alive."""
    frame, calls = inspect.currentframe(), []
    while frame := frame and frame.f_back:
        calls.append((frame.f_code, frame.f_lasti))
    return calls


def is_written_before(stack: CallStack, other: CallStack) -> bool:
    """Return whether `stack` comes before `other` in the source of the function where they part."""
    for (code, offset), (other_code, other_offset) in zip(stack[::-1], other[::-1], strict=False):
        if code is not other_code:
            break
        here, there = _position(code, offset), _position(code, other_offset)
        if here != there:
            return (here[0], offset) < (there[0], other_offset)
    return False


@functools.lru_cache(4096)
def _position(code: CodeType, offset: int) -> tuple[int, ...]:
    """Return the source lines and columns of the instruction at a bytecode offset.

    The offset itself can't identify a call, since it changes as Python specialises the code.
    """
    position = next(itertools.islice(code.co_positions(), offset // 2, None))
    return tuple(number or 0 for number in position)
