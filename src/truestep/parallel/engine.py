"""What a strategy adds to the step. The base class is one process, which adds nothing."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.model.buffers import Buffers
from truestep.model.network import Forward
from truestep.model.objective import Weight
from truestep.optim.gradients import Gradients
from truestep.parallel.ranks import Answer, Ranks, Work


class Engine:
    name = "single"

    reduces_in_backward = False
    """Whether every rank needs at least one pass a step."""

    lockstep = False
    """Whether every rank needs the same number of passes, since each holds collectives."""

    gathers_in_forward = False
    """Whether that holds in evaluation too."""

    ranks_differ = False
    """Whether each rank has weights of its own. The host then follows every step."""

    def __init__(self, ranks: Ranks, forward: Forward) -> None:
        self.ranks, self.module = ranks, forward

    def plan(
        self, batches: Sequence[Any], weights: Sequence[Weight], answers: Sequence[Answer]
    ) -> Work:
        """Weigh this rank's batches against those of the whole step."""
        total = sum(answer.weight for answer in answers)
        own = answers[self.ranks.rank].weight
        if self.module.objective.summed:
            shares: list[Weight] = [1.0] * len(batches)
            share_of_item: Weight = 1.0
            total_over_own: Weight = 1.0
        else:
            share_of_item = _inverse(total)
            shares = [weight * share_of_item for weight in weights]
            total_over_own = total * _inverse(own) if self.ranks.size > 1 else 1.0
        fillers = []
        if self.reduces_in_backward:
            fillers = self.ranks.fillers(batches, answers, self.lockstep)
        leader = next((rank for rank, answer in enumerate(answers) if answer.batches), 0)
        return Work(batches, shares, fillers, total, own, share_of_item, total_over_own, leader)

    def watch_trainable(self) -> None:
        """Called before the first step, and whenever a parameter was frozen or unfrozen."""

    def one_pass(
        self, *, last: bool, weightless: bool = False
    ) -> contextlib.AbstractContextManager[Any]:
        """Surrounds a batch's forward and backward pass."""
        return contextlib.nullcontext()

    def forward(self, batch: Any) -> Tensor:
        return self.module.forward(batch)

    def gradient_factor(self, work: Work) -> Weight:
        """What the gradients are multiplied by, to undo an average over ranks."""
        return 1.0

    def reduce(
        self, work: Work, loss: Tensor, buffers: Buffers, gradients: Gradients
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss over all ranks, and values that are finite only if every rank's state is."""
        return loss, buffers.collect()

    def after_update(self, applied: Tensor, updates: int, parameters: list[Tensor]) -> None:
        """Called once the optimizers have run. `updates` were made before this step."""

    def sum_observations(self, tensor: Tensor) -> None:
        """Sum, over the ranks that share an update, what an optimizer saw in their passes."""
        self.ranks.sum_(tensor)

    def agreed(self, tensors: Mapping[str, Any]) -> Mapping[str, Any]:
        """The value that stands for all ranks, of tensors that they may hold differently."""
        return tensors

    def place(self, value: Any, like: Tensor | None) -> Any:
        """A saved tensor, whole or in shards, in the form in which this strategy holds `like`."""
        whole = getattr(value, "full_tensor", None)
        return whole() if whole else value


def sum_with_buffers(
    ranks: Ranks, values: list[Tensor], buffers: Buffers, leader: int
) -> list[Tensor]:
    """Sum `values` over the ranks. The same collective hands everyone the leader's buffers."""
    packs = [pack for pack in buffers.packs if not pack.large and not pack.after.is_complex()]
    mine = torch.cat([value.double().reshape(-1) for value in values])
    sent = torch.cat([mine, *(pack.after for pack in packs)]) if packs else mine
    if ranks.rank != leader:
        sent[len(mine) :] = 0
    ranks.sum_(sent)
    summed, *parts = sent.split([len(mine), *(len(pack.after) for pack in packs)])
    for pack, part in zip(packs, parts, strict=True):
        pack.after.copy_(part)
    sums = summed.split([value.numel() for value in values])
    return [total.view(value.shape) for total, value in zip(sums, values, strict=True)]


def _inverse(weight: Weight) -> Weight:
    """`1 / weight`, or 0 for no weight."""
    if isinstance(weight, Tensor):
        return weight.double().reciprocal().where(weight > 0, 0)
    return 1 / weight if weight else 0.0
