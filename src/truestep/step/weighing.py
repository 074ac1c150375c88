"""Counting a step's batches, and agreeing on the counts with the other ranks."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from truestep.counting.counting import Counting
from truestep.counting.parts import Weight
from truestep.data.source import StepBatches
from truestep.parallel.ranks import Ranks, RankStatus

_is_cut = operator.attrgetter("is_cut")


class WeighedBatches(NamedTuple):
    """A step's batches with their numbers of items, such as tokens, as one objective counts them.

    Attributes:
        local: This rank's batches that have any items. Each comes with its items by each counting
            rule, and with its number of samples.
        statuses: What each data-parallel rank has reported about its batches for this step.
        start: The index in each status's `numbers` at which this objective's entries begin. They
            are the number of batches, and then the items by each rule.
        of_all_batches: In a reproducible run, the items by each rule of every rank's batches.
    """

    local: list[tuple[Any, list[Weight], int]]
    statuses: list[RankStatus]
    start: int
    of_all_batches: list[list[Weight]] | None = None

    @property
    def batches_by_rank(self) -> list[int]:
        return [int(status.numbers[self.start]) for status in self.statuses]

    def items_of_rank(self, rank: int, rule: int) -> Weight:
        return self.statuses[rank].numbers[self.start + 1 + rule]

    def total_items(self, rule: int) -> Weight:
        """Return the step's items. A reproducible run adds them by batch, as they may be floats."""
        if self.of_all_batches is None:
            return sum([status.numbers[self.start + 1 + rule] for status in self.statuses])
        return sum((items[rule] for items in self.of_all_batches), 0.0)


class WeighedStep(NamedTuple):
    """A step's batches, once the ranks have exchanged how many batches and items each has.

    `statuses` has what each rank reported, and `by_phase` has the counts for each objective.
    `is_cut` says whether any rank has a batch that is smaller than the user made it.
    """

    data: StepBatches
    statuses: list[RankStatus]
    by_phase: list[WeighedBatches]
    is_cut: bool


def weigh(
    countings: Sequence[Counting], ranks: Ranks, data: StepBatches, status: RankStatus
) -> WeighedStep:
    """Count the items in this rank's batches, and exchange the counts in one collective.

    `countings` has an entry for each objective. The counts are written to `status`, the message
    that each rank sends to the others before a step.
    """
    numbers: list[Weight] = []
    phases = []
    for counting in countings:
        local, totals = _with_items(counting, data, is_shared=not ranks.is_alone)
        phases.append((local, len(numbers)))
        numbers += [len(local), *totals]
        if len(data.batches) * ranks.data.size > 1 and not data.sizes_are_known:
            counting.check_length(data.batches[0])
    status.numbers = numbers
    statuses = ranks.exchange_status(described(data, status))
    of_data_ranks = ranks.by_data_rank(statuses)
    by_phase = [
        WeighedBatches(local, of_data_ranks, start, _of_all_batches(ranks, local))
        for local, start in phases
    ]
    return WeighedStep(data, statuses, by_phase, any(map(_is_cut, statuses)))


def _of_all_batches(ranks: Ranks, local: list[Any]) -> list[list[Weight]] | None:
    if not ranks.is_reproducible:
        return None
    return [items for each in ranks.gather([items for _, items, _ in local]) for items in each]


def described(data: StepBatches, status: RankStatus) -> RankStatus:
    """Write this rank's numbers of batches and samples to `status`, and return `status`."""
    status.batches, status.last, status.is_cut = len(data.batches), data.last, data.is_cut
    status.samples = max(sum(data.sizes), bool(data.batches))
    return status


def _with_items(
    counting: Counting, data: StepBatches, *, is_shared: bool
) -> tuple[list[tuple[Any, list[Weight], int]], list[Weight]]:
    """Return the batches that have any items, and the sum of their items by each rule.

    A mean over no items may have a gradient of NaN, which would spoil the other batches'. So
    a count on the device is read here, unless the loss is known to be safe without items.
    """
    local, deciding, is_one_of_several = [], counting.rules_with_terms, len(data.batches) > 1
    totals: list[Weight] = [0.0] * len(counting.rules)
    # The batches as they were loaded are on the host, and so cost no wait to count.
    for batch, loaded, samples in zip(data.batches, data.loaded, data.sizes, strict=True):
        weights = counting.count(loaded, samples)
        if is_shared or is_one_of_several:
            weights = [
                float(weight) if is_shared or not rule.may_be_empty else weight
                for weight, rule in zip(weights, counting.rules, strict=True)
            ]
        if not all(map(is_zero, weights[:deciding])):
            local.append((batch, weights, samples))
            totals = list(map(operator.add, totals, weights))
    return local, totals


def is_zero(weight: Weight) -> bool:
    """Return whether a weight is known to be 0. A tensor is not read, and so gives False."""
    return isinstance(weight, float) and weight == 0
