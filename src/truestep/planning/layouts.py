"""The layouts that the planner compares, which are the ways in which ranks can share a step."""

import dataclasses
from collections.abc import Iterator

from truestep.parallel.choice import Strategy
from truestep.parallel.data_parallel import DataParallel
from truestep.parallel.sharded import Sharded
from truestep.parallel.tensor_parallel import TensorParallel


@dataclasses.dataclass(frozen=True)
class Division:
    """A mix of tensor parallelism, sharding and replication, as the number of ranks along each.

    The product of the three fields is the number of ranks.

    Attributes:
        split: The number of consecutive ranks over which layers are split. They share their
            batches.
        shards: The number of such groups over which the state is sharded.
        replicas: The number of full copies of the state.
    """

    split: int
    shards: int
    replicas: int

    @property
    def data_ranks(self) -> int:
        """The number of different batches that are processed at the same time."""
        return self.shards * self.replicas

    @property
    def strategy(self) -> Strategy:
        sharded = Sharded(replicas=self.replicas) if self.shards > 1 else None
        return (
            TensorParallel(self.split, data=sharded)
            if self.split > 1
            else sharded or DataParallel()
        )

    def __str__(self) -> str:
        sharded = f"Sharded({f'replicas={self.replicas}' if self.replicas > 1 else ''})"
        if self.split > 1:
            return f"TensorParallel({self.split}{f', data={sharded}' if self.shards > 1 else ''})"
        return sharded if self.shards > 1 else "DataParallel()"


@dataclasses.dataclass(frozen=True)
class StepLayout:
    """Everything that a plan decides about how the ranks run a step.

    Attributes:
        division: How the ranks are grouped.
        recomputes: Whether activations are checkpointed.
        passes: The number of batches that each rank runs in a step.
        batch_size: The number of samples in each of those batches.
    """

    division: Division
    recomputes: bool
    passes: int
    batch_size: int

    @property
    def complexity(self) -> tuple[int, ...]:
        """A sort key that puts simple layouts first. Keeping the user's batch size counts most."""
        split, shards, replicas = dataclasses.astuple(self.division)
        return -self.batch_size, split, shards > 1, self.recomputes, replicas


def divisions(ranks: int, splits: list[int]) -> Iterator[Division]:
    """Yield every `Division` of `ranks` ranks whose tensor-parallel size is among `splits`."""
    for split in (split for split in splits if ranks % split == 0):
        for shards in divisors(ranks // split):
            yield Division(split, shards, ranks // split // shards)


def batchings(share: int, most: int, least: int) -> list[tuple[int, int]]:
    """Return the ways to run a rank's `share` of a step's samples, as (batch count, batch size).

    The first way has batches of up to `most` samples. Each further way halves the batch size, for
    as long as it is at least `least`.
    """
    passes, found = -(-share // most), list[tuple[int, int]]()
    size = min(most, share)
    while size >= least or not found:
        found.append((passes, size))
        if size == 1:
            break
        size = -(-size // 2)
        passes = -(-share // size)
    return found


def divisors(number: int) -> list[int]:
    return [each for each in range(1, number + 1) if number % each == 0]
