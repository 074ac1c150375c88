"""Working out which part of a DTensor each rank holds."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from truestep._support.private import is_sharded

Box = tuple[slice, ...]
"""A part of a tensor: a start and a stop in each dimension."""


class Indexable(Protocol):
    """A tensor, or a saved tensor of which only the part that is indexed gets read."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, box: Box, /) -> Tensor: ...


class Cut(NamedTuple):
    """One division of a tensor among ranks, as by `torch.chunk(parts, dim)`.

    Rank r gets the part with the index `r // rank_step % parts`.
    """

    dim: int
    parts: int
    rank_step: int


def cuts_of(tensor: Any) -> list[Cut]:
    """Return how a DTensor is divided among ranks: a `Cut` for each mesh dimension that shards it.

    They are in the order in which they apply. The list is empty for any other value.
    """
    if not is_sharded(tensor):
        return []
    ranks, cuts = tensor.device_mesh.mesh, []
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim") and ranks.shape[axis] > 1:
            step = int(ranks.diff(dim=axis).flatten()[0])
            # Where a layer was split first, `fully_shard` marks its cut with a split factor.
            is_later = hasattr(placement, "split_factor")
            cuts.append((is_later, Cut(placement.dim, ranks.shape[axis], step)))
    return [cut for _, cut in sorted(cuts, key=lambda each: each[0])]


def by_mesh(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group the tensors by device mesh, since one multi-tensor call can't mix meshes.

    Plain tensors form one group.
    """
    lists: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(lists.values())


def count_parts(tensor: Tensor) -> int:
    """Return the number of different parts into which the tensor is sharded, or 1 if it is not."""
    return math.prod(cut.parts for cut in cuts_of(tensor))


def box_of(rank: int, shape: Sequence[int], cuts: Sequence[Cut]) -> Box:
    """Return the slices that select the part which `rank` holds of a tensor with this shape."""
    box = [slice(0, size) for size in shape]
    for dim, parts, rank_step in cuts:
        start, stop = box[dim].start, box[dim].stop
        length = -(-(stop - start) // parts)
        first = min(start + rank // rank_step % parts * length, stop)
        box[dim] = slice(first, min(first + length, stop))
    return tuple(box)


def first_holder(rank: int, cuts: Sequence[Cut]) -> int:
    """Return the lowest rank that holds the same shard as `rank`, of a tensor sharded by `cuts`."""
    return sum(rank // cut.rank_step % cut.parts * cut.rank_step for cut in cuts)


def first_holders(cuts: Sequence[Cut]) -> Iterator[int]:
    """Yield, for each distinct shard of a tensor split by `cuts`, the lowest rank that has it."""
    steps = (range(0, cut.parts * cut.rank_step, cut.rank_step) for cut in cuts)
    return map(sum, itertools.product(*steps))


def whole(value: Any) -> Any:
    """Return the full tensor of a DTensor or of saved shards, and any other value as it is.

    For a DTensor this is a collective, which every rank must call.
    """
    if len(cuts_of(value)) > 1:  # Two calls, since PyTorch warns if one needs two collectives.
        from torch.distributed.tensor import Replicate

        *over_groups, last = value.placements
        value = value.redistribute(placements=[*(Replicate() for _ in over_groups), last])
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def local_part(value: Indexable, like: Tensor) -> Tensor:
    """Return the part of the full tensor `value` that matches this rank's shard of `like`."""
    rank = dist.get_rank() if is_sharded(like) else 0
    return value[box_of(rank, like.shape, cuts_of(like))]


def distributed_like(value: Indexable, like: Any) -> Any:
    """Return a copy of the full tensor `value` as a DTensor on the mesh of `like`.

    If the two have one shape, it is sharded as `like` is. Otherwise it is replicated.
    """
    from torch.distributed.tensor import DTensor, Replicate

    if value.shape == like.shape:
        part, placements = local_part(value, like), like.placements
    else:
        part, placements = whole(value), [Replicate()] * like.device_mesh.ndim
    return DTensor.from_local(
        part.to(like.device, copy=True, memory_format=torch.contiguous_format),
        like.device_mesh,
        placements,
        shape=value.shape,
        stride=torch.empty(value.shape, device="meta").stride(),
    )
