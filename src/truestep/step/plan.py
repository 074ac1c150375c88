"""What each of a rank's batches counts for in a step."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from truestep.model.objective import Weight
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import RankStatus


@dataclasses.dataclass
class StepPlan:
    """This rank's part of a step.

    Attributes:
        batches: Those with a valid target.
        shares: For each, what its loss is multiplied by to give its part of the step's loss.
        fillers: Batches to run without weight, because other ranks have more.
        total_weight, own_weight: The items that the step covers, on all ranks and on this one.
        share_of_item: What one item's loss is multiplied by.
        total_over_own: What turns this rank's part of the step's loss into its own mean.
        leader: The first rank that has a batch.
    """

    batches: Sequence[Any]
    shares: Sequence[Weight]
    fillers: Sequence[Any]
    total_weight: Weight
    own_weight: Weight
    share_of_item: Weight
    total_over_own: Weight
    leader: int


def plan_step(
    engine: Engine,
    batches: Sequence[Any],
    weights: Sequence[Weight],
    statuses: Sequence[RankStatus],
    *,
    summed: bool,
) -> StepPlan:
    """Weigh this rank's batches against those of the whole step."""
    total = sum(status.weight for status in statuses)
    own = statuses[engine.ranks.rank].weight
    if summed:
        shares: list[Weight] = [1.0] * len(batches)
        share_of_item: Weight = 1.0
        total_over_own: Weight = 1.0
    else:
        share_of_item = _inverse(total)
        shares = [weight * share_of_item for weight in weights]
        total_over_own = total * _inverse(own) if engine.ranks.size > 1 else 1.0
    fillers = engine.fillers(batches, statuses)
    leader = next((rank for rank, status in enumerate(statuses) if status.batches), 0)
    return StepPlan(batches, shares, fillers, total, own, share_of_item, total_over_own, leader)


def _inverse(weight: Weight) -> Weight:
    """`1 / weight`, or 0 for no weight."""
    if isinstance(weight, Tensor):
        return weight.double().reciprocal().where(weight > 0, 0)
    return 1 / weight if weight else 0.0
