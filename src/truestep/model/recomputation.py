"""Activation checkpointing: runs a block again in the backward pass, to keep fewer activations."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep._support import private, selection
from truestep._support.forwards import WrappedForwards, has_forward
from truestep._support.selection import Entries
from truestep._support.tree import tensors_in
from truestep.devices import Device
from truestep.devices.randomness import GeneratorStates
from truestep.errors import InputError
from truestep.model.blocks import repeated_blocks
from truestep.state.places import fixed_place
from truestep.state.snapshot import Snapshot
from truestep.state.user_state import UserState
from truestep.state.walker import SCALARS, Kind, Search, Walk

Recomputed = bool | Entries


def recomputed_modules(network: nn.Module, option: Recomputed) -> list[nn.Module]:
    """Return the outermost modules that the `activation_checkpointing` option selects."""
    if option is True:
        if blocks := repeated_blocks(network):
            return blocks
        raise InputError(
            "activation_checkpointing=True found no repeated blocks in a Sequential or ModuleList. "
            "Give the classes or paths of the modules to recompute."
        )
    name, paths = "activation_checkpointing", selection.paths_in(network)
    chosen: list[nn.Module] = []
    for entry in selection.entries_of(name, None if option is False else option):
        found = selection.required(name, entry, paths)
        called = [module for module in found if has_forward(module)]
        chosen += called
        if not called:
            raise InputError(
                f"{entry!r} in activation_checkpointing is never called. For its members, write "
                f"'{entry}.*'."
            )
    inside = {part for module in chosen for part in module.modules() if part is not module}
    return [module for module in dict.fromkeys(chosen) if module not in inside]


class Recomputation:
    """Applies activation checkpointing to blocks, in the passes inside its `applied()` context.

    PyTorch's `checkpoint` alone would let the second run update BatchNorm's statistics again,
    append to a key-value cache again, and draw other numbers from NumPy and from generators that
    the block holds. So that state is set back for the second run.

    Args:
        runnable: Returns the function to call for a block's `forward`, which may be compiled.
    """

    def __init__(
        self,
        blocks: Sequence[nn.Module],
        state: UserState,
        device: Device,
        runnable: Callable[[Any], Any],
    ) -> None:
        self._state, self._device, self._runnable = state, device, runnable
        self.applied = WrappedForwards(
            {block: [functools.partial(self._run, block)] for block in blocks}
        ).applied

    @private.never_compiled
    def _run(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._runnable(forward)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        given, runs = (args, kwargs), itertools.count()
        start = self._state.snapshot(block), _containers_in(given), GeneratorStates(self._device)

        def run(*_: Tensor) -> Any:
            with (
                self._as_in_first_run(block, given, *start)
                if next(runs)
                else contextlib.nullcontext()
            ):
                return forward(*args, **kwargs)

        return checkpoint(run, *tensors_in(given), use_reentrant=False, preserve_rng_state=False)

    @contextlib.contextmanager
    def _as_in_first_run(
        self,
        block: nn.Module,
        given: Any,
        state: Snapshot,
        arguments: Snapshot,
        generators: GeneratorStates,
    ) -> Iterator[None]:
        """Rewind buffers, generators and arguments for a checkpointed block's recomputation.

        They get the values that the block's first run saw, and their present ones again on exit.
        """
        now = _containers_in(given)
        try:
            with generators.drawn_again(), self._state.rewound_to(state, block):
                arguments.put_back()
                yield
        finally:
            now.put_back()


def _containers_in(given: tuple[Sequence[Any], dict[str, Any]]) -> Snapshot:
    """Snapshot the lists, dicts and objects in a block's arguments, such as a key-value cache."""
    values = (*given[0], *given[1].values())
    others = tuple(value for value in values if not isinstance(value, (Tensor, *SCALARS)))
    found = Walk([fixed_place("", others)], Search(packages=None)).found if others else []
    return Snapshot(each for each in found if each.kind is not Kind.TENSOR)
