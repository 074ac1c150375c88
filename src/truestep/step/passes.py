"""The forward and backward passes of a step."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from truestep._support.stateful import Stateful
from truestep._support.tensors import detached
from truestep.counting.counting import Counting
from truestep.counting.parts import Weight
from truestep.model.objectives.base import BaseObjective, PassResult
from truestep.model.objectives.figures import LoggedFigures
from truestep.optim.gradients import Gradients
from truestep.optim.update import Update
from truestep.parallel.engine import Engine
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import LossScale
from truestep.state.buffers import Buffers
from truestep.state.snapshot import Snapshot
from truestep.state.user_state import UserState
from truestep.step.names import NameAgreement
from truestep.step.plan import Pass, StepPlan
from truestep.step.totals import Outcome, StepNames, Totals, new_totals, times


@dataclasses.dataclass(eq=False)
class Passes(Stateful):
    """The base class for running a step's forward and backward passes on this rank.

    They leave the gradient of the step's loss in `.grad`, multiplied by the loss scale.
    """

    objective: BaseObjective
    counting: Counting
    precision: Precision
    engine: Engine
    state: UserState
    buffers: Buffers
    scale: LossScale
    update: Update
    names: NameAgreement

    def __post_init__(self) -> None:
        self.model, device = self.engine.model, self.engine.ranks.device
        self.zero = self.scale.value.new_zeros((), dtype=device.widest)
        self._factor: Weight = 1.0
        self._observed_scale: Tensor | None = None

    def __call__(self, plan: StepPlan, before: Snapshot) -> Totals:
        """Run this rank's passes. `before` is the snapshot of the user's state from before them."""
        raise NotImplementedError

    def remedy(self, error: Exception) -> Any:
        """If running the passes in another way may avoid `error`, switch to that way for a retry.

        Returns an `Applied` that announces or reverts the switch, or else None, as here.
        """

    def local_names(self, totals: Totals) -> Callable[[], StepNames]:
        """Return a function that names the loss terms, figures and buffers this rank must share."""
        if self.engine.ranks.size == 1:
            return totals.names
        return lambda: totals.names()._replace(buffers=self.buffers.changing_large())

    def conclude(
        self, plan: StepPlan, totals: Totals, names: StepNames, sums: Tensor, gradients: Gradients
    ) -> Outcome:
        """Return the step's loss, terms and item counts over all ranks.

        `sums` is the all-reduced `totals.packed(names)`. A subclass may also rescale `gradients`.
        """
        (loss, *terms), logged = totals.unpacked(names, sums)
        first, *others = plan.items[: self.counting.rules_with_terms]
        return Outcome(
            loss=loss,
            local_loss=times(totals.loss, self._total_over_local(plan)),
            terms=terms + logged,
            weight=first.total,
            items=self.engine.items_in_update(first.total, first.local),
            has_targets=sum((items.total for items in others), first.total) > 0,
        )

    def _total_over_local(self, plan: StepPlan) -> Weight:
        return plan.items[0].total_over_local

    def _backward(self, loss: Tensor) -> None:
        """Run backward from `loss` times the loss scale and the batch's weight, `_factor`."""
        factor = times(self.scale.value, self._factor)
        self.precision.backward(
            loss, factor if factor.dtype == loss.dtype else factor.to(loss.dtype)
        )

    @contextlib.contextmanager
    def _undone(self) -> Iterator[None]:
        """Undo on exit what a pass in the block has done to buffers and other state of the user's.

        It is for a filler: a pass without weight, which a rank runs only to join collectives.
        """
        before = self.state.snapshot()
        yield
        before.put_back()

    def _observed(self, each: Pass, per_item: Weight) -> contextlib.AbstractContextManager[Any]:
        """Return a context in which optimizers such as THOR record layers' inputs and gradients.

        `per_item` is the weight of one item's loss in what goes backward, before the loss scale.
        """
        self._observed_scale = None
        if not self.update.observers or each.is_filler:
            return contextlib.nullcontext()
        self._observed_scale = self.scale.value * per_item
        return self.update.observing(self._observed_scale)


class BatchPasses(Passes):
    """Passes for a loss that is computed batch by batch, with counts that are known ahead.

    Backward starts from the batch's share of the step's mean. If it started from the batch's count,
    thousands of targets would overflow fp16 at a far smaller loss scale.
    """

    def __call__(self, plan: StepPlan, before: Snapshot) -> Totals:
        items, engine = plan.items[0], self.engine
        per_item = items.share_of_item * engine.gradient_factor(items.total_over_local)
        with self._begun(plan) as totals:
            for each in plan.passes:
                forward = functools.partial(self._forward, each, plan, totals)
                with (
                    self._undone() if each.is_filler else contextlib.nullcontext(),
                    engine.for_batch(each.place),
                    engine.one_pass(last=each is plan.passes[-1], weightless=each.is_filler),
                    self._observed(each, per_item),
                ):
                    self._backward(engine.forward(forward))
        return totals

    def _begun(self, plan: StepPlan) -> contextlib.AbstractContextManager[Totals]:
        """Return a context that surrounds all passes of a step, and gives its empty totals."""
        totals = new_totals(self.zero, self.engine.ranks, sum(plan.batches_by_rank))
        return contextlib.nullcontext(totals)

    def _forward(self, each: Pass, plan: StepPlan, totals: Totals) -> Tensor:
        with LoggedFigures() as logged:
            result = self.objective.training_pass(
                self.model, self._batch_of(each), plan.keeps_outputs, self.counting.reads
            )
        totals.begin_batch(each.place)
        loss, self._factor = self._weighed(result, each, plan, totals)
        if not each.is_filler:
            totals.add_logged(logged, each.samples)
        if plan.keeps_outputs and each is plan.last_with_samples:
            totals.outputs = detached(result.outputs)
        if each is plan.passes[-1]:
            self.names.announce(self.local_names(totals))
        return loss

    def _batch_of(self, each: Pass) -> Any:
        return each.batch

    def _weighed(
        self, result: PassResult, each: Pass, plan: StepPlan, totals: Any
    ) -> tuple[Tensor, Weight]:
        """Add a batch's terms to `totals`, and return its loss and the weight to run backward with.

        The weight makes the batches' gradients add up to that of the whole step's loss.
        """
        self.counting.check_terms(result)
        by_rule: dict[int, Tensor] = {}
        for name, term in result.terms.items():
            index = self.counting.rule_index(name)
            if (share := each.shares[index]) is not None:
                by_rule[index] = by_rule[index] + term if index in by_rule else term
                if not each.is_filler:
                    totals.add_term(name, term, share)
        factor_of = self.engine.gradient_factor
        parts = [
            (loss, each.shares[index] * factor_of(plan.items[index].total_over_local))  # type: ignore[operator]
            for index, loss in by_rule.items()
        ]
        if not parts:
            return self._without_gradient(result)
        if len(parts) == 1:
            return parts[0]
        return sum((loss * factor for loss, factor in parts), self.zero), 1.0

    def _without_gradient(self, result: PassResult) -> tuple[Tensor, Weight]:
        return self.engine.without_gradient(sum(result.terms.values(), self.zero)), 0.0
