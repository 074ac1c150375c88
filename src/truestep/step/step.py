"""The one training step."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.stateful import SavedState, Stateful, Write
from truestep.model.buffers import Buffers
from truestep.model.network import NetworkWithLoss
from truestep.model.recurrent import layer_by_layer
from truestep.optim.clipping import Clip
from truestep.optim.ema import MovingAverage
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters
from truestep.optim.rates import LearningRates
from truestep.optim.update import Update, held_parameters
from truestep.parallel.engine import Engine
from truestep.precision.loss_scale import LossScale
from truestep.step.guard import StepGuard, StepOutput
from truestep.step.passes import Passes
from truestep.step.plan import StepPlan
from truestep.step.result import Figures
from truestep.step.spikes import SpikeFilter
from truestep.step.totals import TermNames, Totals


@dataclasses.dataclass(eq=False)
class Step(Stateful):
    """Forward and backward for each batch, then the update: all of it or none.

    Whether to skip is a tensor that each part is handed. Nothing here branches on a value that
    the device computed, so the host never waits, and the step can be captured as a CUDA graph.

    The update is worked out as a list of writes, of which none is made before all are ready.

    With phases there is one of these for each, and `phase` is its place among them.
    """

    model: NetworkWithLoss
    engine: Engine
    buffers: Buffers
    passes: Passes
    scale: LossScale
    spikes: SpikeFilter
    clips: list[Clip]
    masters: Masters
    update: Update
    rates: LearningRates
    average: MovingAverage
    guard: StepGuard
    phase: int

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())
        has_state = self.engine.ranks.device.has_rnn_dropout_state
        self._rnn_layers = layer_by_layer(self.model if has_state else nn.Module())
        self._signature: list[Any] | None = None
        self._others: tuple[list[int], list[nn.Parameter]] = [], []
        self.version = 0
        """Counts the changes to which tensors the step works on."""

    def __call__(self, plan: StepPlan, reseed: Callable[[], None]) -> StepOutput:
        """If this raises, it has been undone, and may be called again."""
        self.buffers.remember()
        try:
            with self.guard.interruptible():
                totals, names = self._accumulate_gradients(plan, reseed)
            with torch.no_grad():
                figures, writes = self._work_out_update(plan, totals, names)
                self.guard.write(writes)
        except BaseException:
            if not self.guard.is_partial:
                self.undo(reseed)
            raise
        if self.rates.needs_host:
            with self.guard.holding_errors():
                self.rates.catch_up()
        return StepOutput(figures, names, totals.outputs)

    @torch.enable_grad()
    def _accumulate_gradients(
        self, plan: StepPlan, reseed: Callable[[], None]
    ) -> tuple[Totals, TermNames]:
        def attempt() -> Totals:
            with self._rnn_layers.applied(), self.model.recomputing():
                return self.passes(plan)

        self._drop_gradients()
        self.passes.names.begin_step()
        totals = self.model.with_fallbacks(attempt, partial(self.undo, reseed))
        return totals, self.passes.names.agreed(totals.names)

    def _work_out_update(
        self, plan: StepPlan, totals: Totals, names: TermNames
    ) -> tuple[Tensor, list[Write]]:
        self.masters.take_gradients()
        divisor = None if self.scale.is_one else self.scale.value
        gradients = Gradients(self.update.parameters(), divisor, totals.loss.device)
        sums, finite_checks = self.engine.reduce(
            totals.packed(names), self.buffers, gradients, plan.leader
        )
        plan.confirm()
        outcome = self.passes.conclude(plan, totals, names, sums, gradients)
        norm = gradients.norm()
        zero = self.passes.zero
        finite = sum(finite_checks, outcome.loss + norm).mul_(zero) == zero
        has_targets = outcome.has_targets
        usable = finite if has_targets is True else finite & has_targets
        applied, spike, spike_writes = self.spikes.judge(norm, usable)
        skip = (~applied).float()

        rates = self.rates.current()
        figures = Figures(
            loss=outcome.loss,
            local_loss=outcome.local_loss,
            weight=zero + outcome.weight,
            applied=applied,
            spike=spike,
            loss_scale=self.scale.value,
            grad_norm=norm,
            lr=rates[0],
        )
        stacked = torch.stack([*figures, *outcome.terms])

        for clip in self.clips:
            clip._apply(gradients)
        return stacked, [
            *self.update.writes(gradients, rates, skip, outcome.items),
            partial(self.buffers.keep_if, applied),
            partial(self.engine.after_update, applied, self._updates, gradients.candidates),
            self.masters.write_network,
            *self.average.writes(applied, skip, self.phase),
            *self.rates.writes(applied, self._updates),
            *self.scale.writes(usable, has_targets),
            *spike_writes,
        ]

    def undo(self, reseed: Callable[[], None]) -> None:
        """Put back all that the passes have changed, so that they can be run again."""
        self.engine.abandon_pass()
        self._drop_gradients()
        self.buffers.undo()
        if not self.update.undo():
            self.guard.is_partial = True
        reseed()

    def _drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def others(self) -> list[nn.Parameter]:
        """The parameters that its optimizers don't hold, for which a phase needs no gradients."""
        if (sizes := self.update.group_sizes()) != self._others[0]:
            own = {p for each in self.update.optimizers for p in held_parameters(each)}
            self._others = sizes, [p for p in self._parameters if p not in own]
        return self._others[1]

    def idle_output(self, updates: int, epoch: int) -> StepOutput:
        """The figures of a step in which this phase is not due."""
        self.rates.prepare(updates, epoch)
        zero = self.passes.zero
        nan, rate = zero + torch.nan, self.rates.current()[0]
        figures = Figures(nan, nan, zero, zero + 1, zero, self.scale.value, nan, rate)
        return StepOutput(torch.stack(figures), TermNames(), None)

    def prepare(self, updates: int, epoch: int) -> None:
        """The host's share: take in whatever the user has changed since the last step."""
        trainable = (p.requires_grad for p in self._parameters)
        signature = [self.model.memory_format.signature, self.passes.counting.version, *trainable]
        signature += self.update.group_sizes()
        if signature != self._signature:
            self.version += 1
            self.engine.watch_trainable()
            self.masters.adopt()
            self.masters.follow_network()
            self.average.start()
            self._signature = signature
        elif self.masters.of:
            self.masters.follow_network()
        self.rates.prepare(updates, epoch)
        self._updates = updates

    @property
    def needs_host(self) -> bool:
        """Whether some part decides on the host, and so must know of every skip at once."""
        return not self.update.is_fused or self.rates.needs_host or self.engine.needs_host

    def reset(self) -> None:
        """Have the next `prepare` look at everything afresh."""
        self._signature = None

    def restore(self, saved: SavedState) -> None:
        self.reset()
