"""Counting a step's batches, and agreeing on the counts with the other ranks."""

import operator
from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from truestep.data.source import StepBatches
from truestep.model.counting.counting import Counting, Counts, Doubt
from truestep.model.counting.finding import Finding
from truestep.model.counting.measurement import RunTrial
from truestep.model.counting.rules import MISSING
from truestep.model.objectives.base import Weight
from truestep.parallel.ranks import Ranks, RankStatus
from truestep.step.trials import Trials


class WeighedBatches(NamedTuple):
    """A step's batches, as one objective counts them.

    Attributes:
        own: Each batch of this rank that has any items: itself, its items by each rule in use,
            and its samples.
        counts: For every batch of this rank, its items by each rule that is in play.
        statuses: By data rank.
        start: Where in each rank's `numbers` this objective's batches and items are.
    """

    own: list[tuple[Any, list[Weight], int]]
    counts: list[Counts]
    statuses: list[RankStatus]
    start: int

    @property
    def batches_by_rank(self) -> list[int]:
        return [int(status.numbers[self.start]) for status in self.statuses]

    def items_by_rank(self, rule: int) -> list[Weight]:
        return [status.numbers[self.start + 1 + rule] for status in self.statuses]


class OwnCounts(NamedTuple):
    """This rank's status, and for each objective the rest of its `WeighedBatches`."""

    status: RankStatus
    parts: list[tuple[list[tuple[Any, list[Weight], int]], list[Counts], int]]

    def weighed(self, statuses: list[RankStatus]) -> list[WeighedBatches]:
        return [WeighedBatches(own, counts, statuses, start) for own, counts, start in self.parts]


class Weigher:
    """Weighs batches for each of a step's objectives, measuring a loss first where it must."""

    def __init__(self, countings: Sequence[Counting], trials: Trials, ranks: Ranks) -> None:
        self.countings, self._trials, self._ranks = countings, trials, ranks

    def __call__(
        self,
        data: StepBatches,
        status: RankStatus,
        *,
        alone: bool = True,
        without: Container[int] = (),
    ) -> tuple[list[RankStatus], list[WeighedBatches]]:
        """Every rank's status, and each objective's weights. One collective, unless it measures.

        Args:
            alone: False for a step whose weights are also set against those of other steps.
            without: The places of objectives that will not be run.
        """
        least = self._least_doubt(data, alone)
        countings = [c for place, c in enumerate(self.countings) if place not in without]
        own = self._count(countings, data, status, least)
        statuses = self._ranks.exchange_status(status)
        if any(s.in_doubt for s in statuses) and not any(s.stop or s.exit_code for s in statuses):
            for counting in countings:
                self._measure(counting, data, least)
            own = self._count(countings, data, status, least)
            statuses = self._ranks.exchange_status(status)
        return statuses, own.weighed(self._ranks.by_data_rank(statuses))

    def count(self, data: StepBatches, status: RankStatus, *, is_early: bool) -> OwnCounts:
        """Fill in `status`, without a collective. Counting early leaves no trace."""
        return self._count(self.countings, data, status, self._least_doubt(data, True), is_early)

    def _least_doubt(self, data: StepBatches, alone: bool) -> Doubt:
        combined = not alone or self._ranks.data.size > 1 or len(data.batches) > 1
        return Doubt.IF_COMBINED if combined else Doubt.ALWAYS

    def _count(
        self,
        countings: Sequence[Counting],
        data: StepBatches,
        status: RankStatus,
        least: Doubt,
        is_early: bool = False,
    ) -> OwnCounts:
        numbers: list[Weight] = []
        parts, in_doubt = [], False
        for counting in countings:
            counts = list(map(counting.count, _countable(counting, data), data.sizes))
            if not counting.is_declared:
                in_doubt |= _any_doubt(counting, data, counts, least, keeps_rows=not is_early)
            if self._ranks.size > 1:
                counts = [{rule: float(count) for rule, count in each.items()} for each in counts]
            own, totals = _with_items(counting, data, counts)
            parts.append((own, counts, len(numbers)))
            numbers += [len(own), *totals]
            if least is Doubt.IF_COMBINED and data.batches and not data.sizes_are_known:
                counting.check_length(data.batches[0])
        status.batches, status.last = len(data.batches), data.last
        status.samples = max(sum(data.sizes), bool(data.batches))
        status.in_doubt, status.numbers = in_doubt, numbers
        return OwnCounts(status, parts)

    def _measure(self, counting: Counting, data: StepBatches, least: Doubt) -> None:
        """Each rank in turn measures those of its batches that are in doubt."""

        def is_in_doubt(batch: Any, samples: int) -> bool:
            return counting.doubt(counting.count(batch, samples)) >= least

        def measure_own(run: RunTrial) -> tuple[dict[str, Any], Any]:
            pool = data.pool() if data.pool and not data.is_transformed else None
            for batch, samples in own:
                if is_in_doubt(batch, samples):
                    combined = least is Doubt.IF_COMBINED
                    counting.measure(run, batch, samples, pool, combined=combined)
                if not is_in_doubt(batch, samples):
                    counting.keep_rows_of(batch)
            return counting.finding.state_dict(), counting.earlier_rows

        own = list(zip(_countable(counting, data), data.sizes, strict=True))
        for rank in range(self._ranks.size):
            if self._ranks.share(any(is_in_doubt(*each) for each in own), rank):
                found, counting.earlier_rows = self._trials.led_by(rank, counting, measure_own)
                counting.adopt(Finding.from_state_dict(found))
        counting.announce(logs=self._ranks.rank == 0)


def _any_doubt(
    counting: Counting, data: StepBatches, counts: list[Counts], least: Doubt, *, keeps_rows: bool
) -> bool:
    """Whether a batch must be measured. Until then, a tensor that it lacks counts as empty."""
    doubts = [counting.doubt(each) >= least for each in counts]
    for batch, each, is_in_doubt in zip(_countable(counting, data), counts, doubts, strict=True):
        each.update({rule: 0.0 for rule, count in each.items() if count is MISSING})
        if keeps_rows and not is_in_doubt:
            counting.keep_rows_of(batch)
    return any(doubts)


def _with_items(
    counting: Counting, data: StepBatches, counts: list[Counts]
) -> tuple[list[tuple[Any, list[Weight], int]], list[Weight]]:
    """The batches that have any items, and the sum of their items by each rule in use."""
    own, deciding = [], counting.rules_with_terms
    totals: list[Weight] = [0.0] * len(counting.rules)
    for batch, each, samples in zip(data.batches, counts, data.sizes, strict=True):
        weights = list(map(each.__getitem__, counting.rules))
        if not all(map(is_zero, weights[:deciding])):
            own.append((batch, weights, samples))
            totals = list(map(operator.add, totals, weights))
    return own, totals


def is_zero(weight: Weight) -> bool:
    """Whether the host knows it to be. A tensor is not read."""
    return isinstance(weight, float) and weight == 0


def _countable(counting: Counting, data: StepBatches) -> Sequence[Any]:
    """Batches on the host cost no wait to count. But a rule is measured on what the loss gets."""
    return data.batches if data.is_transformed and not counting.is_declared else data.loaded
