"""The plan of a step on one rank: which passes it runs, and the share of the loss that each has."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep._support.floats import to_widest_float
from truestep.counting.counting import Counting
from truestep.counting.parts import Weight
from truestep.parallel.engine import Engine
from truestep.step.weighing import WeighedBatches, is_zero


class Pass(NamedTuple):
    """The plan for one batch's forward and backward pass: the batch and its weight in the step.

    Loss terms may count their items by different rules, such as tokens for one and samples for
    another. `shares` and `counts` have an entry for each rule.

    Attributes:
        shares: For each counting rule, the factor that turns the batch's term into its part of the
            step's loss. None where the batch has no items by that rule.
        counts: The batch's items by each rule.
        samples: The batch's samples, or 0 for a filler. A filler is a pass without weight, which a
            rank runs only to join the collectives of ranks that have more batches.
        place: The batch's index among the step's batches, counted rank by rank. A filler has -1.
    """

    batch: Any
    shares: Sequence[Weight | None]
    counts: Sequence[Weight]
    samples: int
    place: int

    @property
    def is_filler(self) -> bool:
        return self.samples == 0


class StepItems(NamedTuple):
    """How many items, such as tokens or samples, a step has by one rule of counting them.

    Attributes:
        total: The items on all ranks.
        local: The items on this rank.
        share_of_item: The factor on one item's loss in the step's loss.
        total_over_local: The factor that turns this rank's part of the step's loss into the mean
            over this rank's items.
    """

    total: Weight
    local: Weight
    share_of_item: Weight
    total_over_local: Weight


@dataclasses.dataclass
class StepPlan:
    """The passes that this rank runs in a step, with what it must know of the other ranks'.

    Attributes:
        items: The step's items by each counting rule.
        batches_by_rank: The number of batches that each data rank has.
        keeps_outputs: Whether anyone can read the network's outputs. If not, they are freed
            before the backward pass, as in a loop that holds only the loss.
        is_one_batch: Whether the whole step, over all ranks, is one batch in one pass.
    """

    passes: Sequence[Pass]
    items: Sequence[StepItems]
    batches_by_rank: Sequence[int]
    keeps_outputs: bool
    is_one_batch: bool

    @property
    def leader(self) -> int:
        """The first data rank that has a batch, or 0 if none has."""
        for rank, batches in enumerate(self.batches_by_rank):
            if batches:
                return rank
        return 0

    @property
    def last_with_samples(self) -> Pass | None:
        return next((each for each in reversed(self.passes) if not each.is_filler), None)


def plan_step(
    engine: Engine,
    counting: Counting,
    weighed: WeighedBatches,
    keeps_outputs: bool,
    *,
    needs_a_pass: bool,
) -> StepPlan:
    """Return this rank's passes, each with its batch's share of the loss over all ranks' batches.

    If the engine or `needs_a_pass` requires it, a rank with too few batches gets fillers: passes
    without weight, which only join the other ranks' collectives.
    """
    ranks, by_rank = engine.ranks.data, weighed.batches_by_rank
    items, inverse_totals = [], []
    for index, rule in enumerate(counting.rules):
        total, local = weighed.total_items(index), weighed.items_of_rank(ranks.rank, index)
        inverse_totals.append(inverse(total))
        total_over_local = total * inverse(local) if ranks.size > 1 else 1.0
        if rule.counts_elements and total:
            # Elements decide a batch's share, but the item that an optimizer sees is the sample.
            samples = [status.samples for status in weighed.statuses]
            total, local = sum(samples), samples[ranks.rank]
        if rule.summed:
            items.append(StepItems(total, local, 1.0, 1.0))
        else:
            items.append(StepItems(total, local, inverse(total), total_over_local))

    def share(weight: Weight, index: int) -> Weight | None:
        if is_zero(weight):
            return None
        return 1.0 if counting.rules[index].summed else weight * inverse_totals[index]

    passes = [
        Pass(
            batch,
            [share(weight, index) for index, weight in enumerate(weights)],
            weights,
            max(samples, 1),
            place,
        )
        for place, (batch, weights, samples) in enumerate(weighed.local, sum(by_rank[: ranks.rank]))
    ]
    if engine.needs_a_pass or needs_a_pass:
        for filler in ranks.fillers(passes, by_rank, engine.needs_equal_passes):
            shares = [share if share is None else 0.0 for share in filler.shares]
            passes.append(Pass(filler.batch, shares, filler.counts, 0, -1))
    return StepPlan(passes, items, by_rank, keeps_outputs, ranks.is_alone and by_rank == [1])


def inverse(weight: Weight) -> Weight:
    """Return `1 / weight`, or 0 where the weight is 0."""
    if isinstance(weight, Tensor):
        return to_widest_float(weight).reciprocal().where(weight != 0, 0)
    return 1 / weight if weight else 0.0
