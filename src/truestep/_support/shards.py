"""Which part of a DTensor each rank holds."""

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
    """A tensor, or something that reads a part of one when it is asked for."""

    @property
    def shape(self) -> torch.Size: ...

    def __getitem__(self, box: Box, /) -> Tensor: ...


class Cut(NamedTuple):
    """`torch.chunk(parts, dim)`, of which rank r gets part `r // rank_step % parts`."""

    dim: int
    parts: int
    rank_step: int


def cuts_of(tensor: Any) -> list[Cut]:
    """In the order in which they are made. There are none in a tensor that every rank has."""
    if not is_sharded(tensor):
        return []
    ranks, cuts = tensor.device_mesh.mesh, []
    for axis, placement in enumerate(tensor.placements):
        if hasattr(placement, "dim") and ranks.shape[axis] > 1:
            step = int(ranks.diff(dim=axis).flatten()[0])
            # Where a layer was split first, `fully_shard` marks its own cut with a factor.
            is_later = hasattr(placement, "split_factor")
            cuts.append((is_later, Cut(placement.dim, ranks.shape[axis], step)))
    return [cut for _, cut in sorted(cuts, key=lambda each: each[0])]


def by_mesh(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """The lists that one multi-tensor call can take: DTensors on one mesh, or no DTensors."""
    lists: dict[Any, list[Tensor]] = {}
    for tensor in tensors:
        lists.setdefault(getattr(tensor, "device_mesh", None), []).append(tensor)
    return list(lists.values())


def count_parts(tensor: Tensor) -> int:
    return math.prod(cut.parts for cut in cuts_of(tensor))


def box_of(rank: int, shape: Sequence[int], cuts: Sequence[Cut]) -> Box:
    box = [slice(0, size) for size in shape]
    for dim, parts, rank_step in cuts:
        start, stop = box[dim].start, box[dim].stop
        length = -(-(stop - start) // parts)
        first = min(start + rank // rank_step % parts * length, stop)
        box[dim] = slice(first, min(first + length, stop))
    return tuple(box)


def first_holder(rank: int, cuts: Sequence[Cut]) -> int:
    """The lowest rank that has the same part as this one."""
    return sum(rank // cut.rank_step % cut.parts * cut.rank_step for cut in cuts)


def first_holders(cuts: Sequence[Cut]) -> Iterator[int]:
    """One rank for each part."""
    steps = (range(0, cut.parts * cut.rank_step, cut.rank_step) for cut in cuts)
    return map(sum, itertools.product(*steps))


def whole(value: Any) -> Any:
    """All of a tensor that is in parts, live or saved. For a DTensor, every rank must call it."""
    if len(cuts_of(value)) > 1:  # In two steps, since PyTorch logs a warning if it must take two.
        from torch.distributed.tensor import Replicate

        *over_groups, last = value.placements
        value = value.redistribute(placements=[*(Replicate() for _ in over_groups), last])
    return value.full_tensor() if hasattr(value, "full_tensor") else value


def own_part(value: Indexable, like: Tensor) -> Tensor:
    """That part of `value` which this rank holds of `like`."""
    rank = dist.get_rank() if is_sharded(like) else 0
    return value[box_of(rank, like.shape, cuts_of(like))]


def distributed_like(value: Indexable, like: Any) -> Any:
    """A copy of this rank's part of `value`, as a DTensor on the ranks of `like`.

    It is cut as `like` is if they have one shape. Otherwise every rank has all of it.
    """
    from torch.distributed.tensor import DTensor, Replicate

    if value.shape == like.shape:
        part, placements = own_part(value, like), like.placements
    else:
        part, placements = whole(value), [Replicate()] * like.device_mesh.ndim
    return DTensor.from_local(
        part.to(like.device, copy=True, memory_format=torch.contiguous_format),
        like.device_mesh,
        placements,
        shape=value.shape,
        stride=torch.empty(value.shape, device="meta").stride(),
    )
