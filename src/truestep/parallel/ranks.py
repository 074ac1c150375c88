"""The processes of a run, and what they tell each other outside the backward pass."""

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

from truestep._support import launcher, private
from truestep._support.tensors import to_device
from truestep.devices import Device
from truestep.errors import InputError
from truestep.parallel.joining import join, new_host_group, shared_group, shared_subgroup

T = TypeVar("T")


@dataclasses.dataclass(slots=True)
class RankStatus:
    """What a rank tells the others before a step. The defaults are those of an idle rank.

    Attributes:
        batches, samples: How many it has.
        last: Whether its epoch ends with this step.
        stop, exit_code: Whether a callback has asked it to stop, or a signal to exit.
        tuned_format, casts_natively: Whether its network still works in the tuned memory format,
            and under native casting.
        is_cut: Whether a batch of its data has been cut into smaller ones.
        has_names: Whether its passes bring named terms or figures.
        numbers: Its counts of batches and items, as many on every rank.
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
        end = len(_FIXED_FIELDS)
        return cls(*row[:end], numbers=row[end:])  # type: ignore[arg-type,misc]


_FIXED_FIELDS = [field.name for field in dataclasses.fields(RankStatus)][:-1]
_fixed_fields = operator.attrgetter(*_FIXED_FIELDS)


class Ranks:
    """One process, or all those that `torchrun` or `srun` started.

    Attributes:
        peers: The ranks that work on the same batches as this one, each with a part of the split
            layers. Where none are split, this rank alone.
        data: The ranks that have other batches: one of each group of peers.
    """

    def __init__(self, device: Device, timeout_seconds: float) -> None:
        self.device = device
        self.timeout = datetime.timedelta(seconds=timeout_seconds)
        join(device, self.timeout)
        self.rank, self.size = 0, 1
        if dist.is_initialized():
            self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self._host: Any = None
        if self.size > 1 and "gloo" not in dist.get_backend():
            self._host = shared_group("status", self.timeout, on_host=True)
        self._group: Any = None
        self.data, self.peers = self, copy.copy(self)
        self.peers.rank, self.peers.size = 0, 1

    def form_peers(self, size: int) -> None:
        """Have that many neighbouring ranks work on the same batches."""
        grid = np.arange(self.size).reshape(-1, size)
        self.data, self.peers = self._among(grid.T.tolist()), self._among(grid.tolist())

    def _among(self, members: list[list[int]]) -> "Ranks":
        some = copy.copy(self)
        (own,) = (each for each in members if self.rank in each)
        some.rank, some.size = own.index(self.rank), len(own)
        if 1 < some.size < self.size:
            some._group = shared_subgroup(members, self.timeout, None)
            some._host = shared_subgroup(members, self.timeout, self._host and "gloo")
        return some

    def by_data_rank(self, by_rank: list[T]) -> list[T]:
        """Of a value from every rank, one for each group of peers."""
        return by_rank[:: self.peers.size] if self.peers.size > 1 else by_rank

    def exchange_status(self, status: RankStatus) -> list[RankStatus]:
        """Every rank's status, in one small collective."""
        if self.size == 1:
            return [status]
        return list(map(RankStatus.of, self.start_gather(status.as_numbers())()))

    def start_gather(self, numbers: Sequence[float]) -> Callable[[], list[list[float]]]:
        """Send as many numbers as every other rank. The result waits for them all, by rank."""
        copies = torch.from_numpy(np.array([list(map(float, numbers))] * self.size))
        table = torch.empty_like(copies)
        # One round of messages. gloo's `all_gather` takes a round for each rank.
        work: Any = dist.all_to_all_single(table, copies, group=self._host, async_op=True)

        def arrival() -> list[list[float]]:
            work.wait()
            return table.tolist()

        return arrival

    def share(self, value: Any, source: int) -> Any:
        """The value that rank `source` gives."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, group=self._host, group_src=source)
        return box[0]

    def gather(self, value: Any, group: Any = None) -> list[Any]:
        if self.size == 1:
            return [value]
        values = [None] * self.size
        dist.all_gather_object(values, value, group=group or self._host)
        return values

    @contextlib.contextmanager
    def separate_gather(self) -> Iterator[Callable[[Any], list[Any]]]:
        """A `gather` on a group of its own, as collectives from another thread need."""
        group = new_host_group(self.timeout) if self.size > 1 else None
        try:
            yield functools.partial(self.gather, group=group)
        finally:
            if group is not None:
                dist.destroy_process_group(group)

    def sum_(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.all_reduce(tensor, group=self._host if tensor.is_cpu else self._group)

    def broadcast_(self, tensors: Sequence[Tensor], source: int = 0) -> None:
        """Give every rank the values of that one."""
        for tensor in (t for t in tensors if self.size > 1 and not t.is_meta):
            dense = tensor.detach().contiguous()
            if not dense.is_cpu:  # After `network.cuda()`, every rank's weights are on GPU 0.
                dense = dense.to(self.device.location)
            group = self._host if dense.is_cpu else self._group
            dist.broadcast(dense.view(-1).view(torch.uint8), group=group, group_src=source)
            if dense.data_ptr() != tensor.data_ptr() and 0 not in tensor.stride():
                tensor.detach().copy_(dense)

    def fillers(self, batches: Sequence[Any], counts: Sequence[int], equal: bool) -> list[Any]:
        """The weightless batches that give this rank one pass, or as many as any other has.

        `counts` says how many batches each rank has. One without any is sent another's.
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
        """Refuse, on every rank and by name, facts in which the ranks differ."""
        first, *others = self.gather(facts)
        for rank, theirs in enumerate(others, 1):
            for name in first | theirs:
                if first.get(name) != theirs.get(name):
                    raise InputError(
                        f"The ranks differ in their {what}: {name} is {first.get(name)!r} on "
                        f"rank 0 and {theirs.get(name)!r} on rank {rank}. {repair}"
                    )

    @contextlib.contextmanager
    def sharing_failures(self) -> Iterator[None]:
        """Give a rank whose collective broke the cause: the error that another rank met first."""
        if self.size == 1:
            yield
            return
        try:
            yield
        except SystemExit as ending:
            if not (isinstance(ending.code, int) and ending.code > 128):  # All leave on a signal.
                launcher.note_failure()
            raise
        except Exception as error:
            launcher.note_failure()
            mine = f"Rank {self.rank} failed with {type(error).__name__}: {error}"
            lost_peer = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
            first = mine
            with contextlib.suppress(dist.DistError):  # The store may have died with its rank.
                store = private.default_store()
                if not lost_peer:
                    store.set("failure", mine)
                elif store.check(["failure"]):
                    first = store.get("failure").decode()
            if first != mine:
                raise RuntimeError(first) from error
            if lost_peer:
                error.add_note(f"Another rank has died, or was silent for {self.timeout}.")
            raise
