"""Parameters, gradients, optimizer state and EMA sharded over the ranks, by `fully_shard`."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.checks import check_count
from truestep._support.floats import HALVES
from truestep._support.private_fsdp import gathered_parameters
from truestep._support.tree import map_tensors, tensors_in
from truestep.counting.parts import Weight
from truestep.model.network import NetworkWithLoss
from truestep.optim.masters import Masters
from truestep.parallel.half_gathering import HalfGathering, is_freed
from truestep.parallel.on_demand import OnDemandGathering
from truestep.parallel.partitioned import PartitionedEngine
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharding import require_one_dtype
from truestep.parallel.split_layers import SplitLayers
from truestep.parallel.unused import ParameterUsage, ReachWithoutGradient, reached_from

WHOLE_SHARE = 0.3
"""A network of at most this share of a device's memory is gathered whole for the user's code."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharded:
    """A strategy that shards the weights, gradients, optimizer state and EMA over the ranks.

    It uses PyTorch's `fully_shard`. The network's parameters become DTensors, and the optimizer is
    pointed at them.

    Args:
        block_parameters: A member of a `Sequential` or `ModuleList` with at least this many
            parameters is a block, which is gathered only while it runs. In training, every rank
            must call each block equally often. The rest of the network is gathered as one.
        replicas: With more than 1, the ranks form that many groups of consecutive ranks, such as
            the machines. Each group holds all the state, and only gradients travel between groups.
    """

    block_parameters: int = 1_000_000
    replicas: int = 1

    def __post_init__(self) -> None:
        check_count("block_parameters", self.block_parameters)
        check_count("replicas", self.replicas)


class ShardedEngine(PartitionedEngine):
    """The implementation of `Sharded`, on top of `fully_shard`.

    Every forward and backward pass has collectives, so all ranks run equally many batches.
    """

    needs_a_pass = needs_equal_passes = gathers_in_forward = True

    def __init__(
        self, ranks: Ranks, model: NetworkWithLoss, split: SplitLayers | None, masters: Masters
    ) -> None:
        from torch.distributed.fsdp import FSDPModule, register_fsdp_forward_method

        super().__init__(ranks, model, split)
        network = model.network
        # Gathered parameters exist only during a pass, when they replace the sharded ones.
        self._sharded = dict(model.named_parameters())
        self._names = {p: name for name, p in self._sharded.items()}
        self._whole: dict[str, Tensor] = {}
        self._usage = ParameterUsage(masters.of)
        self._blocks: dict[Any, str] = {
            m: path for path, m in model.named_modules() if isinstance(m, FSDPModule)
        }

        # The root's parameters are gathered around its `forward`, or around a registered method.
        vars(network)["_truestep_call"] = lambda function: function()
        register_fsdp_forward_method(network, "_truestep_call")
        self._as_root, model.enclose = vars(network).pop("_truestep_call"), self._enclose
        self._is_gathered, self._pass_hooks = False, contextlib.ExitStack()
        self._is_set_up = False
        self._inner_blocks = [
            block
            for block in self._blocks
            if block is not network and sum(m in self._blocks for m in block.modules()) == 1
        ]
        forget_copies = functools.partial(model.precision.take_copies, is_freed)
        self._on_demand = OnDemandGathering(ranks.data, self._inner_blocks, forget_copies)
        room = min(ranks.gather(ranks.device.memory_bytes()))
        whole_bytes = sum(p.numel() * p.element_size() for p in self._names)
        self._fits_whole = whole_bytes <= WHOLE_SHARE * room
        if model.precision.dtype in HALVES:
            self.half_gathering = HalfGathering(model, self._blocks, self._set_up)

    def _set_up(self) -> None:
        """Trigger `fully_shard`'s lazy initialisation, once, by an empty forward pass."""
        if not self._is_set_up:
            with torch.no_grad():
                self._as_root(list)
        self._is_set_up = True

    def watch_trainable(self) -> None:
        for block in self._blocks:
            sharded = (each.sharded for each in gathered_parameters(block))
            require_one_dtype({p: self._names[p] for p in sharded if p.requires_grad})

    def _enclose(self, function: Callable[[], Any]) -> Any:
        """Call `function` as if it were the network's `forward`, and return its result.

        `fully_shard` then gathers the network's top-level parameters and registers its backward
        hooks, so that `function` may call any submodule directly.
        """
        if self._is_gathered:
            return function()
        network, results = self.model.network, []

        def run() -> list[Tensor]:
            self._note_whole(network, ())
            with private.without_sharding_hooks([network]):
                # `fully_shard` warns of a view, since a write to a view would lose its hook.
                results.append(
                    map_tensors(lambda t: t.clone() if t.requires_grad else t, function())
                )
            return tensors_in(results)

        self._as_root(run)
        return results[0]

    def without_gradient(self, loss: Tensor) -> Tensor:
        """Return `loss` itself, with hooks that zero every gradient of its backward pass.

        The batch must add no gradient, but this rank must still join backward's collectives.
        """
        for name, parameter in self._sharded.items():
            if (whole := self._whole.get(name, parameter)).requires_grad:
                self._pass_hooks.enter_context(whole.register_hook(torch.zeros_like))
        return loss

    def in_place_of(self, terms: list[Tensor], loss: Tensor) -> Tensor:
        """Return `loss`, linked so that its backward pass also visits `terms`, with no gradient.

        `terms` are the forward pass's outputs, whose hooks start `fully_shard`'s own backward work.
        """
        return ReachWithoutGradient.apply(loss, *terms)

    @contextlib.contextmanager
    def one_pass(self, *, last: bool, weightless: bool = False) -> Iterator[None]:
        with self._pass_hooks as hooks:
            if self.half_gathering is not None:
                hooks.enter_context(self.half_gathering.applied())
            hooks.enter_context(self._root_kept())
            try:
                yield
            except BaseException:
                self.abandon_pass()  # While the blocks still know what they have gathered.
                raise

    @contextlib.contextmanager
    def _root_kept(self) -> Iterator[None]:
        """Keep the top-level parameters gathered between forward and backward, within the context.

        The backward pass begins with them, so resharding them would only cost another all-gather.
        """
        root: Any = self.model.network
        root.set_reshard_after_forward(False, recurse=False)
        try:
            yield
        finally:
            root.set_reshard_after_forward(True, recurse=False)
            if not self._is_gathered:
                root.reshard()

    def abandon_pass(self) -> None:
        if not self._is_gathered:
            with contextlib.suppress(AttributeError):  # Older versions of PyTorch lack it.
                self.model.network.reset_iter_state()  # type: ignore[operator]
            for block in self._blocks:
                block.reshard()

    def gathered(self) -> contextlib.AbstractContextManager[Any]:
        return self._holding(self._blocks) if self._fits_whole else contextlib.nullcontext()

    @contextlib.contextmanager
    def apart(self) -> Iterator[None]:
        if self._is_gathered:
            yield
            return
        outer = [block for block in self._blocks if block not in self._inner_blocks]
        with self._holding(outer), self._on_demand.applied():
            yield

    @contextlib.contextmanager
    def _holding(self, blocks: Iterable[Any]) -> Iterator[None]:
        """Keep the modules `blocks` unsharded in this context, with `fully_shard`'s hooks off."""
        if self._is_gathered:
            yield
            return
        self._set_up()
        for block in blocks:
            block.unshard()
        self._is_gathered, self.gathers_in_forward = True, False
        try:
            with private.without_sharding_hooks(self._blocks):
                yield
        finally:
            self._is_gathered, self.gathers_in_forward = False, True
            for block in self._blocks:
                block.reshard()

    @property
    def has_copies(self) -> bool:
        return self._is_gathered

    def forward(self, run: Callable[[], Tensor]) -> Tensor:
        hooks = [block.register_forward_pre_hook(self._note_whole) for block in self._blocks]
        try:
            loss = run()
        finally:
            for hook in hooks:
                hook.remove()
        # `fully_shard` reduces the gradients that exist, so all ranks must have the same ones.
        reached, _ = reached_from(loss)
        for name, parameter in self._sharded.items():
            whole = self._whole.get(name, parameter)
            if whole in reached:
                self._usage.note([parameter])
            elif whole.requires_grad and whole is not parameter:
                whole.grad = torch.zeros_like(whole, dtype=parameter.dtype)
        self._whole.clear()
        return loss

    def _note_whole(self, block: nn.Module, args: Any) -> None:
        """Record a module's gathered parameters by name, as its forward pre-hook.

        They, and not the sharded ones, are in the autograd graph, and so show which were used.
        """
        for name, parameter in block.named_parameters(self._blocks[block]):
            if parameter not in self._names and torch.is_grad_enabled():
                self._whole[name] = parameter

    def gradient_factor(self, total_over_local: Weight) -> float:
        return self.ranks.data.size

    def _conclude_gradients(self, parameters: list[Tensor]) -> tuple[list[bool], list[Tensor]]:
        """Return whether this rank left each parameter unused, and the unsharded parameters.

        `fully_shard` doesn't reduce the gradients of the latter, so the caller must.
        """
        return self._usage.idle(parameters), [p for p in parameters if not private.is_sharded(p)]
