"""The base of the engines under which each rank holds only a part of some parameters."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import shards
from truestep._support.private import is_sharded
from truestep.errors import InputError
from truestep.model.network import NetworkWithLoss
from truestep.optim.gradients import Gradients
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.parallel.small_sums import sum_with_buffers
from truestep.parallel.split_layers import SplitLayers
from truestep.parallel.unused import idle_everywhere
from truestep.state.buffers import Buffers

_BUCKET_BYTES = 2**25


class PartitionedEngine(Engine):
    """The shared implementation of `Sharded` and `TensorParallel`, whose weights may be DTensors.

    It computes the gradient norm from all ranks' shards, so that all clip and skip steps alike.
    """

    def __init__(self, ranks: Ranks, model: NetworkWithLoss, split: SplitLayers | None) -> None:
        super().__init__(ranks, model)
        self.split_layers = split
        self._holders: dict[Tensor, int] = {}

    def _conclude_gradients(self, parameters: list[Tensor]) -> tuple[list[bool], list[Tensor]]:
        """Finish the strategy's reduction of the gradients.

        Returns:
            For each parameter whether this rank's passes left it unused, and the parameters whose
                gradients `reduce` must still average over the ranks.
        """
        raise NotImplementedError

    def reduce(
        self, sums: Tensor, buffers: Buffers, gradients: Gradients, leader: int
    ) -> tuple[Tensor, list[Tensor]]:
        ranks = self.ranks
        parameters = [p for p in gradients.candidates if p.requires_grad]
        idle, whole = self._conclude_gradients(parameters)
        unreduced = set(whole)
        reduced = Gradients([p for p in parameters if p not in unreduced], None, sums.device)
        local_squares = reduced.local_norms().square()
        if self.split_layers is not None:
            if self.split_layers.needs_check:
                self._require_agreeing_peers(reduced.parameters, local_squares)
            self._broadcast_unsplit_gradients(reduced)
        values = [
            sums if ranks.peers.rank == 0 else torch.zeros_like(sums),
            sum(buffers.finite_checks(), sums.new_zeros(())),
            torch.tensor(idle).to(sums.device, non_blocking=True),
            self._share_of(local_squares, reduced.parameters),
            *(torch.zeros_like(p) if p.grad is None else p.grad / ranks.size for p in whole),
        ]
        summed = sum_with_buffers(ranks, values, buffers, leader * ranks.peers.size)
        sums, finite_check, idle_ranks, squares, *whole_sums = summed

        norms = dict(zip(reduced.parameters, squares.sqrt().unbind(), strict=True))
        for parameter, total in zip(whole, whole_sums, strict=True):
            parameter.grad = total.to(parameter.dtype)
            norms[parameter] = torch.linalg.vector_norm(total)
        # Reentrant checkpointing hides a parameter's use, but not its gradient.
        unused = idle_everywhere(parameters, idle, idle_ranks, ranks.size)
        gradients.drop([p for p in unused if not norms.get(p, 0)])
        gradients.assume_shards(norms, self._sum_over_parts)
        return sums, [finite_check]

    def _share_of(self, squares: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        """Divide each squared norm by the number of ranks that hold that part of the gradient.

        A sum over all ranks then counts each part once.
        """
        for parameter in parameters:
            if parameter not in self._holders:
                self._holders[parameter] = self.ranks.size // shards.count_parts(parameter)
        holders = torch.tensor([self._holders[p] for p in parameters])
        return squares / holders.to(squares.device, non_blocking=True)

    def _sum_over_parts(self, squares: Tensor, parameters: Sequence[Tensor]) -> Tensor:
        total = self._share_of(squares, parameters)
        self.ranks.sum_(total)
        return total

    def _broadcast_unsplit_gradients(self, gradients: Gradients) -> None:
        """Broadcast the gradients of unsplit parameters within each tensor-parallel group.

        Each rank of the group computes them, but nondeterministic kernels may round differently,
        and the weights would drift apart. So all take those of the group's first rank.
        """

        def broadcast(flat: Tensor) -> Tensor:
            self.ranks.peers.broadcast_([flat])
            return flat

        pairs = zip(gradients.parameters, gradients.tensors, strict=True)
        in_buckets(broadcast, [tensor for p, tensor in pairs if _is_shared_by_peers(p)])

    def _require_agreeing_peers(self, parameters: Sequence[Tensor], squares: Tensor) -> None:
        """Raise if a tensor-parallel group's ranks get different gradients for an unsplit weight.

        That shows that the plan of split layers is wrong. `squares` are this rank's squared
        gradient norms, one for each of `parameters`.
        """
        assert self.split_layers is not None
        table = torch.tensor(self.ranks.peers.gather(squares.tolist()), dtype=torch.float64)
        spread = table.amax(0) - table.amin(0)
        differs = spread > 1e-3 * table.amax(0) + 1e-9 * table.sum()
        names: dict[Tensor, str] = {p: name for name, p in self.model.network.named_parameters()}
        suspects = [
            names.get(p, "a parameter")
            for p, is_different in zip(parameters, differs.tolist(), strict=True)
            if is_different and _is_shared_by_peers(p)
        ]
        findings = self.ranks.gather(
            (suspects[:1], bool(table.sum() > 0 and table.isfinite().all()))
        )
        self.split_layers.needs_check = not all(is_telling for _, is_telling in findings)
        for name in (name for found, _ in findings for name in found):
            raise InputError(
                f"Under TensorParallel, {name} is whole on each rank of a group, but gets another "
                "gradient on each. Between a layer that is split by columns and the one split by "
                "rows, there must be no other parameter, and no dropout on what is not split. "
                "Leave those layers out of the plan."
            )

    def place(self, value: Any, like: Tensor | None) -> Any:
        if like is None or not is_sharded(like):
            return shards.whole(value)
        if is_sharded(value):
            if value.device_mesh == like.device_mesh and (  # type: ignore[attr-defined]
                value.shape != like.shape or value.placements == like.placements  # type: ignore[attr-defined]
            ):
                return value
            return shards.distributed_like(shards.whole(value), like)
        if hasattr(value, "full_tensor") or getattr(value, "shape", None) == like.shape:
            return shards.distributed_like(value, like)
        return value


def _is_shared_by_peers(parameter: Tensor) -> bool:
    """Return whether all ranks of a tensor-parallel group hold the same part of `parameter`."""
    return all(cut.rank_step > 1 for cut in shards.cuts_of(parameter))


def in_buckets(collective: Callable[[Tensor], Tensor], tensors: list[Tensor]) -> None:
    """Apply `collective` to the tensors in place, joined into flat buckets of up to 32 MiB."""
    buckets: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.nbytes >= room or tensor.dtype != buckets[-1][0].dtype:
            buckets.append([])
            room = _BUCKET_BYTES
        buckets[-1].append(tensor)
        room -= tensor.nbytes
    for bucket in buckets:
        flat = collective(torch.cat([tensor.reshape(-1) for tensor in bucket]))
        for tensor, part in zip(bucket, flat.split([t.numel() for t in bucket]), strict=True):
            tensor.copy_(part.view(tensor.shape))
