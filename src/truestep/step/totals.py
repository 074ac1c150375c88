"""The sums of the loss, of its terms and of logged figures, over the passes of a step."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from truestep.counting.parts import PartKey, Weight
from truestep.errors import InputError
from truestep.model.objectives.base import UNNAMED
from truestep.model.objectives.figures import Figure, LoggedFigures, require_one_reduction
from truestep.parallel.ranks import Ranks


class TermNames(NamedTuple):
    """The names of a step's losses and logged figures, in an order that all ranks share."""

    losses: tuple[str, ...] = ()
    logged: tuple[Figure, ...] = ()


class StepNames(NamedTuple):
    """The names of all that the ranks sum or share in a step, in an order that they agree on.

    Attributes:
        parts: The keys of the loss's means and sums, if their item counts are read from the passes.
        buffers: The indices of the large buffers that the passes change.
    """

    losses: tuple[str, ...] = ()
    logged: tuple[Figure, ...] = ()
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

    The totals that are added up with these, one for each rank, are told apart by their "slot".

    Attributes:
        outputs: The network's outputs for the last batch.
    """

    def __init__(self, zero: Tensor, ranks: Ranks) -> None:
        self.loss = self.zero = zero
        self._slot, self._slots = ranks.data.rank, ranks.data.size
        self.outputs: Any = None
        self._losses: dict[str, Tensor] = {}
        self._logged: dict[Figure, tuple[Tensor, int]] = {}

    def begin_batch(self, place: int) -> None:
        """Note that what is added next belongs to the step's batch at index `place`."""

    def add_term(self, name: str, value: Tensor, share: Weight) -> None:
        part = times(value.detach().to(self.zero.dtype), share)
        if isinstance(share, Tensor):
            part = part.where(share > 0, 0)  # The mean over no targets is NaN.
        self.loss = part if self.loss is self.zero else self.loss + part
        if name != UNNAMED:
            self._losses[name] = self._losses[name] + part if name in self._losses else part

    def add_logged(self, logged: LoggedFigures, samples: int, *, is_shared: bool = False) -> None:
        """Add what a pass has given to `truestep.log`. A mean is weighed by the pass's `samples`.

        `is_shared` says that every rank has logged the same, so that only rank 0 adds to a sum.
        """
        with_sums = not is_shared or self._slot == 0
        for figure, value in logged.values(self.zero, with_sums=with_sums).items():
            total, count = self._logged.get(figure, (self.zero, 0))
            if figure.reduce == "max":
                total = torch.maximum(total, value) if count else value
            else:
                total = total + (value * samples if figure.reduce == "mean" else value)
            self._logged[figure] = total, count + samples

    def names(self) -> StepNames:
        return self._names(tuple(self._losses))

    def _names(self, losses: tuple[str, ...], parts: tuple[Any, ...] = ()) -> StepNames:
        require_one_reduction(self._logged)
        if both := {name for name, _ in self._logged}.intersection(losses):
            raise InputError(f"log({min(both)!r}, ...) has the name of a term of the loss.")
        return StepNames(losses, tuple(self._logged), parts)

    def packed(self, names: StepNames) -> Tensor:
        """Stack all values that the ranks must sum. Most often that is the loss alone."""
        values = self._packed_losses(names)
        for figure in names.logged:
            total, count = self._logged.get(figure, (self.zero, 0))
            if figure.reduce == "max":  # The ranks can only sum, so each has a slot of its own.
                own = total if count else self.zero - torch.inf
                values += [own if slot == self._slot else self.zero for slot in range(self._slots)]
            else:
                values += [total, self.zero + count] if figure.reduce == "mean" else [total]
        return torch.stack(values) if len(values) > 1 else values[0]

    def _packed_losses(self, names: StepNames) -> list[Tensor]:
        return [self.loss, *(self._losses.get(name, self.zero) for name in names.losses)]

    def _count_losses(self, names: StepNames) -> int:
        return 1 + len(names.losses)

    def _sizes_of_logged(self, names: StepNames) -> list[int]:
        sizes = {"mean": 2, "sum": 1, "max": self._slots}
        return [sizes[figure.reduce] for figure in names.logged]

    def unpacked(self, names: StepNames, sums: Tensor) -> tuple[list[Tensor], list[Tensor]]:
        """Split the all-reduced result of `packed` into the losses and the final logged figures."""
        if not sums.ndim:
            return [sums], []
        if not names.logged:
            return list(sums), []
        losses, *parts = sums.split([self._count_losses(names), *self._sizes_of_logged(names)])
        return list(losses), [
            part[0] / part[1] if figure.reduce == "mean" else part.max()
            for figure, part in zip(names.logged, parts, strict=True)
        ]


class ReproducibleTotals(Totals):
    """Totals that are also kept for each of the step's `batches`, so that each has a slot.

    The ranks can then add them up in an order that doesn't depend on which rank had which batch.
    """

    _of_one_batch: type[Totals] = Totals

    def __init__(self, zero: Tensor, ranks: Ranks, batches: int) -> None:
        super().__init__(zero, ranks)
        self._ranks, self._slots = ranks, batches
        self._by_batch: dict[int, Totals] = {}
        self._batch: Any = None

    def begin_batch(self, place: int) -> None:
        if place >= 0 and place not in self._by_batch:
            totals = self._by_batch[place] = self._of_one_batch(self.zero, self._ranks)
            totals._slot, totals._slots = place, self._slots
        self._batch = self._by_batch.get(place)

    def add_term(self, name: str, value: Tensor, share: Weight) -> None:
        if self._batch is not None:
            self._batch.add_term(name, value, share)
        super().add_term(name, value, share)

    def add_logged(self, logged: LoggedFigures, samples: int, *, is_shared: bool = False) -> None:
        if self._batch is not None:
            self._batch.add_logged(logged, samples, is_shared=is_shared)
        super().add_logged(logged, samples, is_shared=is_shared)

    def packed(self, names: StepNames) -> Tensor:
        """Return a table with a row for each batch.

        The rows of other ranks' batches are -0.0, which changes no bit of what it is added to.
        """
        length = self._count_losses(names) + sum(self._sizes_of_logged(names))
        table = self.zero.new_full((self._slots, length), -0.0)
        for place, totals in self._by_batch.items():
            table[place] = totals.packed(names)
        return table


def new_totals(zero: Tensor, ranks: Ranks, batches: int) -> Totals:
    """Return the empty totals of a step that has this many batches over all ranks."""
    return (
        ReproducibleTotals(zero, ranks, batches) if ranks.is_reproducible else Totals(zero, ranks)
    )


def times(tensor: Tensor, factor: Weight) -> Tensor:
    """Multiply, unless the factor is 1: even the product of two scalars launches a kernel."""
    return tensor if isinstance(factor, float) and factor == 1 else tensor * factor
