"""The reference model of a preference objective: the network as the run began."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private, shards
from truestep._support.forwards import WrappedForwards
from truestep._support.interrupts import restore_uninterrupted
from truestep._support.stateful import SavedState, Stateful
from truestep.model.objectives.base import Runner

_Place = tuple[dict[str, Any], str, nn.Parameter]
"""A module's table of parameters, a name in that table, and the first value of that parameter."""


class FirstWeights(Stateful):
    """Runs a network with the weights that it had at the run's first step.

    It copies only the parameters that train, and shards the copies as the parameters are sharded.
    A new LoRA adapter adds nothing to its layer, so it is bypassed instead. Checkpoints hold the
    copies and the names of the bypassed layers.

    Args:
        compute: The function `compute(network, batch)` that runs the network.

    Attributes:
        is_sharded: Whether the network is under `fully_shard`, so that a pass has collectives.
    """

    def __init__(self, network: nn.Module, compute: Callable[[nn.Module, Any], Any]) -> None:
        self._network, self._compute = network, compute
        self._blocks = [m for m in network.modules() if hasattr(m, "set_reshard_after_forward")]
        self.is_sharded = bool(self._blocks)
        self._hold(None, {})

    def _hold(self, bypassed: list[str] | None, copies: dict[str, Tensor]) -> None:
        """Make the reference of these layers' names and copies. With None, no step has begun."""
        network, self._bypassed, self._copies = self._network, bypassed, copies
        layers: list[Any] = [network.get_submodule(name) for name in bypassed or ()]
        self._bypasses = WrappedForwards(
            {layer: [functools.partial(_bypass, layer.base_layer)] for layer in layers}
        )
        unused = {p for layer in layers for p in _adapters_parameters(layer)}
        named = dict(network.named_parameters())
        self._uncopied = {k: p for k, p in named.items() if k not in copies and p not in unused}
        first = {named[name]: nn.Parameter(copy, False) for name, copy in copies.items()}
        # The blocks come outermost first, so each module ends up with its innermost block.
        block_of = {module: block for block in self._blocks for module in block.modules()}
        self._places: dict[nn.Module, list[_Place]] = defaultdict(list)
        for module in network.modules():
            table = private.parameter_table(module)
            places = [(table, key, first[p]) for key, p in table.items() if p in first]
            self._places[block_of.get(module, network)] += places
        self._in_blocks = WrappedForwards(
            {
                block: [functools.partial(_with_gathered, self._places[block])]
                for block in self._blocks
                if block is not network and self._places[block]
            }
        )

    @torch.no_grad()
    def before_step(self) -> None:
        """Copy each parameter that is about to train for the first time. Every rank must call it.

        The first step's weights count, so that the script may load them after `create_trainer`.
        """
        if self._bypassed is None:
            modules = self._network.named_modules()
            self._hold([name for name, module in modules if _has_new_adapter(module)], {})
        if new := {k: p.detach().clone() for k, p in self._uncopied.items() if p.requires_grad}:
            self._hold(self._bypassed, self._copies | new)

    def call(self, runner: Runner, batch: Any) -> Any:
        """Return `compute(network, batch)`, with the first weights."""
        with self._bypasses.applied(), self._in_blocks.applied():
            if self.is_sharded:  # The runner gathers the outermost parameters around its call.
                return runner.call(self._compute_sharded, batch)[0]
            with _replaced(self._places[self._network]):
                return runner.call(self._compute, batch)[0]

    def _compute_sharded(self, network: nn.Module, batch: Any) -> Any:
        return _with_gathered(self._places[network], self._compute, network, batch)

    def shared_state(self) -> dict[str, Any]:
        if self._bypassed is None:
            return {}
        return {"reference": self._copies, "reference_bypasses": self._bypassed}

    def restore(self, saved: SavedState) -> None:
        """Load the saved reference. Without one, the restored weights become the reference."""
        if "reference" not in saved.entries:
            self._hold(None, {})
            return
        live = dict(self._network.named_parameters())
        copies = {
            name: torch.empty_like(live[name].detach()).copy_(value)
            for name, value in saved.placed("reference", live).items()
        }
        self._hold(list(saved.entries["reference_bypasses"]), copies)


def _has_new_adapter(layer: Any) -> bool:
    """Return whether this is a layer of plain LoRA whose adapters all add exactly zero."""
    lora = sys.modules.get("peft.tuners.lora")
    if lora is None or not isinstance(layer, lora.LoraLayer) or layer.lora_variant:
        return False
    starting_at_zero = [*layer.lora_B.parameters(), *layer.lora_embedding_A.parameters()]
    return bool(starting_at_zero) and not any(shards.whole(p).any() for p in starting_at_zero)


def _adapters_parameters(layer: Any) -> set[nn.Parameter]:
    return set(layer.parameters()) - set(layer.base_layer.parameters())


def _bypass(base_layer: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    return base_layer(*args, **kwargs)


@contextlib.contextmanager
def _replaced(places: list[_Place]) -> Iterator[None]:
    """Put the first values in place of the modules' parameters, inside the block."""
    before = [(table, key, table[key]) for table, key, _ in places]

    def put(values: list[_Place]) -> None:
        for table, key, value in values:
            table[key] = value

    try:
        put(places)
        yield
    finally:
        restore_uninterrupted(functools.partial(put, before))


@private.never_compiled
def _with_gathered(places: list[_Place], function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call `function` with gathered first values in place of a block's gathered parameters."""
    gathered: dict[Tensor, nn.Parameter] = {}
    with private.without_function_modes():
        for table, key, first in places:
            if first not in gathered:
                whole, live = shards.whole(first.detach()), table[key]
                part = shards.distributed_like(whole, live) if private.is_sharded(live) else whole
                gathered[first] = nn.Parameter(part.to(live.dtype, copy=True), False)
    try:
        with _replaced([(table, key, gathered[first]) for table, key, first in places]):
            return function(*args, **kwargs)
    finally:
        for value in gathered.values():  # As `fully_shard` does, so that AMP drops its half copies.
            private.local(value).untyped_storage().resize_(0)
