"""The sums of the loss, of its terms and of logged figures, over the passes of a step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.counting.parts import PartKey, Weight
from truestep.errors import InputError
from truestep.model.objectives.base import UNNAMED
from truestep.model.objectives.figures import LoggedFigures


class TermNames(NamedTuple):
    """The names of a step's losses and logged figures, in an order that all ranks share."""

    losses: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()


class StepNames(NamedTuple):
    """The names of all that the ranks sum or share in a step, in an order that they agree on.

    Attributes:
        parts: The keys of the parts of the loss whose counts were read.
        buffers: The indices of the large buffers that the passes change.
    """

    losses: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()
    parts: tuple[PartKey, ...] = ()
    buffers: tuple[int, ...] = ()


class Outcome(NamedTuple):
    """The result of a step's passes, over all ranks.

    Attributes:
        weight: How many items the loss covers.
        items: How many items this rank's gradient is the mean of. Under `LocalSGD` that is fewer.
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
        outputs: The network's outputs for the last batch.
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
        """Stack all values that the ranks must sum. Most often that is the loss alone."""
        values = self._packed_losses(names)
        for name in names.logged:
            total, count = self._logged.get(name, (self.zero, 0))
            values += [total, self.zero + count]
        return torch.stack(values) if len(values) > 1 else values[0]

    def _packed_losses(self, names: StepNames) -> list[Tensor]:
        return [self.loss, *(self._losses.get(name, self.zero) for name in names.losses)]

    def unpacked(self, names: StepNames, sums: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Split the sum of the ranks' `packed` into the losses, and each logged figure's mean."""
        if not sums.ndim:
            return [sums], []
        end = len(sums) - 2 * len(names.logged)
        return list(sums[:end]), list(sums[end::2] / sums[end + 1 :: 2]) if names.logged else []


def times(tensor: Tensor, factor: Weight) -> Tensor:
    """Multiply, unless the factor is 1: even the product of two scalars launches a kernel."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
