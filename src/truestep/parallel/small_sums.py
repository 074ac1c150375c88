"""Summing a step's few figures over the ranks, and handing out one rank's buffers with them."""

from collections.abc import Callable

import torch
from torch import Tensor

from truestep.model.buffer_copies import BufferGroup
from truestep.model.buffers import Buffers
from truestep.parallel.ranks import Ranks


def sum_with_buffers(
    ranks: Ranks, values: list[Tensor], buffers: Buffers, leader: int
) -> list[Tensor]:
    """Sum `values` over the ranks. The same collective hands everyone the leader's buffers."""
    groups = _small_groups(buffers)
    mine = torch.cat([value.double().reshape(-1) for value in values])
    sent = torch.cat([mine, *(group.after for group in groups)]) if groups else mine
    if ranks.rank != leader:
        sent[len(mine) :] = 0
    ranks.sum_(sent)
    summed, *parts = sent.split([len(mine), *(len(group.after) for group in groups)])
    for group, part in zip(groups, parts, strict=True):
        group.after.copy_(part)
    sums = summed.split([value.numel() for value in values])
    return [total.view(value.shape) for total, value in zip(sums, values, strict=True)]


def sum_through_fp32(
    ranks: Ranks,
    add_up: Callable[[Tensor], Tensor],
    values: Tensor,
    flags: Tensor,
    buffers: Buffers,
    leader: int,
) -> tuple[Tensor, Tensor]:
    """The same for fp64 `values` and for `flags` of 0 or 1, where `add_up` can sum only fp32.

    So they can travel among gradients. Nothing is rounded: what is not fp32 goes as its bytes, in
    places where every other rank puts zeros.
    """
    groups = _small_groups(buffers)
    held = [
        g.after if g.after.dtype == torch.float32 else g.after.view(torch.uint8) for g in groups
    ]
    sizes = [ranks.size * values.nbytes, len(flags), *map(len, held)]
    sent = values.new_zeros(sum(sizes), dtype=torch.float32)
    table, own_flags, *places = sent.split(sizes)
    table.view(ranks.size, -1)[ranks.rank] = values.view(torch.uint8)
    own_flags.copy_(flags)
    for place, buffer in zip(places, held, strict=True) if ranks.rank == leader else ():
        place.copy_(buffer)

    table, summed_flags, *places = add_up(sent).split(sizes)
    for place, buffer in zip(places, held, strict=True):
        buffer.copy_(place)
    return table.to(torch.uint8).view(torch.float64).view(ranks.size, -1).sum(0), summed_flags


def _small_groups(buffers: Buffers) -> list[BufferGroup]:
    return [group for group in buffers.groups if not group.large and not group.after.is_complex()]
