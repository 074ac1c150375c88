"""Running a network's code on tensors without values, and leaving the network as it was."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from truestep._support import private


@contextlib.contextmanager
def stand_ins(modules: Iterable[nn.Module], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Inside, the modules hold `make(tensor)` for each tensor. Tied tensors stay tied.

    Whatever is done to the modules' attributes in there is gone afterwards. Unlike a copy of the
    network, this also serves a function that has closed over one of its modules.
    """

    @functools.cache
    def stand_in(tensor: Tensor) -> Tensor:
        made = make(tensor)
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(made, tensor.requires_grad)
        return made

    def replaced(value: Any) -> Any:
        if isinstance(value, Tensor):
            return stand_in(value)
        if not isinstance(value, list | dict | set):
            return value
        own: Any = copy.copy(value)
        if not isinstance(own, set):
            for key, item in list(own.items() if isinstance(own, dict) else enumerate(own)):
                if isinstance(item, Tensor):
                    own[key] = stand_in(item)
        return own

    before = {module: dict(vars(module)) for module in modules}
    try:
        for module, attributes in before.items():
            vars(module).update({name: replaced(value) for name, value in attributes.items()})
        yield
    finally:
        for module, attributes in before.items():
            vars(module).clear()
            vars(module).update(attributes)


class Observer:
    """A hook of ours that changes no value, and that works on a split layer too."""


def is_plain(module: nn.Module) -> bool:
    """Whether calling it runs its class's `forward`, with no hook but an `Observer`."""
    hooks = private.hooks_of(module)
    return "forward" not in vars(module) and all(isinstance(hook, Observer) for hook in hooks)
