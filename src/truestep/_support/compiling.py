"""Helpers for the code that calls a compiler."""

import types
from collections.abc import Callable
from typing import Any


def with_own_code(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a copy of a function, since `torch.compile` allows each code only a few versions."""
    return types.FunctionType(function.__code__.replace(), function.__globals__)


def first_line(error: BaseException) -> str:
    """Return the start of an error's message, which from a compiler can fill pages."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
