"""An epoch's order of samples, and its division into steps. Both follow from (seed, epoch)."""

import base64
import bisect
import collections
import copy
import itertools
import math
from collections.abc import Iterator, Sequence, Sized
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from truestep.data.epochs import STATELESS_SAMPLERS
from truestep.data.interleaving import ENDLESS
from truestep.data.source import ShardSpec, spread, steps_in
from truestep.devices.randomness import Seeds, preserved

CHUNK = 1024
"""How many items to take at a time from a sampler without a length, which may be endless."""


class Division(NamedTuple):
    """The rule by which an epoch's samples are divided into steps and batches.

    Attributes:
        batch_size: The loader's batch size. None for a custom batch sampler, whose batches have any
            size.
        batches: How many batches a full step has, over all ranks. With `samples`, it has a multiple
            of this number.
        drop_last: Whether to drop a last step that is not full.
        samples: The option `samples_per_step`, if it is set.
    """

    batch_size: int | None
    batches: int
    drop_last: bool
    samples: int | None = None

    @property
    def step_size(self) -> int | None:
        """The number of samples in a full step, or None if a batch sampler decides that."""
        return self.samples or (self.batch_size and self.batch_size * self.batches)


class SampleOrder:
    """A wrapper of a loader's sampler, which draws each epoch's order from the trainer's seed."""

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec) -> None:
        self.spec, self._dataset = spec, loader.dataset
        batches = loader.batch_sampler
        self.sampler: Any = loader.sampler if batches is None else batches
        batch_size = 1 if batches is None else None
        if type(batches) is BatchSampler:
            self.sampler, batch_size = batches.sampler, batches.batch_size
        drop_last = spec.training and bool(getattr(batches, "drop_last", False))
        self.division = Division(batch_size, spec.batches, drop_last, spec.samples)
        self.samplers = [self.sampler, getattr(self.sampler, "sampler", None)]
        self._shuffles = _shuffles(self.sampler, spec.ranks)
        self._is_endless = is_endless(self._dataset)
        self.is_sized = isinstance(self.sampler, Sized) and not self._is_endless

    @property
    def takes_all(self) -> bool:
        """Whether the sampler is known to give each of the dataset's samples exactly once."""
        return self._shuffles is not None

    @property
    def is_random(self) -> bool:
        return self._shuffles is True or isinstance(
            self.sampler, RandomSampler | WeightedRandomSampler | SubsetRandomSampler
        )

    @property
    def is_stateless(self) -> bool:
        """Whether the sampler is known to keep no state from one epoch to the next."""
        return type(self.sampler) in STATELESS_SAMPLERS

    def _length(self) -> int:
        """Return the sampler's length: in samples, or for a batch sampler in batches."""
        if self._shuffles is not None:
            return len(getattr(self.sampler, "data_source", self._dataset))  # type: ignore[arg-type]
        return len(self.sampler)

    def count_steps(self) -> int | None:
        batch_size, batches, drop_last, samples = self.division
        if not self.is_sized:
            return None
        if samples and batch_size is None:
            with preserved():
                return steps_in(sum(map(len, next(self.chunks(0)))), samples, drop_last)
        return steps_in(self._length(), self.division.step_size or batches, drop_last)

    def chunks(self, epoch: int) -> Iterator[Any]:
        """Return an iterator over an epoch's sampler output, as lists or tensors of its items.

        A sampler with a length gives them all at once. Any other gives `CHUNK` items at a time.
        An endless dataset has no use for its sampler, and gives one empty chunk.
        """
        if self._is_endless:
            return iter([[]])
        seeds = self.spec.seeds("order", epoch)
        if self._shuffles is None:
            return self._ask_sampler(seeds, None if self.is_sized else CHUNK)
        if not (self._shuffles and self.spec.training):
            return iter([torch.arange(self._length())])
        generator = torch.Generator().manual_seed(seeds[0])
        return iter([torch.randperm(self._length(), generator=generator)])

    def _ask_sampler(self, seeds: Seeds, chunk: int | None) -> Iterator[Any]:
        items = None
        for sampler in self.samplers:
            if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
                generator.manual_seed(seeds[-1])
        for number in itertools.count():
            with preserved():
                seeds.apply(number)
                if (drawn := _drawn_as_tensor(self.sampler)) is None:
                    items = iter(self.sampler) if items is None else items
                    drawn = list(itertools.islice(items, chunk))
            yield drawn
            if chunk is None or len(drawn) < chunk:
                return


class EpochOrder:
    """The dataset keys of an epoch's samples, in order, and their grouping into steps.

    A sample's "place" is its index in this order. A sampler without a length is read lazily.

    Attributes:
        length: The number of samples, or None for a sampler without a length.
        first_chunk: The first items that the sampler gave: all of them, if it has a length.
        original: The order as the sampler gave it, if this order is a result of `after`.
    """

    original: "EpochOrder | None" = None

    def __init__(self, order: SampleOrder, chunks: Iterator[Any]) -> None:
        self._chunks, self._is_batched = chunks, order.division.batch_size is None
        self._spec = order.spec
        self._ends: list[int] = []
        self.keys: Any = []
        self.first_chunk = next(chunks)
        self._add(self.first_chunk)
        while order.is_sized and self._read_more():
            pass
        self.length = len(self.keys) if order.is_sized else None

    def _add(self, chunk: Any) -> None:
        if not self._is_batched:
            if isinstance(chunk, Tensor):
                self.keys = chunk
            else:
                self.keys.extend(chunk)
            return
        for batch in filter(len, chunk):
            self.keys.extend(batch)
            self._ends.append(len(self.keys))

    def _read_more(self) -> bool:
        if (chunk := next(self._chunks, None)) is not None:
            self._add(chunk)
        return chunk is not None

    def pack_first(self, count: int) -> list[str] | None:
        """Return the first `count` keys of a batch sampler, and the ends of their batches, as text.

        Returns None unless the keys are integers that fit in 32 bits.
        """
        keys = self.keys[:count]
        if not all(isinstance(key, int | np.integer) and abs(int(key)) < 2**31 for key in keys):
            return None
        ends = [*self._ends[: bisect.bisect_left(self._ends, count)], count]
        return [base64.b64encode(np.array(each, "<i4").tobytes()).decode() for each in (keys, ends)]

    def after(self, packed: list[str]) -> "EpochOrder | None":
        """Return an order that begins with the batches from `pack_first`.

        This order's batches follow, without those keys. Returns None if it lacks any of them.
        """
        order = copy.copy(self)
        order.original = self
        order.keys, order._ends = (
            np.frombuffer(base64.b64decode(each), "<i4").tolist() for each in packed
        )
        done = collections.Counter(order.keys)

        def is_left(key: Any) -> bool:
            if not (isinstance(key, int | np.integer) and done[key]):
                return True
            done[key] -= 1
            return False

        order._add(list(filter(is_left, batch)) for batch in self.first_chunk)
        return None if done.total() else order

    def keys_at(self, places: range) -> list[Any]:
        keys = self.keys[places.start : places.stop]
        return keys.tolist() if isinstance(keys, Tensor) else keys

    def steps(self, start: int, division: Division) -> Iterator[Sequence[range]]:
        """Yield each step from sample index `start` on, as a range of indices for each batch."""
        while True:
            batches, full = self._step(start, division)
            if not full and self._read_more():
                continue
            if not batches or (division.drop_last and not full):
                return
            yield batches
            start = batches[-1].stop

    def cuts_batches(self, step: Sequence[range], division: Division) -> bool:
        """Return whether `samples_per_step` made a batch of `step` smaller than the loader's."""
        if not division.samples:
            return False
        if division.batch_size is None:
            end = bisect.bisect_left(self._ends, step[-1].stop)
            return self._ends[end] != step[-1].stop
        is_full = step[-1].stop - step[0].start == division.samples
        return is_full and len(step[-1]) < division.batch_size

    def places_of_step(self, number: int, start: int, division: Division) -> range:
        """Return the sample indices of step `number`, counted from 0 at sample index `start`.

        The range is empty if the epoch ends before that step.
        """
        size, per_step = division.step_size, division.batches
        if size is not None:
            start += number * size
        elif number:
            self._read_until(start)
            last = bisect.bisect(self._ends, start) + number * per_step - 1
            while last >= len(self._ends) and self._read_more():
                pass
            start = self._ends[last] if last < len(self._ends) else len(self.keys)
        batches = next(self.steps(start, division), None)
        return range(start, batches[-1].stop if batches else start)

    def count_steps(self, start: int, end: int | None, division: Division) -> int:
        """Return the number of steps from sample index `start` to `end`, or to the epoch's end."""
        self._read_until(math.inf if end is None else end)
        end = len(self.keys) if end is None else end
        if division.step_size is not None:
            return steps_in(end - start, division.step_size, division.drop_last)
        batches = bisect.bisect(self._ends, end) - bisect.bisect(self._ends, start)
        return steps_in(batches, division.batches, division.drop_last)

    def _read_until(self, place: float) -> None:
        while len(self.keys) < place and self._read_more():
            pass

    def _step(self, start: int, division: Division) -> tuple[list[range], bool]:
        """Return the index range of each batch in the step that begins at sample index `start`.

        Also returns whether the step is full, given the keys read from the sampler so far.
        """
        size, per_step, _, samples = division
        end, known = start + (division.step_size or 0), self.length or len(self.keys)
        if size is not None:
            if end > known:
                return self._spec.short_step(start, max(known, start), size), False
            if samples:
                return spread(start, end, size, per_step), True
            return [range(first, first + size) for first in range(start, end, size)], True
        first = bisect.bisect(self._ends, start)
        if samples:  # The step's last batch may be the first part of one of the sampler's.
            last = bisect.bisect_left(self._ends, end)
            ends = self._ends[first:last] + [end] * (end <= known)
            return [range(a, b) for a, b in itertools.pairwise([start, *ends])], end <= known
        ends = self._ends[first : first + per_step]
        return [range(a, b) for a, b in itertools.pairwise([start, *ends])], len(ends) == per_step


def is_endless(dataset: Any) -> bool:
    """Return whether a map-style dataset has the length of a `Mixture`."""
    try:
        return len(dataset) == ENDLESS
    except (TypeError, NotImplementedError):  # A custom sampler needs no length.
        return False


def _drawn_as_tensor(sampler: Any) -> Any:
    """Return the indices of a weighted or with-replacement sampler of PyTorch's as one tensor.

    That avoids a Python object for each index. Any other sampler gives None.
    """
    if type(sampler) is WeightedRandomSampler:
        return torch.multinomial(
            sampler.weights, sampler.num_samples, sampler.replacement, generator=sampler.generator
        )
    if type(sampler) is not RandomSampler or not sampler.replacement:
        return None
    generator, size = sampler.generator, len(sampler.data_source)
    if generator is None:
        generator = torch.Generator().manual_seed(int(torch.empty((), dtype=torch.int64).random_()))
    dtype = torch.int32 if size < 2**31 else torch.int64
    return torch.randint(size, (len(sampler),), generator=generator, dtype=dtype)


def _shuffles(sampler: Any, ranks: int) -> bool | None:
    """Return True for a sampler that gives a random permutation, and False for a sequential one.

    Returns None for any sampler that is not known to give each sample exactly once.
    """
    kind = type(sampler)
    if kind is DistributedSampler and sampler.num_replicas == ranks:
        return sampler.shuffle  # Its shares are padded with duplicates; ours are not.
    if kind is RandomSampler and not sampler.replacement:
        return True if len(sampler) == len(sampler.data_source) else None
    return False if kind is SequentialSampler else None
