"""Setting a network up for a strategy: placing its tensors, and building the `Engine`."""

import logging
import weakref
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn

from truestep._support import private
from truestep.errors import InputError
from truestep.model.allocation import allocate
from truestep.model.network import NetworkWithLoss
from truestep.optim.masters import Masters, rebind
from truestep.optim.unset_state import move_state, start_unset_state
from truestep.parallel.choice import Strategy
from truestep.parallel.data_parallel import DataParallel, DataParallelEngine
from truestep.parallel.engine import Engine
from truestep.parallel.local_sgd import LocalSGD, LocalSGDEngine
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded, ShardedEngine
from truestep.parallel.sharding import plan_shards, shard
from truestep.parallel.split_layers import SplitLayers, SplitPlan, resolve_plan
from truestep.parallel.tensor_parallel import SplitEngine, TensorParallel
from truestep.state.buffers import BufferPlaces, buffers_at

logger = logging.getLogger("truestep")

# Keyed by the default group. Later trainers reuse a mesh, whose groups hold sockets and threads.
_meshes: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


class StrategySetup:
    """Shards or splits a network as a strategy asks, and builds the engine that runs it.

    The constructor only checks that the strategy suits the ranks and the network. `build_engine`
    makes the changes.

    Attributes:
        is_partitioned: Whether a rank holds only a part of some parameters.
        split_size: The number of ranks that share each split layer, or 1.
    """

    def __init__(self, strategy: Strategy | None, ranks: Ranks, network: nn.Module) -> None:
        self._ranks, self._network, self.split_size = ranks, network, 1
        self._plan: SplitPlan | None = None
        if isinstance(strategy, TensorParallel):
            self.split_size = _require_divisor(
                f"TensorParallel({strategy.size})", strategy.size, ranks.size
            )
            if strategy.size > 1:
                self._plan = resolve_plan(network, strategy.plan, strategy.size)
            strategy = strategy.data or (None if self._plan else DataParallel())
        self._data_ranks = ranks.size // self.split_size
        self._data_strategy = strategy if self._data_ranks > 1 else None
        self._blocks: list[nn.Module] = []
        if isinstance(self._data_strategy, Sharded):
            from torch.distributed.fsdp import FSDPModule

            replicas = self._data_strategy.replicas
            _require_divisor(f"Sharded(replicas={replicas})", replicas, self._data_ranks)
            if not isinstance(network, FSDPModule):
                self._blocks, self._whole = plan_shards(
                    network, self._data_strategy.block_parameters
                )
        self.is_partitioned = bool(self._plan) or isinstance(self._data_strategy, Sharded)

    def build_engine(
        self, model: NetworkWithLoss, masters: Masters, local_buffers: BufferPlaces
    ) -> Engine:
        """Move the network to its device with the values of rank 0, and return the engine.

        Tensors on `meta` get memory. Where parameters are replaced, as by DTensors, the optimizers
        and their state are pointed at the new ones.
        """
        ranks, network, device = self._ranks, self._network, self._ranks.device.location
        local = set(buffers_at(local_buffers))
        tensors = (*model.parameters(), *model.buffers())
        ranks.broadcast_([t for t in tensors if not private.is_sharded(t) and t not in local])
        before = dict(network.named_parameters())
        held = (p for each in masters.optimizers for g in each.param_groups for p in g["params"])
        elsewhere = [p for p in held if p.device != device]
        split = self._partition()
        was_on_meta = any(parameter.is_meta for parameter in before.values())
        allocate(network, device)
        if was_on_meta or not isinstance(self._data_strategy, Sharded):
            network.to(device)  # This also has `fully_shard` take up the allocated parameters.
        if model.loss is not None:
            model.loss.to(device)
        placed = dict(network.named_parameters(remove_duplicate=False))
        after = {p: placed[name] for name, p in before.items()}
        replaced: dict[Tensor, Tensor] = {old: new for old, new in after.items() if new is not old}
        rebind(masters.optimizers, replaced)
        masters.follow_device()

        engine = self._engine(model, masters, split, local_buffers)
        for optimizer in masters.optimizers if replaced else ():
            start_unset_state(optimizer)
            for parameter, state in optimizer.state.items():
                state.update({k: engine.place(v, parameter) for k, v in state.items()})
        for optimizer in masters.optimizers:
            move_state(optimizer, {replaced.get(p, p) for p in elsewhere})
        return engine

    def _partition(self) -> SplitLayers | None:
        """Apply tensor parallelism and then `fully_shard`, as far as the strategy uses them.

        Returns the `SplitLayers`, or None without tensor parallelism.
        """
        if not (self._plan or self._blocks):
            return None
        ranks, network, split = self._ranks, self._network, None
        replicas = self._data_strategy.replicas if self._blocks else self._data_ranks  # type: ignore[union-attr]
        sizes = {"replicas": replicas} if replicas > 1 else {}
        sizes |= {"shards": self._data_ranks // replicas} if self._blocks else {}
        data_dimensions = tuple(sizes)
        mesh = _device_mesh(ranks, **sizes, **({"split": self.split_size} if self._plan else {}))
        if self._plan:
            ranks.form_peers(self.split_size)
            split = SplitLayers(network, self._plan, mesh["split"], ranks)
            if ranks.rank == 0:
                logger.info(
                    "%d layers are split over %d ranks.", len(self._plan.styles), self.split_size
                )
        if self._blocks:
            shard(network, self._blocks, self._whole, mesh[data_dimensions], ranks.device.location)
        return split

    def _engine(
        self, model: NetworkWithLoss, masters: Masters, split: Any, local_buffers: BufferPlaces
    ) -> Engine:
        ranks, strategy = self._ranks, self._data_strategy
        if isinstance(strategy, Sharded):
            return ShardedEngine(ranks, model, split, masters)
        if split is not None:
            return SplitEngine(ranks, model, split)
        if isinstance(strategy, DataParallel):
            return DataParallelEngine(ranks, model, strategy, masters)
        if isinstance(strategy, LocalSGD):
            return LocalSGDEngine(ranks, model, strategy, local_buffers)
        return Engine(ranks, model)


def _require_divisor(option: str, size: int, ranks: int) -> int:
    """Return `size`, or raise an error that names `option` if `size` doesn't divide `ranks`."""
    if ranks % size:
        raise InputError(f"{option} needs a multiple of {size} ranks to divide, and has {ranks}.")
    return size


def _device_mesh(ranks: Ranks, **sizes: int) -> Any:
    """Return a `DeviceMesh` with these dimensions. Consecutive ranks lie along the last."""
    from torch.distributed.device_mesh import init_device_mesh

    def make() -> Any:
        return init_device_mesh(ranks.device.type, (*sizes.values(),), mesh_dim_names=(*sizes,))

    if len(sizes) == 1:  # A mesh of one dimension uses the default group.
        return make()
    meshes = _meshes.setdefault(dist.group.WORLD, {})
    if (key := (ranks.device.type, *sizes.items())) not in meshes:
        meshes[key] = make()
    for group in meshes[key].get_all_groups():
        if group is not dist.group.WORLD:
            private.set_group_timeout(ranks.timeout, group)
    return meshes[key]
