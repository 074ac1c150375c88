"""Tensor parallelism: layers are split over the ranks of a group, and data over the groups."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.checks import check_choice, check_count
from truestep.errors import InputError
from truestep.parallel.partitioned import PartitionedEngine, in_buckets
from truestep.parallel.sharded import Sharded


@dataclasses.dataclass(frozen=True)
class TensorParallel:
    """A strategy that splits layers over groups of `size` ranks, and the data over the groups.

    The ranks of a group work on the same batches, and each computes a part of the split layers. The
    split parameters become DTensors, and the optimizer is pointed at them.

    Args:
        size: The number of consecutive ranks in a group. It must divide the number of ranks.
        plan: A dict from a module's path to PyTorch's `ParallelStyle`, where `*` in a path stands
            for any one name. "auto" splits attention as a Hugging Face model's plan says, and other
            pairs of `nn.Linear` that a trace shows to have only elementwise work between them.
        data: `Sharded(...)` also shards the state over the groups. With None, each group holds all
            the state, and the groups sum their gradients after the step's last pass.
    """

    size: int
    plan: str | Mapping[str, Any] = "auto"
    data: Sharded | None = None

    def __post_init__(self) -> None:
        check_count("size", self.size)
        if self.data is not None and not isinstance(self.data, Sharded):
            raise TypeError(f"data must be None or a truestep.Sharded, got {self.data!r}.")
        if isinstance(self.plan, str):
            check_choice("plan", self.plan, ("auto",))
            return
        from torch.distributed.tensor.parallel import ParallelStyle

        if not isinstance(self.plan, Mapping) or not all(
            isinstance(path, str) and isinstance(style, ParallelStyle)
            for path, style in self.plan.items()
        ):
            raise TypeError(
                f"plan must be 'auto' or a dict of path to ParallelStyle, got {self.plan!r}."
            )
        if not self.plan:
            raise InputError("plan is empty. Name the layers to split, or pass plan='auto'.")


class SplitEngine(PartitionedEngine):
    """The implementation of `TensorParallel` without sharding.

    The tensor-parallel groups all-reduce their gradients after the step's last backward pass.
    """

    def _conclude_gradients(self, parameters: list[Tensor]) -> tuple[list[bool], list[Tensor]]:
        idle = [p.grad is None for p in parameters]
        parameter: Any
        for parameter in parameters:
            gradient = parameter.grad
            if gradient is None:
                parameter.grad = torch.zeros_like(parameter) if self.ranks.data.size > 1 else None
            elif private.is_sharded(gradient) and gradient.placements != parameter.placements:
                parameter.grad = gradient.redistribute(placements=parameter.placements)
            elif gradient.is_sparse and self.ranks.data.size > 1:
                parameter.grad = gradient.to_dense()
        if self.ranks.data.size > 1:
            in_buckets(self._add_up, [private.local(p.grad) for p in parameters])  # type: ignore[arg-type]
        return idle, []

    def _add_up(self, flat: Tensor) -> Tensor:
        flat = flat.to(torch.promote_types(flat.dtype, torch.float32))
        self.ranks.data.sum_(flat)
        return flat
