"""Summing a step's few figures over the ranks, and handing out one rank's buffers with them."""

import torch
from torch import Tensor

from truestep._support.floats import to_widest_float
from truestep.parallel.buckets import BucketReducer
from truestep.parallel.ranks import Ranks
from truestep.state.buffers import Buffers


def sum_with_buffers(
    ranks: Ranks, values: list[Tensor], buffers: Buffers, leader: int
) -> list[Tensor]:
    """Sum `values` over the ranks. The same collective hands everyone the leader's buffers."""
    flats = buffers.small_to_share()
    held = list(map(_exact_in_fp32, flats))
    mine = torch.cat([to_widest_float(value).reshape(-1) for value in values])
    sent = torch.cat([mine, *held]) if held else mine
    if ranks.rank != leader:
        sent[len(mine) :] = 0
    ranks.sum_(sent)
    summed, *parts = sent.split([len(mine), *map(len, held)])
    for buffer, part in zip(held, parts, strict=True):
        buffer.copy_(part)
    buffers.take_shared(flats)
    sums = summed.split([value.numel() for value in values])
    return [total.view(value.shape) for total, value in zip(sums, values, strict=True)]


class SumsAmongGradients:
    """Does the same in the last bucket of gradients, which can only be summed in fp32.

    Nothing is rounded: what is not fp32 goes as its bytes, in places where other ranks put zeros.
    """

    def __init__(self, ranks: Ranks, buckets: BucketReducer) -> None:
        self._ranks, self._buckets = ranks, buckets
        self._sizes: list[int] = []
        self._room: Tensor | None = None

    def __call__(
        self, values: Tensor, flags: list[bool], buffers: Buffers, leader: int
    ) -> tuple[Tensor, Tensor]:
        """The sum of the ranks' `values`, and for each flag how many ranks have set it."""
        ranks, flats = self._ranks, buffers.small_to_share()
        held = list(map(_exact_in_fp32, flats))
        self._clear([ranks.size * values.nbytes, len(flags), *map(len, held)])
        self._own_row.copy_(values.view(torch.uint8))
        if any(flags):
            self._flags.copy_(torch.tensor(flags), non_blocking=True)
        for place, buffer in zip(self._places, held, strict=True) if ranks.rank == leader else ():
            place.copy_(buffer)

        self._buckets.finish()
        for place, buffer in zip(self._places, held, strict=True):
            buffer.copy_(place)
        buffers.take_shared(flats)
        return self._table.to(torch.uint8).view(values.dtype).sum(0), self._flags

    def _clear(self, sizes: list[int]) -> None:
        room = self._buckets.room(sum(sizes)).zero_()
        if room is not self._room or sizes != self._sizes:
            self._room, self._sizes = room, sizes
            table, self._flags, *self._places = room.split(sizes)
            self._table = table.view(self._ranks.size, -1)
            self._own_row = self._table[self._ranks.rank]


def _exact_in_fp32(flat: Tensor) -> Tensor:
    """The tensor itself, or else a view of its bytes."""
    return flat if flat.dtype == torch.float32 else flat.view(torch.uint8)
