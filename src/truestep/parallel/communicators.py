"""The process groups that all-reduces take turns on, for `DataParallel` and `LocalSGD`."""

import itertools
from typing import Any

import torch.distributed as dist
from torch import Tensor

from truestep.parallel.joining import shared_group
from truestep.parallel.ranks import Ranks


class Communicators:
    """Starts each all-reduce on the next of `count` process groups, which all span all ranks.

    Args:
        amid_other_collectives: Whether other code may start a collective while an all-reduce of
            this object is still running, as synchronised BatchNorm does in the backward pass.
    """

    def __init__(self, ranks: Ranks, count: int, *, amid_other_collectives: bool = False) -> None:
        further = [shared_group(f"gradients {n}", ranks.timeout) for n in range(1, count)]
        self._groups = itertools.cycle([None, *further])
        # NCCL can deadlock if collectives of two groups run at the same time.
        self._one_at_a_time = count > 1 and not ranks.device.is_host
        self._waits_at_once = self._one_at_a_time and amid_other_collectives
        self._latest: Any = None

    def start_sum(self, tensor: Tensor) -> Any:
        """Start summing `tensor` over the ranks, in place, and return the `Work` to wait on."""
        if self._latest is not None:
            self._latest.wait()
        work: Any = dist.all_reduce(tensor, group=next(self._groups), async_op=True)
        if self._waits_at_once:
            work.wait()
        self._latest = work if self._one_at_a_time else None
        return work

    def forget_unfinished(self) -> None:
        """Forget the latest all-reduce, so that the next `start_sum` doesn't wait for it.

        A backward pass that raised may have left it unfinished.
        """
        self._latest = None
