"""Runs a network's code on stand-in tensors without values, and then restores the network."""

import contextlib
import copy
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from truestep._support import private


@contextlib.contextmanager
def stand_ins(modules: Iterable[nn.Module], make: Callable[[Tensor], Tensor]) -> Iterator[None]:
    """Replace each tensor of the modules by `make(tensor)` inside a `with` block.

    Tied tensors stay tied. Any change to the modules' attributes inside the block is undone on
    exit. Unlike a copy of the network, this also works for a function that has closed over a
    module.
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
        # A module has a dozen of these for its hooks, and `copy.copy` is slow to copy them.
        container: Any = value.copy() if type(value) is OrderedDict else copy.copy(value)
        if not isinstance(container, set):
            for key, item in list(
                container.items() if isinstance(container, dict) else enumerate(container)
            ):
                if isinstance(item, Tensor):
                    container[key] = stand_in(item)
        return container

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
    """The base class of truestep's hooks that only watch a module, and change none of its values.

    They also work on a layer that tensor parallelism has split, so they don't prevent the split.
    """


def is_plain(module: nn.Module) -> bool:
    """Return whether calling a module runs only its class's `forward`, and `Observer` hooks."""
    hooks = private.hooks_of(module)
    return "forward" not in vars(module) and all(isinstance(hook, Observer) for hook in hooks)
