"""The sums that a step's passes leave beside the gradients."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.errors import InputError
from truestep.model.objectives.base import UNNAMED, Weight
from truestep.model.objectives.figures import LoggedFigures


class TermNames(NamedTuple):
    """The names of a step's losses and logged figures, in an order that all ranks share."""

    losses: tuple[str, ...] = ()
    logged: tuple[str, ...] = ()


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
        late_items: For a loss that returns its own count, the sum of those counts.
        provisional: What stood in for the step's total of them, when backward needed it.
        outputs: Those of the last batch.
    """

    def __init__(self, zero: Tensor) -> None:
        self.loss = self._zero = zero
        self.late_items: Tensor | None = None
        self.provisional: Tensor | None = None
        self.outputs: Any = None
        self._losses: dict[str, Tensor] = {}
        self._logged: dict[str, tuple[Tensor, int]] = {}

    def add_term(self, name: str, value: Tensor, share: Weight) -> None:
        part = times(value.detach().double(), share)
        if isinstance(share, Tensor):
            part = part.where(share > 0, 0)  # The mean over no targets is NaN.
        self.loss = part if self.loss is self._zero else self.loss + part
        if name != UNNAMED:
            self._losses[name] = self._losses[name] + part if name in self._losses else part

    def add_logged(self, logged: LoggedFigures, samples: int) -> None:
        for name, mean in logged.means(self._zero).items():
            total, count = self._logged.get(name, (self._zero, 0))
            self._logged[name] = total + mean * samples, count + samples

    @property
    def names(self) -> TermNames:
        if both := self._losses.keys() & self._logged.keys():
            raise InputError(f"log({min(both)!r}, ...) has the name of a term of the loss.")
        return TermNames(tuple(self._losses), tuple(self._logged))

    def packed(self, names: TermNames) -> Tensor:
        """All that is to be summed over the ranks. Most often that is the loss alone."""
        zero = self._zero
        values = [self.loss, *(self._losses.get(name, zero) for name in names.losses)]
        for name in names.logged:
            total, count = self._logged.get(name, (zero, 0))
            values += [total, zero + count]
        if self.late_items is not None:
            values.append(self.late_items)
        return torch.stack(values) if len(values) > 1 else self.loss

    def unpacked(self, names: TermNames, sums: Tensor) -> tuple[Tensor, list[Tensor]]:
        """From the sum of every rank's `packed`: the loss, and each term."""
        if not sums.ndim:
            return sums, []
        end = 1 + len(names.losses)
        losses, logged = sums[:end], sums[end : end + 2 * len(names.logged)]
        if self.provisional is not None:
            losses = losses * self.correction(sums[-1])
        return losses[0], [*losses[1:], *(logged[::2] / logged[1::2])]

    def correction(self, items: Weight) -> Tensor:
        """What turns a sum over the provisional total into a mean over `items`."""
        assert self.provisional is not None
        return torch.where(self._zero + items > 0, self.provisional / items, 1)


def times(tensor: Tensor, factor: Weight) -> Tensor:
    """Most factors here are 1, and even a scalar's product is a kernel launch."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
