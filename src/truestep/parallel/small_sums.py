"""All-reducing a step's scalars, such as its loss, and broadcasting small buffers with them."""

import torch
from torch import Tensor

from truestep._support.floats import to_widest_float
from truestep.parallel.buckets import BucketReducer
from truestep.parallel.ranks import Ranks
from truestep.state.buffers import Buffers


def sum_with_buffers(
    ranks: Ranks, values: list[Tensor], buffers: Buffers, leader: int
) -> list[Tensor]:
    """Return `values` summed over the ranks, and broadcast the small buffers of rank `leader`.

    One all-reduce does both: the other ranks send zeros in place of their buffers.
    """
    flats = buffers.small_to_share()
    held = list(map(_exact_in_fp32, flats))
    local = torch.cat([to_widest_float(value).reshape(-1) for value in values])
    sent = torch.cat([local, *held]) if held else local
    if ranks.rank != leader:
        sent[len(local) :] = 0
    ranks.sum_(sent)
    summed, *parts = sent.split([len(local), *map(len, held)])
    for buffer, part in zip(held, parts, strict=True):
        buffer.copy_(part)
    buffers.take_shared(flats)
    sums = summed.split([value.numel() for value in values])
    return [total.view(value.shape) for total, value in zip(sums, values, strict=True)]


class SumsAmongGradients:
    """Sums a step's scalars over the ranks, in the all-reduce of DDP's last bucket of gradients.

    The same all-reduce broadcasts small buffers, such as BatchNorm's statistics. It is in fp32, yet
    nothing is rounded: a value of another dtype is sent as one float for each byte, at positions
    where the other ranks send zeros.
    """

    def __init__(self, ranks: Ranks, buckets: BucketReducer) -> None:
        self._ranks, self._buckets = ranks, buckets
        self._sizes: list[int] = []
        self._room: Tensor | None = None

    def __call__(
        self, values: Tensor, flags: list[bool], buffers: Buffers, leader: int
    ) -> tuple[Tensor, Tensor]:
        """Return `values` summed over the ranks, and for each flag how many ranks have set it.

        All ranks also get the small buffers of rank `leader`.
        """
        ranks, flats = self._ranks, buffers.small_to_share()
        held = list(map(_exact_in_fp32, flats))
        self._clear([ranks.size * values.nbytes, len(flags), *map(len, held)])
        self._local_row.copy_(values.view(torch.uint8))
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
        """Zero the buffer to all-reduce, and split it into views of the lengths `sizes`.

        The first has a row for each rank's values, the second the flags, and the rest the buffers.
        """
        room = self._buckets.room(sum(sizes)).zero_()
        if room is not self._room or sizes != self._sizes:
            self._room, self._sizes = room, sizes
            table, self._flags, *self._places = room.split(sizes)
            self._table = table.view(self._ranks.size, -1)
            self._local_row = self._table[self._ranks.rank]


def _exact_in_fp32(flat: Tensor) -> Tensor:
    """Return an fp32 tensor as it is, and any other as its bytes, which fp32 holds exactly."""
    return flat if flat.dtype == torch.float32 else flat.view(torch.uint8)
