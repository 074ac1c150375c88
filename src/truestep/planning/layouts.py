"""The ways in which ranks can share a step."""

import dataclasses
from collections.abc import Iterator

from truestep.parallel.choice import Strategy
from truestep.parallel.data_parallel import DataParallel
from truestep.parallel.sharded import Sharded
from truestep.parallel.tensor_parallel import TensorParallel


@dataclasses.dataclass(frozen=True)
class Division:
    """How the ranks are grouped. The product of the fields is their number.

    Attributes:
        split: Over how many neighbouring ranks the layers are split. These share their batches.
        shards: Over how many such groups the state is sharded.
        replicas: How many copies of the state there are.
    """

    split: int
    shards: int
    replicas: int

    @property
    def data_ranks(self) -> int:
        """How many different batches are at work at once."""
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
class Layout:
    """All that a plan decides.

    Attributes:
        recomputes: Whether activations are checkpointed.
        passes: The batches of a step on each rank.
    """

    division: Division
    recomputes: bool
    passes: int
    batch_size: int

    @property
    def complexity(self) -> tuple[int, ...]:
        """A key by which the simplest sorts first. Above all, that is the user's own batch."""
        split, shards, replicas = dataclasses.astuple(self.division)
        return -self.batch_size, split, shards > 1, self.recomputes, replicas


def divisions(ranks: int, splits: list[int]) -> Iterator[Division]:
    for split in (split for split in splits if ranks % split == 0):
        for shards in divisors(ranks // split):
            yield Division(split, shards, ranks // split // shards)


def batchings(share: int, most: int, least: int) -> list[tuple[int, int]]:
    """The ways to run a rank's `share` of a step's samples, as (passes, batch size).

    The first has the largest batches that are allowed, and each next one twice the passes.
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
