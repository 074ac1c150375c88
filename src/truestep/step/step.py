"""The one training step."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep.model.buffers import Buffers
from truestep.model.network import Forward
from truestep.optim.clipping import Clip
from truestep.optim.ema import Average
from truestep.optim.gradients import Gradients
from truestep.optim.masters import Masters
from truestep.optim.rates import Rates
from truestep.optim.update import Update
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Work
from truestep.precision.loss_scale import LossScale
from truestep.step.result import Figures


@dataclasses.dataclass(eq=False)
class Step:
    """Forward and backward for each batch, then the update: all of it or none.

    Whether to skip is a tensor that each part is handed. Nothing here branches on a value that
    the device computed, so the host never waits, and the step can be captured as a CUDA graph.
    """

    forward: Forward
    engine: Engine
    buffers: Buffers
    scale: LossScale
    clips: list[Clip]
    masters: Masters
    update: Update
    rates: Rates
    average: Average | None

    def __post_init__(self) -> None:
        self._parameters = list(self.forward.parameters())
        self._shape: list[bool] | None = None
        self.version = 0
        """Counts the changes to which tensors the step works on."""
        self._nothing = torch.zeros((), dtype=torch.float64, device=self.engine.ranks.device)

    def prepare(self, updates: int, epoch: int, weights_channels_last: bool) -> None:
        """The host's share: take in whatever the user has changed since the last step."""
        if weights_channels_last:
            self.forward.layout.convert_weights(self._companions)
        else:
            self.forward.layout.restore_weights()
        shape = [weights_channels_last, *(p.requires_grad for p in self._parameters)]
        if shape != self._shape:
            self._shape = shape
            self.version += 1
            self.engine.watch_trainable()
            self.masters.adopt()
            self.masters.follow_network()
            if self.average:
                self.average.start()
        elif self.masters.of:
            self.masters.follow_network()
        self.rates.prepare(updates, epoch)
        self._updates = updates

    def _companions(self, weight: Tensor) -> Iterator[Any]:
        for optimizer in self.update.optimizers:
            yield from optimizer.state.get(weight, {}).values()
        if average := self.average:
            yield from (t for name, t in average.tensors.items() if average.live(name) is weight)

    @property
    def needs_host(self) -> bool:
        """Whether some part decides on the host, and so must know of every skip at once."""
        return not self.update.is_fused or self.rates.needs_host or self.engine.ranks_differ

    def reset(self) -> None:
        """Have the next `prepare` look at everything afresh."""
        self._shape = None

    def __call__(self, work: Work, reseed: Callable[[], None]) -> tuple[Tensor, Any]:
        """Returns the step's `Figures`, stacked, and the outputs of its last batch."""
        self.buffers.remember()
        local_loss, outputs = self.forward.layout.in_any(
            lambda: self._passes(work), undo=lambda: self._start_over(reseed)
        )
        with torch.no_grad():
            self.masters.take_gradients()
            divisor = None if self.scale.is_one else self.scale.value
            gradients = Gradients(self.update.parameters(), divisor, local_loss.device)
            loss, witnesses = self.engine.reduce(work, local_loss, self.buffers, gradients)
            norm = gradients.norm()
            finite = torch.stack([loss, norm, *witnesses]).mul_(0).sum() == 0
            has_targets = work.total_weight > 0
            applied = finite if has_targets is True else finite & has_targets
            skip = (~applied).float()

            rates = self.rates.current()
            figures = Figures(
                loss=loss,
                local_loss=_times(local_loss, work.total_over_own),
                weight=self._nothing + work.total_weight,
                applied=applied,
                loss_scale=self.scale.value,
                grad_norm=norm,
                lr=rates[0],
            )
            stacked = torch.stack(figures)

            for clip in self.clips:
                clip._apply(gradients)
            items = work.own_weight if self.engine.ranks_differ else work.total_weight
            self.update(gradients, rates, skip, items)
            self.buffers.keep_if(applied)
            self.engine.after_update(applied, self._updates, gradients.candidates)
            self.masters.write_network()
            if self.average:
                self.average.update(applied, skip)
            self.rates.advance(applied)
            self.scale.update(applied, has_targets)
        return stacked, outputs

    @torch.enable_grad()
    def _passes(self, work: Work) -> tuple[Tensor, Any]:
        """Accumulate the scaled gradients. Returns this rank's part of the step's loss."""
        for parameter in self._parameters:
            parameter.grad = None
        total, outputs = self._nothing, None
        passes = len(work.batches) + len(work.fillers)
        for number, (batch, share) in enumerate(zip(work.batches, work.shares, strict=True), 1):
            with self.engine.one_pass(last=number == passes), self._observed(work):
                loss = self.engine.forward(batch)
                # From the batch's share of the mean. From its weight, thousands of targets would
                # overflow fp16 at a scale thousands of times smaller.
                factor = _times(self.scale.value, share * self.engine.gradient_factor(work))
                self.forward.precision.backward(loss, factor.to(loss.dtype))
            part = _times(loss.detach().double(), share)
            if isinstance(share, Tensor):
                part = part.where(share > 0, 0)  # The mean over no targets is NaN.
            total, outputs = part if number == 1 else total + part, self.forward.outputs

        # Weightless passes keep this rank in step with the collectives of the others.
        for number, batch in enumerate(work.fillers, len(work.batches) + 1):
            self.buffers.collect()
            with self.engine.one_pass(last=number == passes, weightless=True):
                loss = self.engine.forward(batch)
                self.forward.precision.backward(loss, torch.zeros_like(loss))
            self.buffers.restore(collected=True)
        self.forward.outputs = None
        if isinstance(outputs, Tensor):
            return total, outputs.detach()
        return total, tree_map_only(Tensor, Tensor.detach, outputs)

    def _start_over(self, reseed: Callable[[], None]) -> None:
        self.buffers.restore()
        for observer in self.update.observers:
            observer.zero_grad()
        reseed()

    def _observed(self, work: Work) -> contextlib.AbstractContextManager[Any]:
        if not self.update.observers:
            return contextlib.nullcontext()
        per_item = work.share_of_item * self.engine.gradient_factor(work)
        return self.update.observing(self.scale.value * per_item)


def _times(tensor: Tensor, factor: Tensor | float) -> Tensor:
    """Most factors here are 1, and even a scalar's product is a kernel launch."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
