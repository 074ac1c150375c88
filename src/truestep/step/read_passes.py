"""The passes of a loss whose numbers of items are not known ahead, but read from it as it runs.

A "part" is one mean or sum that is added into the loss. A batch's share of a mean is its count over
the step's, which is known only after the last batch. So the gradients are weighed in one of four
ways:

- A step of one batch needs no shares.
- If the loss has only means, each batch is weighed by the count of its first part over a
  provisional total. The divisor of the step's gradient then corrects for the real total.
- If the loss has a sum, which that divisor would spoil, each batch is weighed by its samples.
- Those two ways are exact if all parts' counts are in proportion to the weights. If they turn out
  not to be, the step is run again, and from then on each step counts before any backward pass.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support.attempts import Applied
from truestep._support.stateful import SavedState
from truestep._support.traces import is_readable, is_recording
from truestep._support.tree import map_tensors
from truestep.counting.counting import RETURNED, CountedPart, first_part
from truestep.counting.parts import CONSTANT, PartKey, Weight
from truestep.counting.presence import Presence
from truestep.counting.verdicts import SAMPLES, SUM
from truestep.devices.randomness import preserved
from truestep.model.objectives.base import PassResult
from truestep.model.watch_pauses import WatchPauses
from truestep.optim.gradients import Gradients
from truestep.step.passes import BatchPasses
from truestep.step.plan import Pass, StepPlan, inverse
from truestep.step.read_totals import (
    BatchSums,
    PartSums,
    ReadTotals,
    is_in_proportion,
    is_same_in_each_batch,
    new_read_totals,
    parts_to_check,
)
from truestep.step.totals import Outcome, StepNames, Totals, times
from truestep.step.weighing import is_zero

logger = logging.getLogger("truestep")


class OutOfProportion(RuntimeError):
    """Raised if one weight for each batch was wrong, as the loss's means have unrelated counts.

    The step is then run again, with all batches counted before the first backward pass.
    """


class ReadPasses(BatchPasses):
    """Passes that weigh each mean in a batch's loss by its item count, as read from the pass.

    Attributes:
        counts_first: Whether a step's counts are taken before its first backward pass.
        has_compared: Whether the host has had to read counts from the device, to compare them.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self.counts_first = self.has_compared = False
        self._items_per_sample = self.zero.clone()
        """A decaying maximum of the steps' items for each sample. It is 0 before the first step."""
        # A rank can't run a step again by itself if the forward passes hold collectives.
        may_pause = not (self.model.compiles or self.engine.needs_equal_passes)
        self._pauses = WatchPauses(self.model.network, is_on=may_pause)

    @contextlib.contextmanager
    def _begun(self, plan: StepPlan) -> Iterator[Totals]:
        self._counts: dict[PartKey, tuple[Weight, Weight]] | None = None
        """For each part, its count in this step on all ranks and on this rank, if counted first."""
        self._provisional: Tensor | None = None
        is_late = self.counting.items_per_sample is not None
        with self._pauses.applied():
            if self.counts_first and (max(plan.batches_by_rank) > 1 or not plan.passes):
                self._take_counts(self._count_all(plan))
            elif is_late and not (self.counts_first or plan.is_one_batch):
                self._provisional = self._provisional_total(plan.items[0].total)
            yield new_read_totals(self.zero, self.engine.ranks, sum(plan.batches_by_rank))

    def _counted(self, result: PassResult, each: Pass, plan: StepPlan) -> list[CountedPart]:
        self._pauses.check(result.parts or {}, matters=not plan.is_one_batch)
        return self.counting.counted(result, each.counts, each.samples)

    def _batch_of(self, each: Pass) -> Any:
        """Return the batch, copied if the network writes to it, since the step may be run again."""
        is_written = self.counting.writes_to_batch
        return map_tensors(Tensor.clone, each.batch) if is_written else each.batch

    def _count_all(self, plan: StepPlan) -> list[tuple[Pass, list[CountedPart]]]:
        """Run a forward pass on each batch only to count the items of each mean in its loss.

        The user's state and the random generators are restored afterwards, for the real passes.
        """
        before, counts = self.state.snapshot(), []
        try:
            with preserved(self.engine.ranks.device):
                for each in plan.passes:
                    with self.engine.for_batch(each.place):
                        counts.append((each, self._count(each, plan)))
                    self.engine.abandon_pass()
        finally:
            before.put_back()
        return counts

    def _count(self, each: Pass, plan: StepPlan) -> list[CountedPart]:
        """Run a forward pass, and return the loss's summands with their counts but without values.

        The values would keep the autograd graph in memory.
        """
        result = self.objective.training_pass(self.model, self._batch_of(each), False, True)
        counted = self._counted(result, each, plan)
        return [c._replace(part=c.part._replace(base=None, factors=())) for c in counted]

    def _take_counts(self, batches: Sequence[tuple[Pass, Sequence[CountedPart]]]) -> None:
        """Total each loss summand's items over these batches and all ranks, in `_counts`."""
        batches = [(each, counted) for each, counted in batches if not each.is_filler]
        counts = [(part.key, part.count) for _, counted in batches for part in counted]
        totals = local = _sum_by_key(counts)
        self._presence, ranks = Presence(), self.engine.ranks.data
        for each, counted in batches:
            self._presence.add(counted, each.samples)
        if not ranks.is_alone:
            every = ranks.gather(([(key, float(n)) for key, n in counts], self._presence))
            totals = _sum_by_key([pair for pairs, _ in every for pair in pairs])
            self._presence = Presence.of_all(presence for _, presence in every)
        self._counts = {key: (total, local.get(key, 0.0)) for key, total in totals.items()}

    def _provisional_total(self, samples: Weight) -> Tensor:
        """Return an estimate of the step's items, to divide the losses by until the total is known.

        It errs high, so that fp16 gets its usual loss scale or less. It is a power of two: dividing
        by one is exact, so the estimate changes no bit of the result.
        """
        # The trial's figure differs after a resume, so a graph must not hold it.
        known = self._items_per_sample
        guess = None if is_recording() else self.counting.items_per_sample
        per_sample = torch.where(known > 0, known, guess or 1.0)
        return (per_sample * samples).clamp(min=2.0**-60).log2().ceil().exp2()

    def _weighed(
        self, result: PassResult, each: Pass, plan: StepPlan, totals: ReadTotals
    ) -> tuple[Tensor, Weight]:
        counted = self._counted(result, each, plan)
        if self._counts is None and self.counts_first:
            self._take_counts([(each, counted)])
        first, values = first_part(counted), [part.total() for part in counted]
        if not each.is_filler:
            weight = float(each.samples) if self._provisional is None else first.count
            totals.add_batch(counted, values, weight, first.items, each.samples, each.place)
        share = self._share(first, first, each, plan)
        if self._observed_scale is not None:  # The optimizer got it before the count was known.
            per_item = self.zero + (share if first.is_sum else share * inverse(first.items))
            self._observed_scale.copy_(self.scale.value * per_item.where(per_item > 0, 1))

        kept = [pair for pair in zip(counted, values, strict=True) if not is_zero(pair[0].count)]
        has_gradient = any(getattr(value, "requires_grad", False) for _, value in kept)
        if len(kept) < len(counted) and not has_gradient:
            return self._without_gradient(result)
        if _needs_no_rebuilding(counted, plan):
            return functools.reduce(torch.add, result.terms.values()), share
        loss = self.zero
        for part, value in kept:
            factor = share if part is first else self._share(part, first, each, plan)
            loss = loss + value * (factor if part.is_sum else factor * inverse(part.count))
        return self.engine.in_place_of(list(result.terms.values()), loss), 1.0

    def _share(self, part: CountedPart, first: CountedPart, each: Pass, plan: StepPlan) -> Weight:
        """Return the weight in the step's gradient of `part`, one mean or sum in this batch's loss.

        `first` is the loss's first such summand. Unless the step was counted ahead, all summands
        that are no sums get one weight, from the count of `first` or from the batch's samples.
        """
        factor_of = self.engine.gradient_factor
        if each.is_filler:
            return 0.0
        if part.is_sum or plan.is_one_batch:
            return factor_of(1.0)
        if self._counts is not None:
            total, local = self._counts.get(part.key, (part.count, part.count))
            share = part.count * inverse(total) * self._presence.share(part.key)
            return share * factor_of(total * inverse(local))
        if self._provisional is not None:
            return times(first.count / self._provisional, float(factor_of(1.0)))
        return each.shares[0] * factor_of(plan.items[0].total_over_local)  # type: ignore[operator]

    def conclude(
        self, plan: StepPlan, totals: Any, names: StepNames, sums: Tensor, gradients: Gradients
    ) -> Outcome:
        values, logged = totals.unpacked(names, sums)
        local, local_parts = totals.local_sums(names)
        batches, parts = totals.global_sums(names, values)
        if self._counts is None and not plan.is_one_batch:
            self._require_proportion(names, batches, parts)
        if (provisional := self._provisional) is not None:
            count = self.zero + self.engine.items_in_update(batches.weight, local.weight)
            gradients.divide(torch.where(count > 0, count / provisional, 1))
            latest = (self.zero + batches.weight * inverse(plan.items[0].total)).nan_to_num(0, 0)
            torch.maximum(latest, self._items_per_sample * 0.9, out=self._items_per_sample)
        loss, terms = totals.terms_of(names, parts, self._shares(names, batches, parts))
        local_loss = loss
        if totals.is_shared:
            shares = self._shares(names, local, local_parts)
            local_loss, _ = totals.terms_of(names, local_parts, shares)
        by_key = zip(names.parts, parts, strict=True)
        return Outcome(
            loss=loss,
            local_loss=local_loss,
            terms=terms + logged,
            weight=batches.items,
            items=self.engine.items_in_update(batches.items, local.items),
            has_targets=sum((p.count for key, p in by_key if key.source != CONSTANT), 0.0) > 0,
        )

    def _shares(
        self, names: StepNames, batches: BatchSums, parts: Sequence[PartSums]
    ) -> list[Weight]:
        """Return, for each loss summand, the share of the step's samples whose batch had it."""
        if self._counts is not None:
            return list(map(self._presence.share, names.parts))
        return [part.samples * inverse(batches.samples) for part in parts]

    def _require_proportion(
        self, names: StepNames, batches: BatchSums, parts: Sequence[PartSums]
    ) -> None:
        by_samples = self._provisional is None
        for index in parts_to_check(names, by_samples=by_samples):
            part, kind = parts[index], names.parts[index].kind
            counts = part.count, batches.weight
            self.has_compared |= any(isinstance(n, Tensor) and not is_readable(n) for n in counts)
            if kind == SAMPLES and is_same_in_each_batch(part):
                continue
            if (kind == SUM and not by_samples) or not is_in_proportion(part, batches):
                raise OutOfProportion(
                    "The counts of the loss's terms are out of proportion, and the step can't be "
                    "run again. Give each term its count in a truestep.Objective."
                )

    def remedy(self, error: Exception) -> Applied | None:
        if self.counts_first or not isinstance(error, OutOfProportion):
            return self._pauses.remedy(error)
        self.counts_first = True
        return Applied(self._announce, functools.partial(setattr, self, "counts_first", False))

    def _announce(self) -> None:
        if self.engine.ranks.rank == 0:
            logger.warning(
                "The counts of the loss's terms are out of proportion, so the step was run again. "
                "From here on the batches are counted before the first backward pass, which under "
                "accumulation takes a forward pass more. Declaring the counts, with loss_weight or "
                "the count of a truestep.Objective, saves that work."
            )

    def shared_state(self) -> dict[str, Any]:
        return {
            "items_per_sample": float(self._items_per_sample),
            "counts_first": self.counts_first,
        }

    def restore(self, saved: SavedState) -> None:
        self._items_per_sample.fill_(saved.entries.get("items_per_sample", 0.0))
        self.counts_first = saved.entries.get("counts_first", False)


def _sum_by_key(counts: Sequence[tuple[PartKey, Weight]]) -> dict[PartKey, Weight]:
    sums: dict[PartKey, Weight] = {}
    for key, count in counts:
        sums[key] = sums[key] + count if key in sums else count
    return sums


def _needs_no_rebuilding(counted: Sequence[CountedPart], plan: StepPlan) -> bool:
    """Return whether backward can start from the user's terms, with one factor for them all.

    If not, the loss is built again from its means and sums, each with its own weight. A sum that is
    divided by a count of 0 has NaN gradients, so the user's terms serve only where the host knows
    that no such count is 0.
    """
    if all(part.key.source == RETURNED for part in counted):
        return plan.is_one_batch or isinstance(counted[0].count, float)
    if len(counted) == 1 and (plan.is_one_batch or not counted[0].weighting.factors):
        return True
    are_known = all(isinstance(part.count, float) and part.count for part in counted)
    return are_known and (plan.is_one_batch or len(counted) == 1)
