"""A copy of what `optimizer.step()` may change, for undoing a step that raises half-way."""

import dataclasses
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support import private
from truestep._support.quantised import plain_parts

MOST_BYTES = 2**27
"""Weights and state larger than this are not copied."""

_PLAIN = frozenset((bool, int, float, str, type(None)))


class NeverWritten:
    """A marker base class for state whose tensors are never written in place, so need no backup."""


class WritesLast:
    """A marker base class for an optimizer whose `step` does all that may fail before it writes.

    Until then it only rebinds its attributes and the entries of its `state`, so `Backup` copies
    just those dicts. Its first write must raise the parameters' version counters.
    """


class Backup:
    """A copy of the optimizers' weights and state, from which a failed `step()` can be undone.

    It covers the parameters that have gradients, and the tensors, dicts and lists among the
    optimizers' attributes. It is made after the backward pass, when the activations have been
    freed.
    """

    def __init__(self, optimizers: Sequence[Optimizer]) -> None:
        self._optimizers, self._seen = optimizers, set[int]()
        self._contents: list[tuple[Any, Any]] = []
        self._tensors: list[Tensor] = []
        if writes_last := _writes_last(optimizers):
            state: dict[Any, Any] = optimizers[0].state
            self._contents = [(d, dict(d)) for d in (vars(optimizers[0]), state, *state.values())]
            self._tensors = [p for group in optimizers[0].param_groups for p in group["params"]]
        else:
            self._collect(optimizers)
        is_copied = not writes_last and (
            sum(t.numel() * t.element_size() for t in self._tensors) <= MOST_BYTES
        )
        self._copies = list(map(Tensor.clone, self._tensors)) if is_copied else None
        self._versions = [] if is_copied else private.versions(self._tensors)

    def _collect(self, values: Iterable[Any]) -> None:
        """Record the tensors and the contents of the containers in `values`, recursively."""
        for value in values:
            if type(value) in _PLAIN or id(value) in self._seen or isinstance(value, NeverWritten):
                continue
            self._seen.add(id(value))
            if isinstance(value, Tensor):
                if not isinstance(value, nn.Parameter) or value.grad is not None:
                    self._tensors += plain_parts(value).values()
            elif isinstance(value, dict):
                self._contents.append((value, dict(value)))
                self._collect(value.values())
            elif isinstance(value, list | deque):
                self._contents.append((value, list(value)))
                self._collect(value)
            elif isinstance(value, tuple):
                self._collect(value)
            elif isinstance(value, Optimizer) or dataclasses.is_dataclass(value):
                self._collect([getattr(value, "__dict__", None)])

    def restore(self) -> bool:
        """Put the weights and state back as they were, and return whether that was possible.

        It is not if the tensors were not copied and the step may have written to them.
        """
        if self._copies is None:
            # Third-party optimizers may write through `.data`, which no version counter shows.
            ours = ("torch.optim.", "truestep.")
            is_known = all(type(each).__module__.startswith(ours) for each in self._optimizers)
            if not is_known or list(map(private.version, self._tensors)) != self._versions:
                return False
        for tensor, copy in zip(self._tensors, self._copies or (), strict=False):
            tensor.detach().copy_(copy)
        for container, before in self._contents:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        return True


def _writes_last(optimizers: Sequence[Optimizer]) -> bool:
    """Return whether a `WritesLast` steps alone, with no subclass or hook that could fail later."""
    return (
        len(optimizers) == 1
        and WritesLast in type(optimizers[0]).__bases__
        and private.has_plain_step(optimizers[0])
    )
