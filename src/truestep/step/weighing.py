"""Counting a step's batches, and agreeing on the counts with the other ranks."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from truestep.counting.counting import Counting
from truestep.counting.parts import Weight
from truestep.data.source import StepBatches
from truestep.parallel.ranks import Ranks, RankStatus


class WeighedBatches(NamedTuple):
    """A step's batches, as one objective counts them.

    Attributes:
        own: Each batch of this rank that has any items: itself, its items by each of the
            counting's rules, and its samples.
        statuses: By data rank.
        start: Where in each rank's `numbers` this objective's batches and items are.
    """

    own: list[tuple[Any, list[Weight], int]]
    statuses: list[RankStatus]
    start: int

    @property
    def batches_by_rank(self) -> list[int]:
        return [int(status.numbers[self.start]) for status in self.statuses]

    def items_by_rank(self, rule: int) -> list[Weight]:
        return [status.numbers[self.start + 1 + rule] for status in self.statuses]


class WeighedStep(NamedTuple):
    """A step that the ranks have agreed on: their statuses, and each phase's weighed batches."""

    data: StepBatches
    statuses: list[RankStatus]
    by_phase: list[WeighedBatches]


def weigh(
    countings: Sequence[Counting], ranks: Ranks, data: StepBatches, status: RankStatus
) -> WeighedStep:
    """Fill in `status` with this rank's counts, and learn every other rank's in one collective."""
    numbers: list[Weight] = []
    phases = []
    for counting in countings:
        own, totals = _with_items(counting, data, is_shared=ranks.size > 1)
        phases.append((own, len(numbers)))
        numbers += [len(own), *totals]
        if len(data.batches) * ranks.data.size > 1 and not data.sizes_are_known:
            counting.check_length(data.batches[0])
    status.numbers = numbers
    statuses = ranks.exchange_status(described(data, status))
    of_data_ranks = ranks.by_data_rank(statuses)
    return WeighedStep(data, statuses, [WeighedBatches(own, of_data_ranks, n) for own, n in phases])


def described(data: StepBatches, status: RankStatus) -> RankStatus:
    status.batches, status.last, status.is_cut = len(data.batches), data.last, data.is_cut
    status.samples = max(sum(data.sizes), bool(data.batches))
    return status


def _with_items(
    counting: Counting, data: StepBatches, *, is_shared: bool
) -> tuple[list[tuple[Any, list[Weight], int]], list[Weight]]:
    """The batches that have any items, and the sum of their items by each rule.

    A mean over no items may have a gradient of NaN, which would spoil the other batches'. So
    unless its rule rules that out, a count that was taken on the device is read.
    """
    own, deciding, is_one_of_several = [], counting.rules_with_terms, len(data.batches) > 1
    totals: list[Weight] = [0.0] * len(counting.rules)
    # The batches as they were loaded are on the host, and so cost no wait to count.
    for batch, loaded, samples in zip(data.batches, data.loaded, data.sizes, strict=True):
        weights = counting.count(loaded, samples)
        weights = [
            float(weight) if is_shared or (is_one_of_several and not rule.may_be_empty) else weight
            for weight, rule in zip(weights, counting.rules, strict=True)
        ]
        if not all(map(is_zero, weights[:deciding])):
            own.append((batch, weights, samples))
            totals = list(map(operator.add, totals, weights))
    return own, totals


def is_zero(weight: Weight) -> bool:
    """Whether the host knows it to be. A tensor is not read."""
    return isinstance(weight, float) and weight == 0
