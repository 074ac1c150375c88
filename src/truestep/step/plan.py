"""What each of a rank's batches counts for in a step."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep.model.counting.counting import Counting
from truestep.model.objectives.base import Weight
from truestep.model.objectives.custom import WholeStep
from truestep.parallel.engine import Engine
from truestep.step.weighing import WeighedBatches, is_zero


class Pass(NamedTuple):
    """One batch's forward and backward pass.

    Attributes:
        shares: For each rule of counting, what a term is multiplied by to give its part of the
            step's loss. None where the batch has nothing that the rule counts.
        samples: 0 for a filler: a pass without weight, run only because other ranks have more.
    """

    batch: Any
    shares: Sequence[Weight | None]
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
        check: Where the other ranks' counts are only forecasts, it raises if they were wrong.
    """

    passes: Sequence[Pass]
    items: Sequence[StepItems]
    leader: int
    keeps_outputs: bool
    check: Callable[[], None] | None = None

    def confirm(self) -> None:
        if self.check is not None:
            self.check()

    @property
    def last_with_samples(self) -> Pass | None:
        return next((each for each in reversed(self.passes) if not each.is_filler), None)


def plan_step(
    engine: Engine,
    counting: Counting,
    weighed: WeighedBatches,
    keeps_outputs: bool,
    check: Callable[[], None] | None,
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
        Pass(batch, [share(weight, place) for place, weight in enumerate(weights)], max(samples, 1))
        for batch, weights, samples in weighed.own
    ]
    if engine.needs_a_pass or isinstance(counting.objective, WholeStep):
        for filler in ranks.fillers(passes, weighed.batches_by_rank, engine.needs_equal_passes):
            passes.append(Pass(filler.batch, [s if s is None else 0.0 for s in filler.shares], 0))
    leader = 0
    if ranks.size > 1:
        leader = next((rank for rank, count in enumerate(weighed.batches_by_rank) if count), 0)
    return StepPlan(passes, items, leader, keeps_outputs, check)


def inverse(weight: Weight) -> Weight:
    """`1 / weight`, or 0 for no weight."""
    if isinstance(weight, Tensor):
        return weight.double().reciprocal().where(weight > 0, 0)
    return 1 / weight if weight else 0.0
