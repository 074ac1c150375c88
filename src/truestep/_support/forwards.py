"""Standing in for modules' `forward` during a pass."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import nn

Wrapper = Callable[..., Any]
"""Called as `wrapper(forward, *args, **kwargs)`, in place of a module's `forward`."""


class WrappedForwards:
    """Puts wrappers around modules' `forward`, the first outermost, and leaves nothing behind.

    Hooks would miss a direct call of `forward`, and can't hold a `with` block open.
    """

    def __init__(self, wrappers: Mapping[nn.Module, Sequence[Wrapper]]) -> None:
        # Not by module, since the hash of one of torchmetrics' changes with its state.
        self._wrappers = list(wrappers.items())
        # The same objects in every pass, since the compiler would compile anew for others.
        self._forwards: dict[int, Any] = {}
        self._is_applied = False

    def applied(self) -> contextlib.AbstractContextManager[Any]:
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
        own, forward = module.forward, self._forwards.get(id(module))
        if forward is None or forward.__wrapped__ != own:
            forward = own
            for wrapper in reversed(wrappers):
                forward = _Wrapped(wrapper, forward)
            self._forwards[id(module)] = functools.update_wrapper(forward, own, (), ())
        return forward


class _Wrapped(functools.partial):  # type: ignore[type-arg]
    """A `forward` inside one of the trainer's wrappers.

    The inner `forward` is the last of `args`. A wrapper that is a `partial` adds others before it.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        """Copy and pickle as the inner `forward`, so that a copied module has no wrapper."""
        return operator.getitem, (self.args, -1)


def has_patched_forward(module: nn.Module) -> bool:
    """Whether other code than the trainer's has given this one module another `forward`."""
    forward = module.forward
    while isinstance(forward, _Wrapped):
        forward = forward.args[-1]
    return getattr(forward, "__func__", None) is not type(module).forward
