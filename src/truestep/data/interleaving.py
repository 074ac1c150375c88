"""The order of a `Mixture`: the source and the index of each sample, as a function of its place.

A sample's "place" is its position in that order. Nothing here depends on the samples before it, so
any place is reached at once.
"""

import bisect
import itertools
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from truestep.devices.randomness import Seeds

ENDLESS = sys.maxsize
"""The length of a mixture, which is the largest that `len` can return."""

Key = tuple[str, int]
"""The name of a source, and an index into that source."""


class Position(NamedTuple):
    """How far a source has been read.

    Attributes:
        passes: How many passes over the source are finished.
        done: How many samples of the current pass have been read.
        length: The number of samples in the current pass.
    """

    passes: int
    done: int
    length: int

    def after(self, samples: int, length: int) -> "Position":
        """Return the position after that many more `samples`, if later passes have `length`."""
        beyond = self.done + samples - self.length
        if beyond < 0:
            return Position(self.passes, self.done + samples, self.length)
        return Position(self.passes + 1 + beyond // length, beyond % length, length)

    def resized(self, length: int) -> "Position":
        """Return the position from which the source goes on, given its present `length`.

        A source that has grown finishes its pass first. A source that has shrunk can't.
        """
        if self.done and length >= self.length:
            return self
        return Position(self.passes + bool(self.done), 0, length)


class Stage:
    """A stretch of a mixture's order in which its sources and their shares stay the same.

    The sources are the leaves of a balanced binary tree. Each node gives its left half the whole
    number of its samples that is nearest to that half's share. So a source's count is always within
    half a sample for each level of its exact share.

    Args:
        start: The place of the stage's first sample.
        shares: The fraction of the samples that each source gets.
        lengths: The number of samples in each source.
        positions: The `Position` of each source at `start`. Sources that were dropped stay in it.
    """

    def __init__(
        self,
        start: int,
        shares: Mapping[str, float],
        lengths: Mapping[str, int],
        positions: Mapping[str, Sequence[int]],
    ) -> None:
        self.start, self.shares, self.lengths = start, dict(shares), dict(lengths)
        self._positions = {name: Position(*each) for name, each in positions.items()}
        for name, length in lengths.items():
            self._positions[name] = self._positions.get(name, Position(0, 0, 0)).resized(length)
        self._names = sorted(name for name, share in shares.items() if share)
        # With integers, no rounding can make a count skip a value.
        parts = (max(int(shares[name] * 2**64), 1) for name in self._names)
        self._bounds = [0, *itertools.accumulate(parts)]

    def as_values(self) -> dict[str, Any]:
        """Return the constructor's arguments, as values that a checkpoint can hold."""
        positions = {name: list(each) for name, each in self._positions.items()}
        values = {"start": self.start, "shares": self.shares, "lengths": self.lengths}
        return values | {"positions": positions}

    def sample_at(self, place: int) -> tuple[str, Position]:
        """Return the source of the sample at `place`, and that source's position before it."""
        count, first, end = place - self.start, 0, len(self._names)
        while end - first > 1:
            middle, left = (first + end) // 2, self._left_part(count, first, end)
            if self._left_part(count + 1, first, end) > left:
                count, end = left, middle
            else:
                count, first = count - left, middle
        name = self._names[first]
        return name, self._positions[name].after(count, self.lengths[name])

    def positions_at(self, place: int) -> dict[str, Position]:
        """Return the position of every source before the sample at `place`."""
        counts = self._counts(place - self.start, 0, len(self._names))
        return self._positions | {
            name: self._positions[name].after(count, self.lengths[name])
            for name, count in zip(self._names, counts, strict=True)
        }

    def _counts(self, count: int, first: int, end: int) -> list[int]:
        """Divide `count` samples among the sources `_names[first:end]`."""
        if end - first == 1:
            return [count]
        middle, left = (first + end) // 2, self._left_part(count, first, end)
        return self._counts(left, first, middle) + self._counts(count - left, middle, end)

    def _left_part(self, count: int, first: int, end: int) -> int:
        """Return how many of `count` samples go to the first half of `_names[first:end]`."""
        bounds = self._bounds
        left, whole = bounds[(first + end) // 2] - bounds[first], bounds[end] - bounds[first]
        return (2 * count * left + whole) // (2 * whole)


class Interleaving:
    """The endless sequence of a mixture's keys, which are computed as they are asked for.

    Args:
        stages: The stages of the order, by their start.
        seeds: Given a source's name, returns the seeds by which its passes are shuffled.
    """

    def __init__(self, stages: Sequence[Stage], seeds: Callable[[str], Seeds]) -> None:
        self.stages, self._seeds = stages, seeds
        self._starts = [stage.start for stage in stages]
        self._shuffled: dict[str, dict[tuple[int, int], np.ndarray]] = {}

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, places: slice) -> list[Key]:
        return list(map(self.key_at, range(places.start, places.stop)))

    def key_at(self, place: int) -> Key:
        stage = self.stages[bisect.bisect(self._starts, place) - 1]
        name, (passes, done, length) = stage.sample_at(place)
        return name, int(self._order_of_pass(name, passes, length)[done])

    def _order_of_pass(self, name: str, number: int, length: int) -> np.ndarray:
        """Return the indices of a source in the order of its pass `number`.

        Two passes of each source are cached, since a step may be read again across a pass's end.
        """
        cached = self._shuffled.setdefault(name, {})
        if (number, length) not in cached:
            if len(cached) == 2:
                del cached[next(iter(cached))]
            generator = torch.Generator().manual_seed(self._seeds(name)[number])
            dtype = torch.int32 if length < 2**31 else torch.int64
            order = torch.randperm(length, generator=generator, dtype=dtype, device="cpu")
            cached[number, length] = order.numpy()
        return cached[number, length]
