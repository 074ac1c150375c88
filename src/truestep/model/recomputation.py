"""Activation checkpointing: running a block again in the backward pass, to keep less of it."""

import contextlib
import copy
import enum
import fnmatch
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from truestep._support import private
from truestep._support.forwards import WrappedForwards
from truestep._support.tree import tensors_in
from truestep._support.write_stamps import LARGE
from truestep.devices import Device
from truestep.devices.randomness import GeneratorStates, preserved
from truestep.errors import InputError
from truestep.model.blocks import repeated_blocks

Recomputed = bool | str | type[nn.Module] | Sequence[str | type[nn.Module]]


def recomputed_modules(network: nn.Module, option: Recomputed) -> list[nn.Module]:
    """Those that `activation_checkpointing` names."""
    if option is True:
        if blocks := repeated_blocks(network):
            return blocks
        raise InputError(
            "activation_checkpointing=True found no repeated blocks in a Sequential or ModuleList. "
            "Give the classes or paths of the modules to recompute."
        )
    entries = [] if option is False else [option] if isinstance(option, str | type) else option
    if not isinstance(entries, list | tuple) or not all(isinstance(e, str | type) for e in entries):
        raise TypeError(
            f"activation_checkpointing must be True, False, or classes and paths, got {option!r}."
        )
    chosen: list[nn.Module] = []
    for entry in entries:
        found = [module for path, module in network.named_modules() if _names(entry, path, module)]
        if not found:
            raise InputError(f"{entry!r} in activation_checkpointing matches no module.")
        called = [module for module in found if type(module).forward is not nn.Module.forward]
        chosen += called
        if not called:
            raise InputError(
                f"{entry!r} in activation_checkpointing is never called. For its members, write "
                f"'{entry}.*'."
            )
    inside = {part for module in chosen for part in module.modules() if part is not module}
    return [module for module in dict.fromkeys(chosen) if module not in inside]


def _names(entry: str | type, path: str, module: nn.Module) -> bool:
    if isinstance(entry, type):
        return isinstance(module, entry)
    return fnmatch.fnmatchcase(path, entry) or type(module).__name__ == entry


class Recomputation:
    """Has blocks keep only their inputs.

    PyTorch's `checkpoint` alone would let the second run move BatchNorm's statistics again, add to
    a cache of keys again, and draw other numbers from NumPy and `random`.

    Args:
        runnable: Gives the function to call for a block's `forward`, which may be a compiled one.
    """

    def __init__(
        self, blocks: Sequence[nn.Module], device: Device, runnable: Callable[[Any], Any]
    ) -> None:
        self._device, self._runnable = device, runnable
        self.applied = WrappedForwards(
            {block: [functools.partial(self._run, block)] for block in blocks}
        ).applied

    @private.never_compiled
    def _run(self, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        forward = self._runnable(forward)
        if not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        start, first = _Start(block, (args, kwargs), self._device), [(args, kwargs)]

        def run(*_: Tensor) -> Any:
            with contextlib.nullcontext(first.pop()) if first else start.again() as given:
                return forward(*given[0], **given[1])

        inputs = tensors_in((args, kwargs))
        output = checkpoint(run, *inputs, use_reentrant=False, preserve_rng_state=False)
        start.require_known_buffers()
        return output


class _Start:
    """All that a block's forward pass may read and change, as it was before that pass."""

    def __init__(self, block: nn.Module, arguments: Any, device: Device) -> None:
        self._block, self._device, self._generators = block, device, GeneratorStates(device)
        self._arguments = _without_shared_containers(arguments)
        tables = filter(None, map(private.buffer_table, block.modules()))
        buffers = [(t, key, buffer) for t in tables for key, buffer in t.items()]
        self._buffers = [(t, key, _copy_if_small(buffer)) for t, key, buffer in buffers]
        self._large = [(k, b, private.version(b)) for _, k, b in buffers if _is_large(b)]

    def require_known_buffers(self) -> None:
        for name, buffer, version in self._large:
            if private.version(buffer) != version:
                raise InputError(
                    f"{type(self._block).__name__} writes to its large buffer {name!r}, and would "
                    "do so again when recomputed. Leave it out of activation_checkpointing."
                )

    @contextlib.contextmanager
    def again(self) -> Iterator[Any]:
        """Gives the arguments. What the second run does to them and to the buffers is dropped."""
        live = [(table, key, table.get(key)) for table, key, _ in self._buffers]
        with preserved(self._device):
            self._generators.restore()
            try:
                for table, key, buffer in self._buffers:
                    table[key] = _copy_if_small(buffer)
                yield _without_shared_containers(self._arguments)
            finally:
                for table, key, buffer in live:
                    table[key] = buffer


def _is_large(buffer: Tensor | None) -> bool:
    return buffer is not None and buffer.numel() > LARGE


def _copy_if_small(buffer: Tensor | None) -> Tensor | None:
    return buffer if buffer is None or _is_large(buffer) else buffer.clone()


def _without_shared_containers(value: Any, depth: int = 6) -> Any:
    """The same tensors, in lists, dicts and plain objects of their own."""
    if not depth or isinstance(value, Tensor) or callable(value):
        return value
    if type(value) in (list, tuple):
        return type(value)(_without_shared_containers(item, depth - 1) for item in value)
    if type(value) is dict:
        return {key: _without_shared_containers(item, depth - 1) for key, item in value.items()}
    if not getattr(value, "__dict__", None) or isinstance(value, enum.Enum | types.ModuleType):
        return value
    twin = copy.copy(value)
    vars(twin).update(_without_shared_containers(vars(value), depth))
    return twin
