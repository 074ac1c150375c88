"""Counting a step's batches, and agreeing on the counts with the other ranks."""

from collections.abc import Container, Sequence
from typing import Any, NamedTuple

from truestep.data.source import StepBatches
from truestep.model.counting.counting import Counting, Counts, Doubt
from truestep.model.counting.finding import Finding
from truestep.model.counting.measurement import RunTrial
from truestep.model.objectives.base import Weight
from truestep.parallel.ranks import Ranks, RankStatus
from truestep.step.trials import Trials


class WeighedBatches(NamedTuple):
    """A step's batches, as one objective counts them.

    Attributes:
        own: Each batch of this rank that has any items: itself, its items by each rule in use,
            and its samples.
        counts: For every batch of this rank, its items by each rule that is in play.
    """

    own: list[tuple[Any, list[Weight], int]]
    counts: list[Counts]
    batches_by_rank: Sequence[int] = ()
    samples_by_rank: Sequence[float] = ()
    weights_by_rank: Sequence[Sequence[Weight]] = ()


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
        combined = not alone or self._ranks.size > 1 or len(data.batches) > 1
        least = Doubt.IF_COMBINED if combined else Doubt.ALWAYS
        countings = [c for place, c in enumerate(self.countings) if place not in without]
        statuses, weighed = self._exchange(countings, data, status, least)
        if any(s.in_doubt for s in statuses) and not any(s.stop or s.exit_code for s in statuses):
            for counting in countings:
                self._measure(counting, data, least)
            statuses, weighed = self._exchange(countings, data, status, least)
        if combined and data.batches and not data.sizes_are_known:
            for counting in countings:
                counting.check_length(data.batches[0])
        return statuses, weighed

    def _exchange(
        self, countings: list[Counting], data: StepBatches, status: RankStatus, least: Doubt
    ) -> tuple[list[RankStatus], list[WeighedBatches]]:
        weighed = [self._weigh(counting, data) for counting in countings]
        numbers: list[Weight] = []
        in_doubt = False
        for counting, (own, counts, *_) in zip(countings, weighed, strict=True):
            in_doubt |= any(counting.doubt(each) >= least for each in counts)
            numbers.append(len(own))
            numbers += [sum((w[i] for _, w, _ in own), 0.0) for i in range(len(counting.rules))]
        statuses = self._ranks.exchange_status(
            status._replace(
                batches=len(data.batches),
                samples=max(sum(data.sizes), bool(data.batches)),
                last=data.last,
                in_doubt=in_doubt,
                numbers=numbers,
            )
        )
        start = 0
        for place, counting in enumerate(countings):
            end = start + 1 + len(counting.rules)
            weighed[place] = weighed[place]._replace(
                batches_by_rank=[int(s.numbers[start]) for s in statuses],
                samples_by_rank=[s.samples for s in statuses],
                weights_by_rank=[s.numbers[start + 1 : end] for s in statuses],
            )
            start = end
        return statuses, weighed

    def _weigh(self, counting: Counting, data: StepBatches) -> WeighedBatches:
        counts = list(map(counting.count, _countable(counting, data), data.sizes))
        if self._ranks.size > 1:
            counts = [{rule: float(count) for rule, count in each.items()} for each in counts]
        own = []
        for batch, each, samples in zip(data.batches, counts, data.sizes, strict=True):
            weights = [each[rule] for rule in counting.rules]
            deciding = weights[: counting.rules_with_terms]
            if not all(isinstance(weight, float) and weight == 0 for weight in deciding):
                own.append((batch, weights, samples))
        return WeighedBatches(own, counts)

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


def _countable(counting: Counting, data: StepBatches) -> Sequence[Any]:
    """Batches on the host cost no wait to count. But a rule is measured on what the loss gets."""
    return data.batches if data.is_transformed and not counting.is_declared else data.loaded
