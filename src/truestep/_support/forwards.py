"""Wraps the `forward` of chosen modules for the duration of a pass."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

Wrapper = Callable[..., Any]
"""A function that is called as `wrapper(forward, *args, **kwargs)` in place of `forward`."""


class WrappedForwards:
    """Wrappers for some modules' `forward`, which are in place only inside `applied()`.

    A module's first wrapper is the outermost. Forward hooks would not do, because they miss a
    direct call of `forward` and can't hold a `with` block open around the call.
    """

    def __init__(self, wrappers: Mapping[nn.Module, Sequence[Wrapper]]) -> None:
        # A list and not a dict, since the hash of a torchmetrics module changes with its state.
        self._wrappers = list(wrappers.items())
        # Cached by the module's id, since new function objects would make the compiler recompile.
        self._forwards: dict[int, Any] = {}
        self._is_applied = False

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context manager inside which the wrappers are in place. It may be nested."""
        is_needed = self._wrappers and not self._is_applied
        return self._applied() if is_needed else contextlib.nullcontext()

    @contextlib.contextmanager
    def _applied(self) -> Iterator[None]:
        shadowed = [(vars(module), vars(module).get("forward")) for module, _ in self._wrappers]
        for module, wrappers in self._wrappers:
            vars(module)["forward"] = self._forward_of(module, wrappers)
        self._is_applied = True
        try:
            yield
        finally:
            self._is_applied = False
            for attributes, earlier in shadowed:
                if earlier is None:
                    del attributes["forward"]
                else:
                    attributes["forward"] = earlier

    def _forward_of(self, module: nn.Module, wrappers: Sequence[Wrapper]) -> Any:
        original, forward = module.forward, self._forwards.get(id(module))
        if forward is None or forward.__wrapped__ != original:
            forward = original
            for wrapper in reversed(wrappers):
                forward = _Wrapped(wrapper, forward)
            self._forwards[id(module)] = functools.update_wrapper(forward, original, (), ())
        return forward


class _Wrapped(functools.partial):  # type: ignore[type-arg]
    """A `forward` inside one of the trainer's wrappers.

    The inner `forward` is the last of `args`. A wrapper that is a `partial` adds others before it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as the inner `forward`, so that a copied module has no wrapper."""
        return operator.getitem, (self.args, -1)


def has_patched_forward(module: nn.Module) -> bool:
    """Return whether code other than the trainer has replaced this module instance's `forward`."""
    forward = module.forward
    while isinstance(forward, _Wrapped):
        forward = forward.args[-1]
    return getattr(forward, "__func__", None) is not type(module).forward


def has_forward(module: nn.Module) -> bool:
    """Return whether the module can be called, unlike a container such as `ModuleList`."""
    # Reading `forward` from a TorchScript module's class in the usual way raises.
    return inspect.getattr_static(type(module), "forward") is not nn.Module.forward
