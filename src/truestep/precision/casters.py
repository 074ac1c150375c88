"""The two ways to run a network at a half level: by our rules, and natively."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.forwards import WrappedForwards, Wrapper
from truestep.precision.native import weight_cache_is_safe
from truestep.precision.scopes import Scope, Setting


class Caster:
    """What both ways share: the modules that have a scope. A module's first is its outermost."""

    def __init__(self, setting: Setting, scopes: Iterable[tuple[nn.Module, Scope]]) -> None:
        wrappers: dict[nn.Module, list[Wrapper]] = defaultdict(list)
        for module, scope in dict.fromkeys(scopes):
            wrappers[module].append(functools.partial(scope, setting))
        self._setting, self._scopes = setting, WrappedForwards(wrappers)

    @contextlib.contextmanager
    def forward(self, targets: Sequence[Tensor]) -> Iterator[None]:
        setting = self._setting
        setting.rules.copies, setting.targets[:] = {}, targets
        try:
            with private.uncast_backward_graphs(), self._scopes.applied(), self._casting():
                yield
        finally:
            setting.rules.copies = None

    @contextlib.contextmanager
    def backward(self) -> Iterator[None]:
        """Activation checkpointing runs forward code in here, and restores autocast for it."""
        with self._scopes.applied(), self._recomputing():
            yield
        self._setting.targets.clear()

    def _casting(self) -> contextlib.AbstractContextManager[None]:
        raise NotImplementedError

    def _recomputing(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext()


class RulesCaster(Caster):
    """Every operation goes through `Casting`, in Python."""

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        setting = self._setting
        with torch.autocast(setting.device_type, setting.dtype, cache_enabled=False), setting.rules:
            yield

    def _recomputing(self) -> contextlib.AbstractContextManager[object]:
        return self._setting.rules


class NativeCaster(Caster):
    """PyTorch's autocast. With `everywhere=False` it is on only in the listed modules."""

    def __init__(
        self, setting: Setting, scopes: Iterable[tuple[nn.Module, Scope]], *, everywhere: bool
    ) -> None:
        super().__init__(setting, scopes)
        self._everywhere, self._may_cache = everywhere, weight_cache_is_safe()

    @contextlib.contextmanager
    def _casting(self) -> Iterator[None]:
        # Without gradients, as inside `evaluating`, other weights may be swapped in meanwhile.
        setting, cached = self._setting, self._may_cache and torch.is_grad_enabled()
        try:
            with torch.autocast(setting.device_type, setting.dtype, self._everywhere, cached):
                yield
        finally:
            torch.clear_autocast_cache()  # Or it would outlive the update, in a user's autocast.
