"""What each of a rank's batches counts for in a step."""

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
    """One batch's forward and backward pass.

    Attributes:
        shares: For each rule of counting, what a term is multiplied by to give its part of the
            step's loss. None where the batch has nothing that the rule counts.
        counts: The batch's items by each rule.
        samples: 0 for a filler: a pass without weight, run only because other ranks have more.
    """

    batch: Any
    shares: Sequence[Weight | None]
    counts: Sequence[Weight]
    samples: int

    @property
    def is_filler(self) -> bool:
        return self.samples == 0


class StepItems(NamedTuple):
    """What one rule of counting finds in a step.

    Attributes:
        total, own: The items on all ranks, and on this one.
        share_of_item: What one item's loss is multiplied by.
        total_over_own: What turns this rank's part of the step's loss into its own mean.
    """

    total: Weight
    own: Weight
    share_of_item: Weight
    total_over_own: Weight


@dataclasses.dataclass
class StepPlan:
    """This rank's part of a step.

    Attributes:
        items: One for each rule of counting.
        leader: The first data rank that has a batch.
        keeps_outputs: Whether anyone can read the network's outputs. If not, they are let go of
            before the backward pass, as in a loop that holds only the loss.
        most_passes: How many batches the rank with the most has.
        is_one_batch: Whether the whole step, over all ranks, is one batch in one pass.
    """

    passes: Sequence[Pass]
    items: Sequence[StepItems]
    leader: int
    keeps_outputs: bool
    most_passes: int
    is_one_batch: bool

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
    """Weigh this rank's batches against those of the whole step."""
    ranks = engine.ranks.data
    items, inverse_totals = [], []
    for place, rule in enumerate(counting.rules):
        each_rank = weighed.items_by_rank(place)
        total, own = sum(each_rank), each_rank[ranks.rank]
        inverse_totals.append(inverse(total))
        total_over_own = total * inverse(own) if ranks.size > 1 else 1.0
        if rule.counts_elements and total:
            # Elements decide a batch's share, but the item that an optimizer sees is the sample.
            samples = [status.samples for status in weighed.statuses]
            total, own = sum(samples), samples[ranks.rank]
        if rule.summed:
            items.append(StepItems(total, own, 1.0, 1.0))
        else:
            items.append(StepItems(total, own, inverse(total), total_over_own))

    def share(weight: Weight, place: int) -> Weight | None:
        if is_zero(weight):
            return None
        return 1.0 if counting.rules[place].summed else weight * inverse_totals[place]

    passes = [
        Pass(
            batch,
            [share(weight, place) for place, weight in enumerate(weights)],
            weights,
            max(samples, 1),
        )
        for batch, weights, samples in weighed.own
    ]
    if engine.needs_a_pass or needs_a_pass:
        for filler in ranks.fillers(passes, weighed.batches_by_rank, engine.needs_equal_passes):
            shares = [share if share is None else 0.0 for share in filler.shares]
            passes.append(Pass(filler.batch, shares, filler.counts, 0))
    leader = 0
    if ranks.size > 1:
        leader = next((rank for rank, count in enumerate(weighed.batches_by_rank) if count), 0)
    most = max(weighed.batches_by_rank)
    return StepPlan(passes, items, leader, keeps_outputs, most, most == ranks.size == 1)


def inverse(weight: Weight) -> Weight:
    """`1 / weight`, or 0 for no weight."""
    if isinstance(weight, Tensor):
        return to_widest_float(weight).reciprocal().where(weight != 0, 0)
    return 1 / weight if weight else 0.0
