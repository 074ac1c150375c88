"""Two ways to run a network at AMP levels O1 to O3: by truestep's own casts, or by autocast."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.forwards import WrappedForwards, Wrapper
from truestep.precision.native import weight_cache_is_safe
from truestep.precision.scopes import CastContext, Scope


class Caster:
    """The base class of the contexts that run a pass in mixed precision, with or without autocast.

    During a pass it also wraps modules in their `scopes`: functions around a module's `forward`
    that set its precision. If a module has several, the first is the outermost.
    """

    def __init__(self, context: CastContext, scopes: Iterable[tuple[nn.Module, Scope]]) -> None:
        wrappers: dict[nn.Module, list[Wrapper]] = defaultdict(list)
        for module, scope in dict.fromkeys(scopes):
            wrappers[module].append(functools.partial(scope, context))
        self._context, self._scopes = context, WrappedForwards(wrappers)

    @contextlib.contextmanager
    def forward(self, targets: Sequence[Tensor]) -> Iterator[None]:
        """Return a context that runs a forward pass in mixed precision. `targets` are not cast."""
        context = self._context
        context.mode.copies, context.targets[:] = {}, targets
        try:
            with private.uncast_backward_graphs(), self._scopes.applied(), self._casting():
                yield
        finally:
            context.mode.copies = None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Return a context for backward, which casts recomputed blocks as the forward pass did.

        Activation checkpointing restores autocast's state for them, but not the wrappers around
        modules or the function mode that casts operations.
        """
        with self._scopes.applied(), self._recomputing():
            yield
        self._context.targets.clear()

    def _casting(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _recomputing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class RulesCaster(Caster):
    """Casts each operation's operands in Python, through `CastingMode`, in place of autocast."""

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        context = self._context
        with torch.autocast(context.device_type, context.dtype, cache_enabled=False), context.mode:
            yield

    def _recomputing(self) -> contextlib.AbstractContextManager[object]:
        return self._context.mode


class NativeCaster(Caster):
    """Casts with PyTorch's autocast, and with wrappers around the layers that need another dtype.

    With `everywhere=False`, autocast is on only inside modules that are listed to run in half.
    """

    def __init__(
        self, context: CastContext, scopes: Iterable[tuple[nn.Module, Scope]], *, everywhere: bool
    ) -> None:
        super().__init__(context, scopes)
        self._everywhere, self._may_cache = everywhere, weight_cache_is_safe()

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        # Weights' casts are not cached without gradients, as inside `evaluating`, because the EMA's
        # weights may be swapped in while the cache lives.
        context, cached = self._context, self._may_cache and torch.is_grad_enabled()
        try:
            with torch.autocast(context.device_type, context.dtype, self._everywhere, cached):
                yield
        finally:
            # Inside a user's autocast block, the cached casts would outlive the weights' update.
            torch.clear_autocast_cache()
