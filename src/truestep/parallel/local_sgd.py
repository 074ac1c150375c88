"""Local SGD: each rank steps on its local gradient, and the weights are averaged periodically."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep._support.checks import check_count, check_flag, check_number
from truestep.counting.parts import Weight
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.communicators import Communicators
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.state.buffers import BufferPlaces, Buffers, buffers_at


@dataclasses.dataclass(frozen=True)
class LocalSGD:
    """A strategy in which each rank updates on its local gradient, and weights are averaged.

    Weights and float buffers are averaged over the ranks every `period` updates, and when `train`
    ends. Optimizer state stays with its rank. A step that is not finite on one rank is skipped on
    all. Evaluation uses a temporary average.

    `bucket_mb`, `fuse` and `communicators` say how the average is sent, as they say for
    `DataParallel` how gradients are sent. They can change only the order of additions.

    Args:
        period: The number of applied updates from one average to the next.
        start_step: Until this many updates have been made, average after each, as Paddle does.
        bucket_mb: The most MiB that one all-reduce carries. With None, one all-reduce carries all
            the weights, and another the float buffers.
        fuse: False gives each tensor a separate all-reduce, whatever `bucket_mb` is.
        communicators: The number of process groups that the all-reduces take turns on. On GPUs
            each all-reduce waits for the one before, so more than 1 gains nothing there.
    """

    period: int
    start_step: int = 0
    _: dataclasses.KW_ONLY
    bucket_mb: float | None = None
    fuse: bool = True
    communicators: int = 1

    def __post_init__(self) -> None:
        check_count("period", self.period)
        check_count("start_step", self.start_step, least=0)
        if self.bucket_mb is not None:
            check_number("bucket_mb", self.bucket_mb, above=0)
        check_flag("fuse", self.fuse)
        check_count("communicators", self.communicators)


class LocalSGDEngine(Engine):
    """The implementation of `LocalSGD`, which averages the weights every `period` updates.

    Other steps all-reduce only a few numbers, such as the loss.
    """

    ranks_differ = True
    needs_host = True

    def __init__(
        self, ranks: Ranks, model: NetworkWithLoss, settings: LocalSGD, local_buffers: BufferPlaces
    ) -> None:
        super().__init__(ranks, model)
        self._settings, self._local_buffers = settings, local_buffers
        self._communicators = Communicators(ranks, settings.communicators)

    def gradient_factor(self, total_over_local: Weight) -> Weight:
        return total_over_local

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        finite_check = sum(buffers.finite_checks(), gradients.norm() * 0)
        both = torch.cat([sums.reshape(-1), finite_check.reshape(1)])
        self.ranks.sum_(both)
        return both[:-1].view(sums.shape), [both[-1]]

    def items_in_update(self, total: Weight, local: Weight) -> Weight:
        return local

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        since_start = updates + 1 - self._settings.start_step
        if applied and (since_start <= 0 or since_start % self._settings.period == 0):
            self._average([p for p in parameters if p.requires_grad])
            # In float64 the average of equal values is that value, so constants stay constant.
            local = set(buffers_at(self._local_buffers))
            shared = [b for b in self.model.buffers() if b.is_floating_point() and b not in local]
            self._average(shared, self.ranks.device.widest)

    def _average(self, tensors: list[Tensor], dtype: torch.dtype | None = None) -> None:
        """Replace each tensor by its mean over the ranks, which is computed in `dtype`."""
        if not tensors:
            return
        flat = torch.cat([tensor.detach().reshape(-1) for tensor in tensors]).to(dtype=dtype)
        parts = flat.split([tensor.numel() for tensor in tensors])
        messages = self._buckets_of(flat) if self._settings.fuse else parts
        for work in [self._communicators.start_sum(message) for message in messages]:
            work.wait()
        flat.div_(self.ranks.size)
        for tensor, part in zip(tensors, parts, strict=True):
            tensor.detach().copy_(part.view(tensor.shape))

    def _buckets_of(self, flat: Tensor) -> tuple[Tensor, ...]:
        if (bucket_mb := self._settings.bucket_mb) is None or flat.nbytes <= bucket_mb * 2**20:
            return (flat,)
        return flat.split(max(int(bucket_mb * 2**20) // flat.element_size(), 1))

    def sum_observations(self, tensor: Tensor) -> None:
        """Do nothing: each rank's optimizer uses the statistics of that rank's batches only."""

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        copies = {k: v.detach().clone() for k, v in tensors.items() if isinstance(v, Tensor)}
        for copy in copies.values():
            if copy.is_floating_point():
                total = copy.to(self.ranks.device.widest).contiguous()
                self.ranks.sum_(total)
                copy.copy_(total.div_(self.ranks.size))
            else:
                self.ranks.broadcast_([copy])
        return {**tensors, **copies}
