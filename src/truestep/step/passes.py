"""The forward and backward passes of a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truestep._support.stateful import SavedState, Stateful
from truestep._support.tensors import detached
from truestep.errors import InputError
from truestep.model.buffers import Buffers
from truestep.model.counting.counting import Counting
from truestep.model.counting.rules import checked_count
from truestep.model.objectives.base import Weight
from truestep.model.objectives.figures import LoggedFigures
from truestep.optim.gradients import Gradients
from truestep.optim.update import Update
from truestep.parallel.engine import Engine
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import LossScale
from truestep.step.names import NameAgreement
from truestep.step.plan import Pass, StepPlan, inverse
from truestep.step.totals import Outcome, TermNames, Totals, times


@dataclasses.dataclass(eq=False)
class Passes(Stateful):
    """Accumulates an objective's scaled gradients over this rank's batches."""

    counting: Counting
    precision: Precision
    engine: Engine
    buffers: Buffers
    scale: LossScale
    update: Update
    names: NameAgreement

    def __post_init__(self) -> None:
        self.objective, self.model = self.counting.objective, self.engine.model
        self.zero = self.scale.value.new_zeros((), dtype=torch.float64)
        self._observed_scale: Tensor | None = None

    def __call__(self, plan: StepPlan) -> Totals:
        raise NotImplementedError

    def conclude(
        self, plan: StepPlan, totals: Totals, names: TermNames, sums: Tensor, gradients: Gradients
    ) -> Outcome:
        """`sums` is `totals.packed(names)`, summed over the ranks."""
        loss, terms = totals.unpacked(names, sums)
        first, *others = plan.items[: self.counting.rules_with_terms]
        return Outcome(
            loss=loss,
            local_loss=times(totals.loss, self._total_over_own(plan)),
            terms=terms,
            weight=first.total,
            items=self.engine.items_in_update(first.total, first.own),
            has_targets=sum((items.total for items in others), first.total) > 0,
        )

    def _total_over_own(self, plan: StepPlan) -> Weight:
        return plan.items[0].total_over_own

    def _backward(self, run: Callable[[], tuple[Tensor, Weight]]) -> None:
        """`run()` gives a loss, and the factor on it. Backward starts from that times the scale."""
        factors: list[Weight] = []

        def forward() -> Tensor:
            loss, factor = run()
            factors.append(factor)
            return loss

        loss = self.engine.forward(forward)
        factor = times(self.scale.value, factors[0])
        self.precision.backward(
            loss, factor if factor.dtype == loss.dtype else factor.to(loss.dtype)
        )

    def _observed(self, each: Pass, per_item: Weight) -> contextlib.AbstractContextManager[Any]:
        """`per_item` is the factor on one item's loss."""
        if not self.update.observers or each.is_filler:
            return contextlib.nullcontext()
        self._observed_scale = self.scale.value * per_item
        return self.update.observing(self._observed_scale)


class BatchPasses(Passes):
    """The passes of a loss that each batch has on its own.

    Backward starts from the batch's share of the mean. If it started from the batch's count,
    thousands of targets would overflow fp16 at a far smaller scale.
    """

    def __post_init__(self) -> None:
        super().__post_init__()
        self._items_per_sample = self.zero.clone()
        """Of the latest steps, for a loss that returns its own count. 0 before the first."""

    def __call__(self, plan: StepPlan) -> Totals:
        totals, items = Totals(self.zero), plan.items[0]
        if self.counting.is_late:
            totals.late_items, totals.provisional = self.zero, self._provisional(items.total)
            per_item = inverse(totals.provisional) * self.engine.gradient_factor(1.0)
        else:
            per_item = items.share_of_item * self.engine.gradient_factor(items.total_over_own)
        for number, each in enumerate(plan.passes, 1):
            if each.is_filler:
                self.buffers.collect()
            last = number == len(plan.passes)
            with (
                self.engine.one_pass(last=last, weightless=each.is_filler),
                self._observed(each, per_item),
            ):
                self._backward(functools.partial(self._forward, each, plan, totals))
            if each.is_filler:
                self.buffers.restore(collected=True)
        return totals

    def _forward(self, each: Pass, plan: StepPlan, totals: Totals) -> tuple[Tensor, Weight]:
        counting, objective = self.counting, self.objective
        with LoggedFigures() as logged:
            result = objective.training_pass(self.model, each.batch, plan.keeps_outputs)
        counting.check_terms(result.terms)
        shares, over_own = each.shares, [items.total_over_own for items in plan.items]
        if result.late_count is not None or counting.is_late:
            shares, over_own = [self._late_share(result.late_count, each, plan, totals)], [1.0]

        by_rule: dict[int, Tensor] = {}
        for name, term in result.terms.items():
            place = counting.place_of(name)
            if (share := shares[place]) is not None:
                by_rule[place] = by_rule[place] + term if place in by_rule else term
                if not each.is_filler:
                    totals.add_term(name, term, share)
        if not each.is_filler:
            totals.add_logged(logged, each.samples)
        if plan.keeps_outputs and each is plan.last_with_samples:
            totals.outputs = detached(result.outputs)
        if each is plan.passes[-1]:
            self.names.announce(totals.names)

        parts = [
            (loss, shares[place] * self.engine.gradient_factor(over_own[place]))  # type: ignore[operator]
            for place, loss in by_rule.items()
        ]
        if not parts:
            return self.engine.without_gradient(sum(result.terms.values(), self.zero)), 0.0
        if len(parts) == 1:
            return parts[0]
        return sum((loss * factor for loss, factor in parts), self.zero), 1.0

    def _late_share(self, count: Any, each: Pass, plan: StepPlan, totals: Totals) -> Weight | None:
        """A count over the provisional total. The step's divisor corrects that afterwards."""
        is_only_pass = len(plan.passes) == self.engine.ranks.data.size == 1
        if self.objective.count != "auto" or self.counting.is_declared:
            raise InputError(
                "A truestep.Loss has its own count, which contradicts the count, loss_weight or "
                "reduction that was given. Leave one of them out."
            )
        if count is None or not (self.counting.is_late or is_only_pass):
            raise InputError("The loss must be a truestep.Loss in every pass, or in none.")
        count = checked_count("truestep.Loss", count)
        items = self.zero + count
        if isinstance(count, Tensor):  # It can't be checked here, so let the step be skipped.
            items = items.where(items >= 0, torch.nan)
        if totals.provisional is None:
            totals.provisional = items.where(items > 0, 1)
            if self._observed_scale is not None:  # It was given out before the count was known.
                self._observed_scale.copy_(self.scale.value / totals.provisional)
        if not each.is_filler:
            totals.late_items = items if totals.late_items is None else totals.late_items + items
        if isinstance(count, float) and count == 0:
            return None
        return 0.0 if each.is_filler else items / totals.provisional

    def _provisional(self, samples: Weight) -> Tensor:
        """At least what the latest steps suggest, so that fp16 gets its usual scale or less.

        It is a power of two, by which multiplying is exact: its choice changes no bit.
        """
        known = self._items_per_sample
        per_sample = torch.where(known > 0, known, self.counting.finding.items_per_sample or 1.0)
        return (per_sample * samples).clamp(min=2.0**-60).log2().ceil().exp2()

    def conclude(
        self, plan: StepPlan, totals: Totals, names: TermNames, sums: Tensor, gradients: Gradients
    ) -> Outcome:
        if totals.late_items is None:
            return super().conclude(plan, totals, names, sums, gradients)
        total, own, known = sums[-1], totals.late_items, self._items_per_sample
        items = self.engine.items_in_update(total, own)
        gradients.divide(totals.correction(items).reciprocal())
        if self.counting.is_late:
            latest = (total * inverse(plan.items[0].total)).nan_to_num(0, 0)
            torch.maximum(latest, known * 0.9, out=known)
        loss, terms = totals.unpacked(names, sums)
        return Outcome(loss, totals.loss * totals.correction(own), terms, total, items, total > 0)

    def shared_state(self) -> dict[str, Any]:
        return {"items_per_sample": float(self._items_per_sample)} if self.counting.is_late else {}

    def restore(self, saved: SavedState) -> None:
        self._items_per_sample.fill_(saved.entries.get("items_per_sample", 0.0))
