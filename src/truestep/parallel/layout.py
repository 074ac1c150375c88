"""Where a network's tensors go under a strategy, and the engine that then runs it."""

import logging
from typing import Any

from torch import Tensor, nn

from truestep._support.private import is_sharded
from truestep.errors import InputError
from truestep.model.allocation import allocate
from truestep.model.network import NetworkWithLoss
from truestep.optim.masters import Masters, rebind
from truestep.optim.unset_state import move_state, start_unset_state
from truestep.parallel.choice import Strategy
from truestep.parallel.data_parallel import DataParallel, DataParallelEngine
from truestep.parallel.engine import Engine
from truestep.parallel.local_sgd import LocalSGD, LocalSGDEngine
from truestep.parallel.mesh import device_mesh
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded, ShardedEngine
from truestep.parallel.sharding import plan_shards, shard
from truestep.parallel.split_layers import SplitLayers, SplitPlan, resolve_plan
from truestep.parallel.tensor_parallel import SplitEngine, TensorParallel
from truestep.state.buffers import BufferPlaces, buffers_at

logger = logging.getLogger("truestep")


class Layout:
    """Making one checks that the strategy suits the ranks and the network, and changes neither.

    Attributes:
        is_partitioned: Whether a rank holds only a part of some parameters.
        split_size: How many ranks share each split layer.
    """

    def __init__(self, strategy: Strategy | None, ranks: Ranks, network: nn.Module) -> None:
        self._ranks, self._network, self.split_size = ranks, network, 1
        self._plan: SplitPlan | None = None
        if isinstance(strategy, TensorParallel):
            self.split_size = _dividing(
                f"TensorParallel({strategy.size})", strategy.size, ranks.size
            )
            if strategy.size > 1:
                self._plan = resolve_plan(network, strategy.plan, strategy.size)
            strategy = strategy.data or (None if self._plan else DataParallel())
        self._groups = ranks.size // self.split_size
        self._over_groups = strategy if self._groups > 1 else None
        self._blocks: list[nn.Module] = []
        if isinstance(self._over_groups, Sharded):
            from torch.distributed.fsdp import FSDPModule

            replicas = self._over_groups.replicas
            _dividing(f"Sharded(replicas={replicas})", replicas, self._groups)
            if not isinstance(network, FSDPModule):
                self._blocks, self._whole = plan_shards(network, self._over_groups.block_parameters)
        self.is_partitioned = bool(self._plan) or isinstance(self._over_groups, Sharded)

    def build_engine(
        self, model: NetworkWithLoss, masters: Masters, local_buffers: BufferPlaces
    ) -> Engine:
        """Move the network to its device, with the values of rank 0. `meta` tensors get memory."""
        ranks, network, device = self._ranks, self._network, self._ranks.device.location
        local = set(buffers_at(local_buffers))
        tensors = (*model.parameters(), *model.buffers())
        ranks.broadcast_([t for t in tensors if not is_sharded(t) and t not in local])
        before = dict(network.named_parameters())
        held = (p for each in masters.optimizers for g in each.param_groups for p in g["params"])
        elsewhere = [p for p in held if p.device != device]
        split = self._partition()
        was_on_meta = any(parameter.is_meta for parameter in before.values())
        allocate(network, device)
        if was_on_meta or not isinstance(self._over_groups, Sharded):
            network.to(device)  # This also has `fully_shard` take up the allocated parameters.
        if model.loss is not None:
            model.loss.to(device)
        after = {p: network.get_parameter(name) for name, p in before.items()}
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
        if not (self._plan or self._blocks):
            return None
        ranks, network, split = self._ranks, self._network, None
        replicas = self._over_groups.replicas if self._blocks else self._groups  # type: ignore[union-attr]
        sizes = {"replicas": replicas} if replicas > 1 else {}
        sizes |= {"shards": self._groups // replicas} if self._blocks else {}
        over_groups = tuple(sizes)
        mesh = device_mesh(ranks, **sizes, **({"split": self.split_size} if self._plan else {}))
        if self._plan:
            ranks.form_peers(self.split_size)
            split = SplitLayers(network, self._plan, mesh["split"], ranks)
            if ranks.rank == 0:
                logger.info(
                    "%d layers are split over %d ranks.", len(self._plan.styles), self.split_size
                )
        if self._blocks:
            shard(network, self._blocks, self._whole, mesh[over_groups], ranks.device.location)
        return split

    def _engine(
        self, model: NetworkWithLoss, masters: Masters, split: Any, local_buffers: BufferPlaces
    ) -> Engine:
        ranks, strategy = self._ranks, self._over_groups
        if isinstance(strategy, Sharded):
            return ShardedEngine(ranks, model, split, masters)
        if split is not None:
            return SplitEngine(ranks, model, split)
        if isinstance(strategy, DataParallel):
            return DataParallelEngine(ranks, model, strategy, masters)
        if isinstance(strategy, LocalSGD):
            return LocalSGDEngine(ranks, model, strategy, local_buffers)
        return Engine(ranks, model)


def _dividing(option: str, size: int, ranks: int) -> int:
    if ranks % size:
        raise InputError(f"{option} needs a multiple of {size} ranks to divide, and has {ranks}.")
    return size
