"""An epoch's order of samples, and its division into steps. Both follow from (seed, epoch)."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
)

from truestep.data.feed import Deal, announce_epoch, spread
from truestep.errors import InputError
from truestep.randomness import preserved

MOST_UNSIZED = 50_000_000
"""A sampler without a length that goes on beyond this is taken to be endless."""


class Order:
    def __init__(self, loader: DataLoader[Any], deal: Deal) -> None:
        self._deal, self._dataset = deal, loader.dataset
        batches = loader.batch_sampler
        self._sampler: Any = loader.sampler if batches is None else batches
        self.batch_size: int | None = 1 if batches is None else None
        """None for a batch sampler of the user's, which makes batches of any size."""
        self.drop_last = deal.training and bool(getattr(batches, "drop_last", False))
        if type(batches) is BatchSampler:
            self._sampler, self.batch_size = batches.sampler, batches.batch_size
        self._shuffles = _shuffles(self._sampler)

    def draw(self, epoch: int) -> "Epoch":
        if self._shuffles is None:
            return self._ask_sampler(epoch)
        length = len(getattr(self._sampler, "data_source", self._dataset))  # type: ignore[arg-type]
        if not (self._shuffles and self._deal.training):
            return Epoch(self, self._deal, torch.arange(length))
        generator = torch.Generator().manual_seed(self._deal.seeds("order", epoch)[0])
        return Epoch(self, self._deal, torch.randperm(length, generator=generator))

    def _ask_sampler(self, epoch: int) -> "Epoch":
        samplers = [self._sampler, getattr(self._sampler, "sampler", None)]
        seeds = self._deal.seeds("order", epoch)
        with preserved(torch.device("cpu")):
            seeds.apply(0)
            announce_epoch(epoch, *samplers)
            for sampler in samplers:
                if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                    generator.manual_seed(seeds[1])
            sized = hasattr(self._sampler, "__len__")
            items = list(itertools.islice(self._sampler, None if sized else MOST_UNSIZED))
        if not sized and len(items) == MOST_UNSIZED:
            raise InputError(
                f"The sampler {type(self._sampler).__name__} has no length and does not end. "
                "Make it yield one epoch, and train with epochs=None and max_steps."
            )
        if self.batch_size is not None:
            return Epoch(self, self._deal, items)
        ends = list(itertools.accumulate(len(batch) for batch in items if len(batch)))
        return Epoch(self, self._deal, [key for batch in items for key in batch], ends)


class Epoch:
    """The keys of an epoch's samples. A sample's place is its position among them."""

    def __init__(self, order: Order, deal: Deal, keys: Any, ends: list[int] | None = None) -> None:
        self.keys, self._order, self._deal, self._ends = keys, order, deal, ends

    def count_steps(self, start: int = 0) -> int:
        if self._ends is not None:
            units, per_step = len(self._ends) - bisect.bisect(self._ends, start), self._deal.batches
        else:
            assert self._order.batch_size is not None
            units, per_step = len(self.keys) - start, self._order.batch_size * self._deal.batches
        return units // per_step if self._order.drop_last else -(-units // per_step)

    def steps(self, start: int) -> Iterator[Sequence[range]]:
        """For each step from that place on, the places of all its batches."""
        per_step, size = self._deal.batches, self._order.batch_size
        first = bisect.bisect(self._ends or [], start)
        for step in range(self.count_steps(start)):
            if self._ends is not None:
                ends = self._ends[first + step * per_step : first + (step + 1) * per_step]
                batches = [range(a, b) for a, b in itertools.pairwise([start, *ends])]
            else:
                assert size is not None
                batches = spread(start, min(start + size * per_step, len(self.keys)), size)
            yield batches
            start = batches[-1].stop


def _shuffles(sampler: Any) -> bool | None:
    """Whether a sampler that gives each sample once shuffles them. None for any other."""
    kind = type(sampler)
    if kind is DistributedSampler:
        return sampler.shuffle  # Its shares are padded with duplicates; ours are not.
    if kind is RandomSampler and not sampler.replacement:
        return True if len(sampler) == len(sampler.data_source) else None
    return False if kind is SequentialSampler else None
