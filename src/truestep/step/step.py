"""The training step: forward and backward passes, the decision to skip, and the update."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from truestep._support.stateful import SavedState, Stateful, Write
from truestep.counting.parts import Weight
from truestep.model.network import NetworkWithLoss
from truestep.model.recomputation import Recomputation
from truestep.model.recurrent import layer_by_layer
from truestep.optim.clipping import Clip
from truestep.optim.ema import MovingAverage
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters
from truestep.optim.rates import LearningRates
from truestep.optim.update import Update, held_parameters
from truestep.parallel.engine import Engine
from truestep.precision.loss_scale import LossScale
from truestep.state.buffers import Buffers
from truestep.state.snapshot import Snapshot
from truestep.state.user_state import UserState
from truestep.step.guard import StepGuard, StepOutput
from truestep.step.passes import Passes
from truestep.step.plan import StepPlan
from truestep.step.result import Figures
from truestep.step.spikes import SpikeFilter
from truestep.step.totals import TermNames, Totals


class Decision(NamedTuple):
    """What a step's passes have led to: its results, and all that its update needs.

    Attributes:
        applied: A scalar that is false if the step is skipped.
        skip: The opposite of `applied`, as the float that the fused kernels take.
        usable: A scalar that is true if the step has targets and is finite, even if it is a spike.
        rates: The learning rate of each parameter group.
        items: How many items this rank's gradient is the mean of.
        spike_state: The next state of the `SpikeFilter`.
    """

    output: StepOutput
    gradients: Gradients
    applied: Tensor
    skip: Tensor
    usable: Tensor
    has_targets: Tensor | bool
    rates: Tensor
    items: Weight
    spike_state: Tensor | None


Decide = Callable[[StepPlan, Snapshot], Decision]


@dataclasses.dataclass(eq=False)
class Step(Stateful):
    """Runs forward and backward for each batch, and then applies all of the update or none of it.

    Whether to skip the update is a flag on the device, which the optimizers, the EMA, the schedule
    and the loss scale are given. This class never reads a value that the device computed. So with
    fused optimizers the host need not wait, and the step can be captured as a CUDA graph.

    The update is prepared as a list of functions, and none is called before all are ready.

    A trainer with phases (objectives with their own optimizers, as in a GAN) has a `Step` for each,
    and `phase` is its index.
    """

    model: NetworkWithLoss
    engine: Engine
    state: UserState
    buffers: Buffers
    recomputation: Recomputation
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
        self.before: Snapshot | None = None
        """After a call that has raised, the snapshot of the user's state that a retry restores."""
        self.version = 0
        """A number that rises whenever the step starts to work on other tensors."""

    def __call__(self, plan: StepPlan, decide: Decide | None = None) -> StepOutput:
        """Run the step. If this raises, all tensors are as before, and it may be called again.

        `decide` stands in for the method of that name. The sink on a CPU gives compiled code.
        """
        self.buffers.follow_modules()
        before = self.before = self.state.before_passes()
        try:
            decision = (decide or self.decide)(plan, before)
            with torch.no_grad():
                writes = self._writes(decision, before)
                with self.rates.scaled_in_groups():
                    self.guard.write(writes)
        except BaseException:
            if not self.guard.is_partial:
                self._undo(before)
            raise
        self.before = None
        if self.rates.needs_host:
            with self.guard.holding_errors():
                self.rates.catch_up()
        return decision.output

    def decide(self, plan: StepPlan, before: Snapshot) -> Decision:
        """Run the passes, reduce and clip their gradients, and decide whether to apply them."""
        with (
            self.guard.interruptible(),
            torch.enable_grad(),
            self._rnn_layers.applied(),
            self.passes.objective.around_passes(),
            self.recomputation.applied(),
            self.model.memory_format.watched(),
        ):
            self.drop_gradients()
            self.engine.begin_passes(plan.batches_by_rank, before)
            totals = self.passes(plan, before)
        with torch.no_grad():
            return self._judge(plan, totals, before)

    def _judge(self, plan: StepPlan, totals: Totals, before: Snapshot) -> Decision:
        names = self.passes.names.agreed(self.passes.local_names(totals))
        self.engine.end_passes()
        before.keep_buffers_in_place()
        self.engine.share_state(self.buffers, names.buffers, plan.leader)
        self.masters.take_gradients()
        divisor = None if self.scale.is_one else self.scale.value
        gradients = Gradients(self.update.parameters(), divisor, totals.loss.device)
        sums, finite_checks = self.engine.reduce(
            totals.packed(names), self.buffers, gradients, plan.leader
        )
        outcome = self.passes.conclude(plan, totals, names, sums, gradients)
        norm = gradients.norm()
        zero = self.passes.zero
        finite = sum(finite_checks, outcome.loss + norm).mul_(zero) == zero
        has_targets = outcome.has_targets
        usable = finite if has_targets is True else finite & has_targets
        applied, spike, spike_state = self.spikes.judge(norm, usable)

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
            checksum=self.engine.checksum(gradients, zero),
        )
        stacked = torch.stack([*figures, *outcome.terms])
        output = StepOutput(stacked, TermNames(names.losses, names.logged), totals.outputs)
        for clip in self.clips:
            clip._apply(gradients)
        flags = applied, (~applied).float(), usable, has_targets
        return Decision(output, gradients, *flags, rates, outcome.items, spike_state)

    def _writes(self, decision: Decision, before: Snapshot) -> list[Write]:
        gradients, applied, skip = decision.gradients, decision.applied, decision.skip
        writes: list[Write] = [
            *self.update.writes(gradients, decision.rates, skip, decision.items),
            *before.undo_unless(applied),
            partial(self.engine.after_update, applied, self._updates, gradients.candidates),
            *self.masters.writes(),
            *self.average.writes(applied, skip, self.phase),
            *self.rates.writes(applied, self._updates),
            *self.scale.writes(decision.usable, decision.has_targets),
            *self.spikes.writes(decision.spike_state),
        ]
        return self.update.merged(writes, gradients)

    def _undo(self, before: Snapshot) -> None:
        self.engine.abandon_pass()
        self.drop_gradients()
        before.put_back_tensors()
        if not self.update.undo():
            self.guard.is_partial = True

    def drop_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def other_parameters(self) -> list[nn.Parameter]:
        """Return the parameters that this step's optimizers don't hold, to freeze while it runs.

        In a GAN's generator step, for example, those are the discriminator's.
        """
        if (sizes := self.update.group_sizes()) != self._others[0]:
            held = {p for each in self.update.optimizers for p in held_parameters(each)}
            self._others = sizes, [p for p in self._parameters if p not in held]
        return self._others[1]

    def idle_output(self, updates: int, epoch: int) -> StepOutput:
        """Return a placeholder output, with a NaN loss, for a step in which this does not run.

        It has the current learning rate and loss scale, and does not count as a skip.
        """
        self.rates.prepare(updates, epoch)
        zero = self.passes.zero
        nan, rate = zero + torch.nan, self.rates.current()[0]
        figures = Figures(nan, nan, zero, zero + 1, zero, self.scale.value, nan, rate, zero)
        return StepOutput(torch.stack(figures), TermNames(), None)

    def prepare(self, updates: int, epoch: int) -> None:
        """Set the coming step's learning rates, and adapt to the user's changes since the last.

        Loaded weights reach the fp32 master weights. Newly unfrozen parameters get an
        average, a master weight and gradient synchronisation, as far as those are in use.
        """
        trainable = (p.requires_grad for p in self._parameters)
        signature = [self.model.memory_format.signature, *trainable]
        signature += self.update.group_sizes()
        if signature != self._signature:
            self.version += 1
            held = (p for each in self.update.optimizers for p in held_parameters(each))
            self.state.leave_to_optimizers(p for p in held if p.requires_grad)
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
        """Whether the optimizers, schedule or strategy need the host to see each skip at once."""
        return not self.update.is_fused or self.rates.needs_host or self.engine.needs_host

    def reset(self) -> None:
        """Make the next `prepare` set everything up again, as it does before the first step."""
        self._signature = None

    def restore(self, saved: SavedState) -> None:
        self.reset()
