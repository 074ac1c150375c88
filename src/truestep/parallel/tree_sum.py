"""A sum of gradients whose order of additions is the same on any number of ranks.

Floating-point addition is not associative, so the order is fixed as a binary tree over a step's
batches. Each rank has consecutive batches, and adds up the subtrees that lie within them. Each rank
then gets one slice of all ranks' subtrees, completes the tree for that slice, and shares it.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from truestep._support import private
from truestep.parallel.ranks import Ranks

T = TypeVar("T")

GradientTable = dict[Tensor, Tensor]
"""The gradient of each parameter that has one."""

_BUCKET_BYTES = 2**23
"""Gradients are exchanged in parts, so that each part can reuse the memory of the one before."""

_ALIGNMENT = 256
"""Gradients in a flat buffer start at multiples of this many elements. Some kernels add in another
order if their operand is not aligned as a newly allocated tensor is."""


class TreeSum(Generic[T]):
    """Adds up a value for each of `batches` batches, as a binary tree that halves their range.

    Args:
        add: A function that adds its second argument to its first, and returns the sum.

    Attributes:
        subtrees: The range of batches and the sum of each subtree that can't yet be added to its
            sibling. In one process there are at most log2(batches) of them.
    """

    def __init__(self, batches: int, add: Callable[[T, T], T]) -> None:
        self._joins, self._add = _joins(0, batches), add
        self.subtrees: list[tuple[range, T]] = []

    def push(self, places: range, value: T) -> None:
        """Add the sum `value` of the batches at `places`, which must follow those pushed before."""
        while self.subtrees and (self.subtrees[-1][0], places) in self._joins:
            left, total = self.subtrees.pop()
            places, value = range(left.start, places.stop), self._add(total, value)
        self.subtrees.append((places, value))


@functools.lru_cache(1024)
def _joins(start: int, stop: int) -> frozenset[tuple[range, range]]:
    """Return the pairs of siblings in the tree over the batches from `start` to `stop`."""
    if stop - start < 2:
        return frozenset()
    middle = (start + stop + 1) // 2
    siblings = range(start, middle), range(middle, stop)
    return _joins(start, middle) | _joins(middle, stop) | {siblings}


def add_gradients(total: GradientTable, more: GradientTable) -> GradientTable:
    """Add the gradients `more` to `total` in place, and return all gradients of the two."""
    if both := [parameter for parameter in more if parameter in total]:
        private.foreach_add_([total[p] for p in both], [more[p] for p in both])
    return more | total


def complete_over_ranks(
    ranks: Ranks,
    batches_by_rank: Sequence[int],
    subtrees: Sequence[GradientTable],
    parameters: Sequence[Tensor],
) -> GradientTable:
    """Return the sum of all ranks' subtrees, on every rank. This empties the tables in `subtrees`.

    Args:
        subtrees: This rank's sums, from a `TreeSum` over the batches of all ranks.
        parameters: The parameters that have a gradient on any rank.
    """
    bounds = [0, *itertools.accumulate(batches_by_rank)]
    ranges = [_subtrees_within(bounds[-1], *pair) for pair in itertools.pairwise(bounds)]
    gradients: GradientTable = {}
    for bucket in _buckets(parameters):
        flat = _FlatGradients(bucket, ranks.size)
        slices: dict[range, Tensor] = {}
        for turn in range(max(map(len, ranges))):
            if turn < len(subtrees):
                flat.take(subtrees[turn])
            senders = [rank for rank, held in enumerate(ranges) if turn < len(held)]
            received = ranks.exchange_slices(flat.slices, senders)
            slices |= zip((ranges[rank][turn] for rank in senders), received, strict=True)
        tree = TreeSum(bounds[-1], Tensor.add_)
        for places in itertools.chain(*ranges):
            tree.push(places, slices[places])
        ranks.gather_slices_(flat.slices, tree.subtrees[0][1])
        gradients |= flat.views
    return gradients


def _buckets(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Divide the parameters into lists of one dtype, and of about `_BUCKET_BYTES` each."""
    buckets, passed = defaultdict(list), 0
    for parameter in parameters:
        buckets[parameter.dtype, passed // _BUCKET_BYTES].append(parameter)
        passed += parameter.nbytes
    return list(buckets.values())


def _subtrees_within(batches: int, start: int, stop: int) -> list[range]:
    """Return the ranges of the subtrees that a rank adds up from its batches `start` to `stop`."""
    tree: TreeSum[Any] = TreeSum(batches, lambda total, more: None)
    for place in range(start, stop):
        tree.push(range(place, place + 1), None)
    return [places for places, _ in tree.subtrees]


class _FlatGradients:
    """One buffer for the gradients of parameters of one dtype.

    Attributes:
        slices: The buffer, with a row for each of `ranks` ranks.
        views: For each parameter, the part of the buffer that is its gradient, with its strides.
    """

    def __init__(self, parameters: Sequence[Tensor], ranks: int) -> None:
        lengths = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in parameters]
        self.slices = parameters[0].new_empty(ranks, -(-sum(lengths) // ranks))
        starts = itertools.accumulate(lengths, initial=0)
        self.views = {
            p: self.slices.as_strided(p.shape, torch.empty_like(p, device="meta").stride(), start)
            for p, start in zip(parameters, starts, strict=False)
        }

    def take(self, gradients: GradientTable) -> None:
        """Move this buffer's gradients out of `gradients`, and into the buffer."""
        for parameter, view in self.views.items():
            if parameter in gradients:
                view.copy_(gradients.pop(parameter))
            else:
                view.zero_().neg_()  # Adding -0.0 changes no bit. Adding 0.0 would, in a -0.0.
