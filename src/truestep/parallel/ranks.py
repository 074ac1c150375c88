"""The processes of a run, and the collectives that they use outside the backward pass."""

import contextlib
import copy
import dataclasses
import datetime
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from truestep._support import private
from truestep._support.tensors import to_device
from truestep.devices import Device
from truestep.errors import InputError
from truestep.parallel.joining import (
    join,
    new_host_group,
    shared_group,
    shared_links,
    shared_subgroup,
)

T = TypeVar("T")


@dataclasses.dataclass(slots=True)
class RankStatus:
    """What a rank tells the others before a step. The defaults describe a rank without a batch.

    Every field travels as a float, so a flag arrives as 0 or 1.

    Attributes:
        batches: The number of batches that the rank has for the step.
        samples: The number of samples in those batches.
        last: Whether the rank's epoch ends with this step.
        stop: Whether a callback has asked to stop.
        exit_code: The exit code that a caught signal calls for, or 0.
        clock: The rank's monotonic time, in seconds.
        tuned_format: Whether the rank still uses the faster memory format, channels-last.
        casts_natively: Whether the rank still uses PyTorch's autocast, and not casting by rules.
        is_cut: Whether one of the rank's batches has been split into smaller batches.
        has_names: Whether the rank's passes have named loss terms or logged values to exchange.
        numbers: The rank's counts of batches and of the items that its loss averages over, for each
            loss that the step trains. All ranks send equally many.
    """

    batches: float = 0
    samples: float = 0
    last: float = True
    stop: float = False
    exit_code: float = 0
    clock: float = dataclasses.field(default=0.0, compare=False)
    tuned_format: float = True
    casts_natively: float = True
    is_cut: float = False
    has_names: float = False
    numbers: Sequence[Any] = ()

    def as_numbers(self) -> list[float]:
        return [*_fixed_fields(self), *self.numbers]

    @classmethod
    def of(cls, row: list[float]) -> "RankStatus":
        """Return the status that `as_numbers` has turned into `row`."""
        end = len(_FIXED_FIELDS)
        return cls(*row[:end], numbers=row[end:])  # type: ignore[arg-type,misc]


_FIXED_FIELDS = [field.name for field in dataclasses.fields(RankStatus)][:-1]
_fixed_fields = operator.attrgetter(*_FIXED_FIELDS)


class Ranks:
    """A set of the run's processes, with collectives among them. It may be a single process.

    The constructor joins the process group of all ranks that `torchrun` or `srun` started.

    Attributes:
        rank: This process's index in the set.
        size: The number of processes in the set.
        peers: The ranks that work on the same batches as this rank, each with a part of the split
            layers. If no layer is split, this rank alone.
        data: The ranks that work on different batches: one from each group of peers.
        is_reproducible: Whether results must not depend on the number of ranks. Each rank then has
            consecutive batches of a step, where the ranks otherwise take them in turns.
    """

    def __init__(self, device: Device, timeout_seconds: float, reproducible: bool = False) -> None:
        self.device, self.is_reproducible = device, reproducible
        self.timeout = datetime.timedelta(seconds=timeout_seconds)
        join(device, self.timeout)
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._host: Any = None
        if self.size > 1 and "gloo" not in dist.get_backend():
            self._host = shared_group("status", self.timeout, on_host=True)
        self._group: Any = None
        self._links = shared_links(self.gather) if self.size > 1 else None
        self._timeout_seconds = self.seconds_until_timeout()
        self.data, self.peers = self, copy.copy(self)
        self.peers.rank, self.peers.size = 0, 1

    @property
    def is_alone(self) -> bool:
        """Whether this is the only rank, and may take shortcuts that several ranks could not."""
        return self.size == 1 and not self.is_reproducible

    @property
    def rank_in_seeds(self) -> int:
        """The number that gives each rank other random numbers, or 0 in a reproducible run."""
        return 0 if self.is_reproducible else self.rank

    def form_peers(self, size: int) -> None:
        """Divide the ranks into tensor-parallel groups of `size` consecutive ranks.

        `peers` becomes this rank's group, and `data` the ranks at its position in every group.
        """
        grid = np.arange(self.size).reshape(-1, size)
        self.data, self.peers = self._among(grid.T.tolist()), self._among(grid.tolist())

    def _among(self, members: list[list[int]]) -> "Ranks":
        """Divide the ranks into the groups that `members` lists, and return this rank's group."""
        subset = copy.copy(self)
        (group_ranks,) = (each for each in members if self.rank in each)
        subset.rank, subset.size = group_ranks.index(self.rank), len(group_ranks)
        if 1 < subset.size < self.size:
            subset._links = None
            subset._group = shared_subgroup(members, self.timeout, None)
            subset._host = shared_subgroup(members, self.timeout, self._host and "gloo")
        return subset

    def by_data_rank(self, by_rank: list[T]) -> list[T]:
        """Given a value for each rank, return that of each tensor-parallel group's first rank."""
        return by_rank[:: self.peers.size] if self.peers.size > 1 else by_rank

    def exchange_status(self, status: RankStatus) -> list[RankStatus]:
        """Send this rank's status, and return every rank's, in one round of messages."""
        if self.size == 1:
            return [status]
        numbers = status.as_numbers()
        if self._links is None:
            return list(map(RankStatus.of, self.start_gather(numbers)()))
        return list(map(RankStatus.of, self._links.gather(numbers, self._timeout_seconds)))

    def start_gather(self, numbers: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Start gathering `numbers`, of which every rank must send equally many.

        The returned function waits for the exchange, and returns each rank's numbers.
        """
        copies = torch.from_numpy(np.array([list(map(float, numbers))] * self.size))
        table = torch.empty_like(copies)
        # One round of messages. gloo's `all_gather` takes a round for each rank.
        work: Any = dist.all_to_all_single(table, copies, group=self._host, async_op=True)

        def arrival() -> list[list[float]]:
            work.wait()
            return table.tolist()

        return arrival

    def share(self, value: Any, source: int) -> Any:
        """Return, on every rank, the picklable `value` that rank `source` passes."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._host, group_src=source)
        return box[0]

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        """Return the picklable `value` of each rank, in the order of the ranks."""
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=group or self._host)
        return values

    @contextlib.contextmanager
    def separate_gather(self) -> Iterator[Callable[[Any], list[Any]]]:
        """Yield a function like `gather` on a new process group, for use from another thread."""
        group = new_host_group(self.timeout) if self.size > 1 else None
        try:
            yield functools.partial(self.gather, group=group)
        finally:
            if group is not None:
                dist.destroy_process_group(group)

    def sum_(self, tensor: Tensor) -> None:
        """Sum `tensor` over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor, group=self._host if tensor.is_cpu else self._group)

    def exchange_slices(self, slices: Tensor, senders: Sequence[int]) -> Tensor:
        """Send row `r` of `slices` to rank `r`, and return the rows that arrive from `senders`.

        A rank that is not among `senders` only receives.
        """
        received = slices.new_empty(len(senders), slices.shape[1])
        is_sender = self.rank in senders
        dist.all_to_all_single(
            received.view(torch.uint8),
            slices[: self.size * is_sender].view(torch.uint8),
            [int(rank in senders) for rank in range(self.size)],
            [int(is_sender)] * self.size,
            group=self._group,
        )
        return received

    def gather_slices_(self, slices: Tensor, row: Tensor) -> None:
        """Fill `slices` with the `row` of each rank."""
        slices[self.rank] = row
        # gloo's `all_gather` would copy all rows twice more.
        works: list[Any] = [
            dist.broadcast(each.view(torch.uint8), group=self._group, group_src=rank, async_op=True)
            for rank, each in enumerate(slices)
        ]
        for work in works:
            work.wait()

    def broadcast_(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Overwrite the tensors with their values on rank `source`, except those on `meta`."""
        for tensor in (t for t in tensors if self.size > 1 and not t.is_meta):
            dense = tensor.detach().contiguous()
            if not dense.is_cpu:  # After `network.cuda()`, every rank's weights are on GPU 0.
                dense = dense.to(self.device.location)
            group = self._host if dense.is_cpu else self._group
            dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=source)
            if dense.data_ptr() != tensor.data_ptr() and 0 not in tensor.stride():
                tensor.detach().copy_(dense)

    def fillers(self, batches: Sequence[Any], counts: Sequence[int], equal: bool) -> list[Any]:
        """Return the extra batches that this rank must run to join the other ranks' collectives.

        Such a batch has no weight in the loss. It repeats the rank's first batch, or another rank's
        if this rank has none. Every rank must call this.

        Args:
            counts: The number of batches on each rank.
            equal: Whether every rank needs as many passes as the busiest, and not only one pass.
        """
        if not any(counts):
            return []
        filler = batches[0] if batches else None
        if not all(counts):
            leader = next(rank for rank, count in enumerate(counts) if count)
            sent = to_device(filler, torch.device("cpu")) if self.rank == leader else None
            received = self.share(sent, leader)
            filler = batches[0] if batches else to_device(received, self.device.location)
        return [filler] * max((max(counts) if equal else 1) - len(batches), 0)

    def require_same(self, what: str, facts: dict[str, Any], repair: str) -> None:
        """Raise an `InputError` on every rank, naming the first of `facts` in which ranks differ.

        `what` names the subject of the facts in the message, and `repair` is its last sentence.
        """
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"The ranks differ in their {what}: {name} is {first.get(name)!r} on "
                        f"rank 0 and {theirs.get(name)!r} on rank {rank}. {repair}"
                    )

    def seconds_until_timeout(self) -> float:
        """Return how long a collective may wait. A script's own group may have another timeout."""
        own = private.group_timeout(self.device.location) if self.size > 1 else None
        if own is None:
            return self.timeout.total_seconds()
        return (own if self._host is None else min(own, self.timeout)).total_seconds()
