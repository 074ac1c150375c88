"""Helpers for the `TorchFunctionMode`s that are active during a forward or backward pass."""

import functools
import types
from collections.abc import Callable
from typing import Any

BACKWARD = ("backward", "grad")
"""The functions that run a backward pass.

A mode must stay active inside them, because activation checkpointing runs forward code there.
"""


@functools.cache
def without_dispatch(func: types.FunctionType) -> Callable[..., Any]:
    """Return a copy of a PyTorch function that runs its body without calling the active mode.

    A mode can thus stay active for the calls inside the function, without recursing on the function
    itself. `torch.overrides.redispatch_function` does the same, but torch 2.11 lacks it.
    """
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    clone = types.FunctionType(
        func.__code__, {**func.__globals__, **never}, None, func.__defaults__, func.__closure__
    )
    clone.__kwdefaults__ = func.__kwdefaults__
    return clone
