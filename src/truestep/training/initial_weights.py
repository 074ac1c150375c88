"""The `init_weights` option: fills a network with its first values, a block at a time."""

import contextlib
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private, shards
from truestep.devices import Device
from truestep.devices.randomness import RunSeed, preserved
from truestep.errors import InputError
from truestep.interop.weights import MatchedWeights
from truestep.model.allocation import assign_to_slots, slots_by_tensor
from truestep.model.blocks import large_blocks
from truestep.model.loading import load_values

logger = logging.getLogger("truestep")

Initialiser = Callable[[Any], Any]

_BLOCK_PARAMETERS = 1_000_000
"""A block with this many parameters is initialised separately.

Each block is seeded separately, so changing this number changes the initial values.
"""


class InitialWeights:
    """The initial values that `init_weights` asks for, from a file or from a function.

    The constructor checks the option against the network. Call `write` once the network has memory.
    """

    def __init__(self, option: Any, network: nn.Module, device: Device, seed: RunSeed) -> None:
        self._network, self._device, self._seed = network, device, seed
        self._function: Initialiser | None = option if callable(option) else None
        self._file: MatchedWeights | None = None
        tensors = _named_tensors(network)
        self._unset = {name for name, tensor in tensors.items() if tensor.is_meta}
        if device.location.type == "meta":
            self._unset.clear()
        if isinstance(option, str | os.PathLike):
            self._read(option)
        elif option is not None and not callable(option):
            raise TypeError(
                f"init_weights must be a path or a function of a module, got {option!r}."
            )
        elif option is None and self._unset:
            raise InputError(
                f"{min(self._unset)} is on the meta device, and so has no values. Pass "
                "init_weights: a path of weights, or a function that initialises a module."
            )

    def _read(self, path: str | os.PathLike[str]) -> None:
        """Open the weights file, and check that it fits the network.

        If part of the network is on `meta`, the file may lack the tensors that already have values,
        such as an adapter or a new head.
        """
        file = self._file = MatchedWeights(self._network, path, ema=False)
        live, report = self._network.state_dict(keep_vars=True), file.report
        loaded = {id(live[key]) for key in file.values if key in live}
        kept = [name for name in report.missing if self._unset and not live[name].is_meta]
        report.missing = [name for name in report.missing if name not in kept]
        if report.problems() or not report.matched:
            raise InputError(
                "\n".join([f"init_weights {report.path} does not fit:", *report.problems()])
            )
        file.check_base()
        self._unset -= {n for n, t in _named_tensors(self._network).items() if id(t) in loaded}
        if kept:
            message = "%d tensors that %s lacks keep their values. The first is %s."
            logger.info(message, len(kept), report.path, kept[0])

    @torch.no_grad()
    def write(self) -> None:
        """Write the initial values into the network's tensors, or this rank's shards of them.

        Every rank must call it.
        """
        if self._file is not None:
            self._copy_from(self._file)
        if self._function is not None or self._unset:
            with preserved(self._device):
                self._initialise()

    def _copy_from(self, file: MatchedWeights) -> None:
        live, others = self._network.state_dict(keep_vars=True), {}
        for key, value in file.values.items():
            if isinstance(live.get(key), nn.Parameter):
                private.local(live[key]).detach().copy_(shards.local_part(value, live[key]))
            else:
                others[key] = shards.whole(value)
        if others:
            load_values(self._network, others)
        file.adapt_network()

    def _initialise(self) -> None:
        """Run the user's init function on one large submodule at a time, to bound the memory used.

        That submodule's tensors are unsharded for the call, and all others are `meta` tensors. So a
        function that also writes to a module's children changes each tensor in only one turn, and
        the values are the same under every strategy.
        """
        network = self._network
        slots, names = slots_by_tensor(network), {t: n for n, t in _named_tensors(network).items()}
        blocks = large_blocks(network, _BLOCK_PARAMETERS)
        in_blocks = {module for block in blocks for module in block.modules()}
        groups = [list(block.modules()) for block in blocks]
        groups.append([module for module in network.modules() if module not in in_blocks])
        to_initialise = [t for t in slots if self._function is not None or names[t] in self._unset]
        with _on_meta(slots):
            for number, modules in enumerate(map(set, groups)):
                tensors = [t for t in to_initialise if slots[t][0][0] in modules]
                for tensor in tensors:
                    assign_to_slots(
                        slots[tensor], self._starting_value(tensor, names[tensor]), tensor
                    )
                self._seed.seeds("init_weights").apply(number, self._device)
                if tensors and self._function is not None:
                    _apply_around(network, modules, self._function)
                for tensor in tensors:
                    value = self._checked_value(tensor, names[tensor], *slots[tensor][0])
                    private.local(tensor).detach().copy_(shards.local_part(value, tensor))
                    assign_to_slots(slots[tensor], _meta_like(tensor), tensor)

    def _starting_value(self, tensor: Tensor, name: str) -> Tensor:
        """Return the unsharded tensor that the init function writes to, in place of `tensor`.

        It is a copy, or, if `tensor` has no values yet, is filled with a sentinel such as NaN.
        """
        if name not in self._unset:
            return shards.whole(tensor.detach()).clone()
        mark = _mark_of_unset(tensor.dtype)
        return torch.full(tensor.shape, mark, dtype=tensor.dtype, device=self._device.location)

    def _checked_value(self, tensor: Tensor, name: str, module: nn.Module, key: str) -> Tensor:
        """Return the tensor `key` of `module` after the init function, or raise if it is unset.

        A buffer that the function has left out is first given its default, if one is known.
        """
        if name in self._unset and _is_unset(getattr(module, key)):
            if not isinstance(tensor, nn.Parameter):
                _reset_buffer(self._network, module, key)
            if _is_unset(getattr(module, key)):
                raise InputError(
                    f"init_weights gave no values to {name}, of a {type(module).__name__}. Have "
                    "it set that too, or make that tensor on the CPU."
                )
        return getattr(module, key).detach()


def _named_tensors(network: nn.Module) -> dict[str, Tensor]:
    return dict(network.named_parameters()) | dict(network.named_buffers())


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextlib.contextmanager
def _on_meta(slots: Mapping[Tensor, Any]) -> Iterator[None]:
    """Replace a network's tensors by `meta` tensors for a `with` block, and then put them back.

    `slots` maps each tensor to the (module, attribute name) pairs that hold it.
    """
    try:
        for tensor, its_slots in slots.items():
            assign_to_slots(its_slots, _meta_like(tensor), tensor)
        yield
    finally:
        for tensor, its_slots in slots.items():
            assign_to_slots(its_slots, tensor, tensor)


def _apply_around(network: nn.Module, modules: set[nn.Module], function: Initialiser) -> None:
    """Call `function` like `network.apply`, but only on `modules` and on their ancestors."""

    def visit(module: nn.Module) -> bool:
        holds_one = sum(map(visit, module.children())) > 0
        is_wanted = holds_one or module in modules
        if is_wanted:
            function(module)
        return is_wanted

    visit(network)


def _reset_buffer(network: nn.Module, module: nn.Module, key: str) -> None:
    """Give one buffer its initial value, if it belongs to a norm or to a Hugging Face model.

    The module's other tensors are hidden meanwhile, so that they keep their values.
    """
    tables = private.parameter_table(module), private.buffer_table(module)
    others = [(t, name, old) for t in tables for name, old in t.items() if name != key]
    owners = (m for m in network.modules() if hasattr(m, "_init_weights") and module in m.modules())
    try:
        for table, name, old in others:
            table[name] = None if old is None else _meta_like(old)
        if isinstance(module, private.NormBase):
            module.reset_running_stats()
        elif nearest := list(owners)[-1:]:
            nearest[0]._init_weights(module)  # type: ignore[operator]
    finally:
        for table, name, old in others:
            table[name] = old


def _mark_of_unset(dtype: torch.dtype) -> float:
    """Return the fill value that marks a tensor as not initialised: NaN, or the dtype's maximum."""
    if dtype == torch.bool:
        return True
    return math.nan if dtype.is_floating_point or dtype.is_complex else torch.iinfo(dtype).max


def _is_unset(tensor: Tensor) -> bool:
    if tensor.is_floating_point() or tensor.is_complex():
        return bool(tensor.isnan().any())
    return bool(tensor.numel()) and bool((tensor == _mark_of_unset(tensor.dtype)).all())
