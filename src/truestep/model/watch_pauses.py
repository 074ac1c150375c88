"""Pauses `LossWatch`, which finds a loss's means and sums, in modules where it only costs time."""

import contextlib
import functools
import inspect
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.attempts import Applied
from truestep._support.forwards import WrappedForwards, has_forward
from truestep.counting.notes import on_scalar
from truestep.counting.parts import OPAQUE, Part
from truestep.counting.watch import LossWatch

logger = logging.getLogger("truestep")


class MissedScalar(RuntimeError):
    """Raised if the loss has a new summand from a module in which `LossWatch` was paused."""


class WatchPauses:
    """Speeds up `LossWatch`, which finds a loss's means and sums, by pausing it in most modules.

    The first step records which modules compute scalars, and later steps pause the watch in the
    others. If a paused module does add a scalar to the loss later, the step is run again and the
    watch is never paused again. So the first step decides only how fast the later ones are.
    """

    def __init__(self, network: nn.Module, *, is_on: bool) -> None:
        # Compiled code has no cost from the watch, and would be compiled anew without it.
        self._is_on = is_on and not any(map(private.is_compiled, network.modules()))
        self._network, self._opaque_parts = network, 0
        self._paused: WrappedForwards | None = None

    def applied(self) -> contextlib.AbstractContextManager[Any]:
        """Return the context for a step's passes, inside which `LossWatch` skips some modules.

        The first time, it skips none, and records which modules compute scalars.
        """
        if not self._is_on:
            return contextlib.nullcontext()
        return self._learning() if self._paused is None else self._paused.applied()

    @contextlib.contextmanager
    def _learning(self) -> Iterator[None]:
        callers: list[set[int]] = []
        token = on_scalar.set(lambda: callers.append(_running_modules()))
        try:
            yield
        finally:
            on_scalar.reset(token)
        if callers:
            modules = _without_scalars(self._network, set().union(*callers))
            self._paused = WrappedForwards({module: [_unwatched] for module in modules})

    def check(self, parts: Mapping[str, Sequence[Part]], *, matters: bool) -> None:
        """Detect a new summand of unknown origin in the loss, which a paused module may have made.

        If the update depends on the pass's item counts (`matters`), this raises `MissedScalar` so
        that the step is run again. Otherwise it only stops the pausing.
        """
        opaque = sum(part.source == OPAQUE for term in parts.values() for part in term)
        if self._paused is None:
            self._opaque_parts = max(self._opaque_parts, opaque)
        elif self._is_on and opaque > self._opaque_parts:
            if matters:
                raise MissedScalar(
                    "The loss has a new part, whose count was not read, and the step can't be run "
                    "again. Give the count with loss_weight, or in a truestep.Objective."
                )
            self._is_on = False

    def remedy(self, error: Exception) -> Applied | None:
        if not isinstance(error, MissedScalar):
            return None
        self._is_on = False
        text = "The loss has gained a part, so the step was run again to read its count."
        return Applied(functools.partial(logger.info, text), lambda: None)


def _running_modules() -> set[int]:
    """Return the ids of the modules that have a method on the call stack."""
    modules, frame = set(), inspect.currentframe()
    while frame is not None:
        is_method = frame.f_code.co_varnames[:1] == ("self",)
        if is_method and isinstance(owner := frame.f_locals.get("self"), nn.Module):
            modules.add(id(owner))
        frame = frame.f_back
    return modules


def _without_scalars(module: nn.Module, with_scalars: set[int]) -> Iterator[nn.Module]:
    """Yield the outermost callable modules that contain no module whose id is in `with_scalars`."""
    if has_forward(module) and with_scalars.isdisjoint(map(id, module.modules())):
        yield module
    else:
        for child in module.children():
            yield from _without_scalars(child, with_scalars)


def _unwatched(forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    with private.without_innermost_mode(LossWatch):
        return forward(*args, **kwargs)
