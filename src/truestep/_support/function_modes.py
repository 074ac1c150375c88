"""What the torch function modes that act during a pass have in common."""

import functools
import types
from collections.abc import Callable
from typing import Any

BACKWARD = ("backward", "grad")
"""A mode must stay on inside these, because activation checkpointing runs forward code there."""


@functools.cache
def without_dispatch(func: types.FunctionType) -> Callable[..., Any]:
    """A copy of a Python function that runs its body instead of calling the mode again.

    `torch.overrides.redispatch_function` does this, but torch 2.11 lacks it.
    """
    never = dict.fromkeys(("has_torch_function", "has_torch_function_unary"), lambda _: False)
    clone = types.FunctionType(
        func.__code__, {**func.__globals__, **never}, None, func.__defaults__, func.__closure__
    )
    clone.__kwdefaults__ = func.__kwdefaults__
    return clone
