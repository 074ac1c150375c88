"""An epoch's order of samples, and its division into steps. Both follow from (seed, epoch)."""

import bisect
import itertools
from collections.abc import Iterator, Sequence, Sized
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from truestep.data.source import ShardSpec, set_epoch_of, spread, steps_in
from truestep.devices.randomness import preserved

CHUNK = 1024
"""How many items are asked at a time of a sampler without a length, which may be endless."""


class SampleOrder:
    """Draws each epoch's order from a loader's sampler.

    Attributes:
        batch_size: None for a batch sampler of the user's, which makes batches of any size.
    """

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec) -> None:
        self.spec, self._dataset = spec, loader.dataset
        batches = loader.batch_sampler
        self._sampler: Any = loader.sampler if batches is None else batches
        self.batch_size: int | None = 1 if batches is None else None
        self.drop_last = spec.training and bool(getattr(batches, "drop_last", False))
        if type(batches) is BatchSampler:
            self._sampler, self.batch_size = batches.sampler, batches.batch_size
        self._samplers = [self._sampler, getattr(self._sampler, "sampler", None)]
        self._shuffles = _shuffles(self._sampler, spec.ranks)
        self.is_sized = isinstance(self._sampler, Sized)

    @property
    def is_random(self) -> bool:
        return self._shuffles is True or isinstance(
            self._sampler, RandomSampler | WeightedRandomSampler | SubsetRandomSampler
        )

    def _length(self) -> int:
        """Of the sampler: in samples, or for a batch sampler in batches."""
        if self._shuffles is not None:
            return len(getattr(self._sampler, "data_source", self._dataset))  # type: ignore[arg-type]
        return len(self._sampler)

    def count_steps(self, epoch: int) -> int | None:
        set_epoch_of(self._samplers, epoch)
        per_step = (self.batch_size or 1) * self.spec.batches
        return steps_in(self._length(), per_step, self.drop_last) if self.is_sized else None

    def draw(self, epoch: int) -> "EpochOrder":
        if self._shuffles is None:
            return EpochOrder(self, [], self._ask_sampler(epoch, None if self.is_sized else CHUNK))
        length = self._length()
        if not (self._shuffles and self.spec.training):
            return EpochOrder(self, torch.arange(length))
        generator = torch.Generator().manual_seed(self.spec.seeds("order", epoch)[0])
        return EpochOrder(self, torch.randperm(length, generator=generator))

    def _ask_sampler(self, epoch: int, chunk: int | None) -> Iterator[list[Any]]:
        seeds, items = self.spec.seeds("order", epoch), None
        set_epoch_of(self._samplers, epoch)
        for sampler in self._samplers:
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seeds[-1])
        for number in itertools.count():
            with preserved():
                seeds.apply(number)
                items = iter(self._sampler) if items is None else items
                drawn = list(itertools.islice(items, chunk))
            yield drawn
            if chunk is None or len(drawn) < chunk:
                return


class EpochOrder:
    """The keys of an epoch's samples. A sample's place is its position among them.

    Attributes:
        length: How many there are, or None for a sampler without a length.
    """

    def __init__(
        self, order: SampleOrder, keys: Any, chunks: Iterator[list[Any]] | None = None
    ) -> None:
        self.keys, self._order, self._chunks = keys, order, chunks or iter(())
        self._ends: list[int] = []
        self._read_more()
        self.length = len(self.keys) if order.is_sized else None

    def _read_more(self) -> bool:
        chunk = next(self._chunks, None)
        for item in chunk or ():
            if self._order.batch_size is not None:
                self.keys.append(item)
            elif len(item):
                self.keys.extend(item)
                self._ends.append(len(self.keys))
        return chunk is not None

    def steps(self, start: int) -> Iterator[Sequence[range]]:
        """For each step from that place on, the places of all its batches."""
        while True:
            batches, full = self._step(start)
            if not full and self._read_more():
                continue
            if not batches or (self._order.drop_last and not full):
                return
            yield batches
            start = batches[-1].stop

    def _step(self, start: int) -> tuple[list[range], bool]:
        per_step, size = self._order.spec.batches, self._order.batch_size
        if size is not None:
            end, known = start + size * per_step, self.length or len(self.keys)
            if end <= known:
                return [range(first, first + size) for first in range(start, end, size)], True
            return spread(start, max(known, start), size), False
        first = bisect.bisect(self._ends, start)
        ends = self._ends[first : first + per_step]
        return [range(a, b) for a, b in itertools.pairwise([start, *ends])], len(ends) == per_step


def _shuffles(sampler: Any, ranks: int) -> bool | None:
    """Whether a sampler that gives each sample once shuffles them. None for any other."""
    kind = type(sampler)
    if kind is DistributedSampler and sampler.num_replicas == ranks:
        return sampler.shuffle  # Its shares are padded with duplicates; ours are not.
    if kind is RandomSampler and not sampler.replacement:
        return True if len(sampler) == len(sampler.data_source) else None
    return False if kind is SequentialSampler else None
