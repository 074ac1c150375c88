"""The sums that a step's passes leave beside the gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.counting.parts import Weight
from truestep.errors import InputError
from truestep.model.objectives.base import UNNAMED
from truestep.model.objectives.figures import LoggedFigures


class TermNames(NamedTuple):
    """The names of a step's losses and logged figures, in an order that all ranks share."""

    losses: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()


class StepNames(NamedTuple):
    """`TermNames`, the keys of the parts that were read, and the large buffers that changed."""

    losses: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    parts: tuple[tuple[str, str, int, str], ...] = ()
    buffers: tuple[int, ...] = ()


class Outcome(NamedTuple):
    """What a step's passes came to, over all ranks.

    Attributes:
        weight: How many items the loss covers.
        items: How many the gradient that this rank applies is the mean of.
    """

    loss: Tensor
    local_loss: Tensor
    terms: list[Tensor]
    weight: Weight
    items: Weight
    has_targets: Tensor | bool


class Totals:
    """This rank's part of the step's loss, of each named term and of each logged figure.

    Attributes:
        outputs: Those of the last batch.
    """

    def __init__(self, zero: Tensor) -> None:
        self.loss = self.zero = zero
        self.outputs: Any = None
        self._losses: dict[str, Tensor] = {}
        self._logged: dict[str, tuple[Tensor, int]] = {}

    def add_term(self, name: str, value: Tensor, share: Weight) -> None:
        part = times(value.detach().to(self.zero.dtype), share)
        if isinstance(share, Tensor):
            part = part.where(share > 0, 0)  # The mean over no targets is NaN.
        self.loss = part if self.loss is self.zero else self.loss + part
        if name != UNNAMED:
            self._losses[name] = self._losses[name] + part if name in self._losses else part

    def add_logged(self, logged: LoggedFigures, samples: int) -> None:
        for name, mean in logged.means(self.zero).items():
            total, count = self._logged.get(name, (self.zero, 0))
            self._logged[name] = total + mean * samples, count + samples

    def names(self) -> StepNames:
        return self._names(tuple(self._losses))

    def _names(self, losses: tuple[str, ...], parts: tuple[Any, ...] = ()) -> StepNames:
        if both := self._logged.keys() & losses:
            raise InputError(f"log({min(both)!r}, ...) has the name of a term of the loss.")
        return StepNames(losses, tuple(self._logged), parts)

    def packed(self, names: StepNames) -> Tensor:
        """All that is to be summed over the ranks. Most often that is the loss alone."""
        values = self._packed_losses(names)
        for name in names.logged:
            total, count = self._logged.get(name, (self.zero, 0))
            values += [total, self.zero + count]
        return torch.stack(values) if len(values) > 1 else values[0]

    def _packed_losses(self, names: StepNames) -> list[Tensor]:
        return [self.loss, *(self._losses.get(name, self.zero) for name in names.losses)]

    def unpacked(self, names: StepNames, sums: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """From the sum of every rank's `packed`: what it has of the losses, and each figure."""
        if not sums.ndim:
            return [sums], []
        end = len(sums) - 2 * len(names.logged)
        return list(sums[:end]), list(sums[end::2] / sums[end + 1 :: 2]) if names.logged else []


def times(tensor: Tensor, factor: Weight) -> Tensor:
    """Most factors here are 1, and even a scalar's product is a kernel launch."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
