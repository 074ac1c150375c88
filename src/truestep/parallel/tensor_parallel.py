"""Layers split over groups of ranks, of which each group works on batches of its own."""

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
    """Splits layers over `size` neighbouring ranks, and the data over the groups of that size.

    The split parameters become DTensors, and the optimizer is pointed at them.

    Args:
        plan: A dict of path to PyTorch's `ParallelStyle`, where `*` stands for any one name.
            "auto" is the model's own plan, or else the column and row pairs found in a trace.
        data: `Sharded(...)` also shards the state over the groups. With None each has it all.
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
    """Runs split layers whose state is not sharded. The groups add up after the last pass."""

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
