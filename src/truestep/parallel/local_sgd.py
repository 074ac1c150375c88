"""Local SGD: each rank steps on its own gradient, and the weights are averaged now and then."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep._support.checks import check_count
from truestep.counting.parts import Weight
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.state.buffers import BufferPlaces, Buffers


@dataclasses.dataclass(frozen=True)
class LocalSGD:
    """Ranks update their own weights, and average them every `period` updates.

    Optimizer state stays with its rank. A step that is not finite on one rank is skipped on all.

    Args:
        start_step: Until this many updates have been made, average after each, as Paddle does.
    """

    period: int
    start_step: int = 0

    def __post_init__(self) -> None:
        check_count("period", self.period)
        check_count("start_step", self.start_step, least=0)


class LocalSGDEngine(Engine):
    """Runs `LocalSGD`: one small collective a step, and the average when it is due."""

    ranks_differ = True
    needs_host = True

    def __init__(
        self, ranks: Ranks, model: NetworkWithLoss, settings: LocalSGD, local_buffers: BufferPlaces
    ) -> None:
        super().__init__(ranks, model)
        self._settings, self._local_buffers = settings, local_buffers

    def gradient_factor(self, total_over_own: Weight) -> Weight:
        return total_over_own

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        finite_check = sum(buffers.finite_checks(), gradients.norm() * 0)
        both = torch.cat([sums.reshape(-1), finite_check.reshape(1)])
        self.ranks.sum_(both)
        return both[:-1].view(sums.shape), [both[-1]]

    def items_in_update(self, total: Weight, own: Weight) -> Weight:
        return own

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        since_start = updates + 1 - self._settings.start_step
        if applied and (since_start <= 0 or since_start % self._settings.period == 0):
            self._average([p for p in parameters if p.requires_grad])
            # In float64 the average of equal values is that value, so constants stay constant.
            own = {getattr(module, key) for module, key in self._local_buffers.values()}
            shared = [b for b in self.model.buffers() if b.is_floating_point() and b not in own]
            self._average(shared, self.ranks.device.widest)

    def _average(self, tensors: list[Tensor], dtype: torch.dtype | None = None) -> None:
        if tensors:
            flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).to(dtype=dtype)
            self.ranks.sum_(flat)
            parts = flat.div_(self.ranks.size).split([tensor.numel() for tensor in tensors])
            for tensor, part in zip(tensors, parts, strict=True):
                tensor.detach().copy_(part.view(tensor.shape))

    def sum_observations(self, tensor: Tensor) -> None:
        """Each rank's optimizer uses only what it has seen itself."""

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        copies = {k: v.detach().clone() for k, v in tensors.items() if isinstance(v, Tensor)}
        for copy in copies.values():
            if copy.is_floating_point():
                self._average([copy], self.ranks.device.widest)
            else:
                self.ranks.broadcast_([copy])
        return {**tensors, **copies}
