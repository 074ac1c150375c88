"""Tells a timeline which layer is running, in the forward pass and in the backward pass."""

import bisect
import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.forwards import WrappedForwards, has_forward
from truestep._support.private_profiling import (
    has_compiled_forward,
    next_node_number,
    node_number,
    trace_range,
)
from truestep.model.network import NetworkWithLoss
from truestep.training.profiling.timeline import Timeline


class LayerTimer:
    """Times each module without its children. An autograd node counts for the module that made it.

    Compiled modules are left alone, since a wrapper would have them compiled again.

    Attributes:
        kinds: The class name of each timed module, by its path. The network's path is "network".
        has_compiled: Whether any module is left alone.
    """

    def __init__(self, model: NetworkWithLoss, timeline: Timeline) -> None:
        self._timeline, self.has_compiled = timeline, model.compiles
        named = [] if model.compiles else list(model.network.named_modules())
        if model.loss is not None and not model.compiles:
            named += model.loss.named_modules(set(model.network.modules()), prefix="loss")
        compiled = [m for _, m in named if private.is_compiled(m) or has_compiled_forward(m)]
        self.has_compiled |= bool(compiled)
        left_alone = {id(inner) for module in compiled for inner in module.modules()}
        timed = {
            path or "network": module
            for path, module in named
            if has_forward(module) and id(module) not in left_alone
        }
        self.kinds = {path: type(module).__name__ for path, module in timed.items()}
        self._forwards = WrappedForwards(
            {module: [functools.partial(self._timed, path)] for path, module in timed.items()}
        )
        self._first_nodes: list[int] = []
        self._makers: list[str | None] = [None]
        """The layer that made the nodes before each of `_first_nodes`, and then the latest ones."""

    def forward(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which each call of a module is timed."""
        self._first_nodes, self._makers = [], [None]
        return self._forwards.applied()

    def _timed(self, path: str, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():  # A function that the user has compiled calls the module.
            return forward(*args, **kwargs)
        outer = self._timeline.layer
        self._enter(path)
        try:
            with trace_range(f"{self.kinds[path]} {path}"):
                return forward(*args, **kwargs)
        finally:
            self._enter(outer)

    def _enter(self, path: str | None) -> None:
        timeline = self._timeline
        timeline.mark(timeline.part, path)
        if timeline.part == "forward":  # The backward pass calls recomputed modules too.
            self._first_nodes.append(next_node_number())
            self._makers.append(path)

    @contextlib.contextmanager
    def backward(self, loss: Tensor) -> Iterator[None]:
        """Time the nodes of the autograd graph of `loss` that run inside the block."""
        with contextlib.ExitStack() as hooks:
            for node in _nodes(loss) if self.kinds else ():
                maker = self._makers[bisect.bisect(self._first_nodes, node_number(node))]
                hooks.enter_context(node.register_prehook(functools.partial(self._reach, maker)))
            yield

    def _reach(self, path: str | None, gradients: Any) -> None:
        self._timeline.mark("backward", path)


def _nodes(loss: Tensor) -> Iterator[Any]:
    """Yield the nodes of the loss's graph, other than those that write a leaf's `.grad`."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        node = waiting.pop()
        if node is not None and node not in seen and node.next_functions:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
            yield node
