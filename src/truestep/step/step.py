"""The one training step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support.stateful import SavedState, Stateful
from truestep._support.tree import map_tensors
from truestep.model.buffers import Buffers
from truestep.model.network import NetworkWithLoss
from truestep.optim.clipping import Clip
from truestep.optim.ema import MovingAverage
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters
from truestep.optim.rates import LearningRates
from truestep.optim.update import Update
from truestep.parallel.engine import Engine
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import LossScale
from truestep.step.plan import StepPlan
from truestep.step.result import Figures


@dataclasses.dataclass(eq=False)
class Step(Stateful):
    """Forward and backward for each batch, then the update: all of it or none.

    Whether to skip is a tensor that each part is handed. Nothing here branches on a value that
    the device computed, so the host never waits, and the step can be captured as a CUDA graph.
    """

    model: NetworkWithLoss
    precision: Precision
    engine: Engine
    buffers: Buffers
    scale: LossScale
    clips: list[Clip]
    masters: Masters
    update: Update
    rates: LearningRates
    average: MovingAverage

    def __post_init__(self) -> None:
        self._parameters = list(self.model.parameters())
        self._signature: list[Any] | None = None
        self.version = 0
        """Counts the changes to which tensors the step works on."""
        self._zero = self.scale.value.new_zeros((), dtype=torch.float64)

    def __call__(self, plan: StepPlan, reseed: Callable[[], None]) -> tuple[Tensor, Any]:
        """Returns the step's `Figures`, stacked, and the outputs of its last batch."""
        self.buffers.remember()
        local_loss, outputs = self.model.memory_format.with_fallback(
            lambda: self._passes(plan), undo=lambda: self._start_over(reseed)
        )
        with torch.no_grad():
            self.masters.take_gradients()
            divisor = None if self.scale.is_one else self.scale.value
            gradients = Gradients(self.update.parameters(), divisor, local_loss.device)
            loss, finite_checks = self.engine.reduce(
                local_loss, self.buffers, gradients, plan.leader
            )
            norm = gradients.norm()
            finite = torch.stack([loss, norm, *finite_checks]).mul_(0).sum() == 0
            has_targets = plan.total_weight > 0
            applied = finite if has_targets is True else finite & has_targets
            skip = (~applied).float()

            rates = self.rates.current()
            figures = Figures(
                loss=loss,
                local_loss=_times(local_loss, plan.total_over_own),
                weight=self._zero + plan.total_weight,
                applied=applied,
                loss_scale=self.scale.value,
                grad_norm=norm,
                lr=rates[0],
            )
            stacked = torch.stack(figures)

            for clip in self.clips:
                clip._apply(gradients)
            items = self.engine.items_in_update(plan.total_weight, plan.own_weight)
            self.update(gradients, rates, skip, items)
            self.buffers.keep_if(applied)
            self.engine.after_update(applied, self._updates, gradients.candidates)
            self.masters.write_network()
            self.average.update(applied, skip)
            self.rates.advance(applied)
            self.scale.update(applied, has_targets)
        return stacked, outputs

    @torch.enable_grad()
    def _passes(self, plan: StepPlan) -> tuple[Tensor, Any]:
        """Accumulate the scaled gradients. Returns this rank's part of the step's loss."""
        for parameter in self._parameters:
            parameter.grad = None
        total, outputs = self._zero, None
        passes = len(plan.batches) + len(plan.fillers)
        for number, (batch, share) in enumerate(zip(plan.batches, plan.shares, strict=True), 1):
            with self.engine.one_pass(last=number == passes), self._observed(plan):
                loss = self.engine.forward(batch)
                # Backward starts from the batch's share of the mean. If it started from its
                # count, thousands of targets would overflow fp16 at a far smaller scale.
                factor = share * self.engine.gradient_factor(plan.total_over_own)
                self.precision.backward(loss, _times(self.scale.value, factor).to(loss.dtype))
            part = _times(loss.detach().double(), share)
            if isinstance(share, Tensor):
                part = part.where(share > 0, 0)  # The mean over no targets is NaN.
            total, outputs = part if number == 1 else total + part, self.model.outputs

        # Weightless passes keep this rank in step with the collectives of the others.
        for number, batch in enumerate(plan.fillers, len(plan.batches) + 1):
            self.buffers.collect()
            with self.engine.one_pass(last=number == passes, weightless=True):
                loss = self.engine.forward(batch)
                self.precision.backward(loss, torch.zeros_like(loss))
            self.buffers.restore(collected=True)
        self.model.outputs = None
        return total, map_tensors(Tensor.detach, outputs)

    def _start_over(self, reseed: Callable[[], None]) -> None:
        self.buffers.restore()
        for observer in self.update.observers:
            observer.zero_grad()
        reseed()

    def _observed(self, plan: StepPlan) -> contextlib.AbstractContextManager[Any]:
        if not self.update.observers:
            return contextlib.nullcontext()
        per_item = plan.share_of_item * self.engine.gradient_factor(plan.total_over_own)
        return self.update.observing(self.scale.value * per_item)

    def prepare(self, updates: int, epoch: int, *, between_steps: bool) -> None:
        """The host's share: take in whatever the user has changed since the last step.

        `between_steps` says that the step before and the one after are this loop's too, so that
        the weights may be left in whichever memory format is fastest.
        """
        memory_format = self.model.memory_format
        if between_steps and self.update.is_fusable():  # Other optimizers may call `.view`.
            memory_format.convert_weights(self._companions)
        else:
            memory_format.restore_weights()
        signature = [memory_format.signature, *(p.requires_grad for p in self._parameters)]
        if signature != self._signature:
            self._signature = signature
            self.version += 1
            self.engine.watch_trainable()
            self.masters.adopt()
            self.masters.follow_network()
            self.average.start()
        elif self.masters.of:
            self.masters.follow_network()
        self.rates.prepare(updates, epoch)
        self._updates = updates

    def _companions(self, weight: Tensor) -> Iterator[Any]:
        for optimizer in self.update.optimizers:
            yield from optimizer.state.get(weight, {}).values()
        average = self.average
        yield from (t for name, t in average.tensors.items() if average.live(name) is weight)

    @property
    def needs_host(self) -> bool:
        """Whether some part decides on the host, and so must know of every skip at once."""
        return not self.update.is_fused or self.rates.needs_host or self.engine.needs_host

    def reset(self) -> None:
        """Have the next `prepare` look at everything afresh."""
        self._signature = None

    def restore(self, saved: SavedState) -> None:
        self.reset()


def _times(tensor: Tensor, factor: Tensor | float) -> Tensor:
    """Most factors here are 1, and even a scalar's product is a kernel launch."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
