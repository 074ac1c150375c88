"""Wraps a method of one object for a while, so that a step pays nothing at any other time."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from truestep._support.forwards import Wrapper


class _WrappedMethod:
    """A bound method inside its wrappers, which may be removed in any order."""

    def __init__(self, method: Any, was_attribute: bool) -> None:
        self.method, self.was_attribute = method, was_attribute
        self.wrappers: list[Wrapper] = []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = self.method
        for wrapper in self.wrappers:
            call = functools.partial(wrapper, call)
        return call(*args, **kwargs)


@contextlib.contextmanager
def wrapped(owner: Any, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Inside the block, make `owner.name(...)` call `wrapper(method, ...)`."""
    attributes, method = vars(owner), getattr(owner, name)
    if not isinstance(method, _WrappedMethod):
        method = attributes[name] = _WrappedMethod(method, name in attributes)
    method.wrappers.append(wrapper)
    try:
        yield
    finally:
        method.wrappers.remove(wrapper)
        if not method.wrappers and method.was_attribute:
            attributes[name] = method.method
        elif not method.wrappers:
            del attributes[name]
