"""A step's totals, for a loss whose numbers of items are known only after each pass.

A "part" is one mean or sum that is added into the loss. The ranks add up each part's totals along
with the gradients. To check afterwards that the batches' weights suited every part, without sending
each batch's counts, each batch gets a pseudo-random number, its "mark". A "probe" is a sum over the
batches of some value times the mark. Two values are in the same proportion in every batch if their
probes are in that proportion too.
"""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from torch import Tensor

from truestep.counting.counting import RETURNED, CountedPart
from truestep.counting.parts import CONSTANT, PartKey, Weight
from truestep.counting.verdicts import MEAN, SAMPLES, SUM
from truestep.model.objectives.base import UNNAMED
from truestep.parallel.ranks import Ranks
from truestep.step.plan import inverse
from truestep.step.totals import ReproducibleTotals, StepNames, Totals

_TOLERANCE = 1e-6


class BatchSums(NamedTuple):
    """Sums over all the batches of a step.

    Attributes:
        weight: The sum of the numbers by which the batches' gradients were weighed.
        empty: How many batches had a check such as `if mask.any():` that found no items.
    """

    items: Any = 0.0
    weight: Any = 0.0
    samples: Any = 0.0
    empty: Any = 0.0


class PartSums(NamedTuple):
    """Totals for one summand ("part") of the loss, over the batches that have it.

    A probe is a sum over those batches of a value times the batch's pseudo-random number. Comparing
    two probes shows whether their values were in the same proportion in every batch.

    Attributes:
        total: The sum of the losses of the part's items.
        total_probe: The probe of the batches' totals. Only a part weighed by samples needs it.
        weight_probe: The probe of the numbers by which the batches' gradients were weighed.
    """

    total: Any = 0.0
    count: Any = 0.0  # type: ignore[assignment]
    samples: Any = 0.0
    count_probe: Any = 0.0
    total_probe: Any = 0.0
    weight_probe: Any = 0.0


Sums = TypeVar("Sums", BatchSums, PartSums)


def _added(first: Sums, second: Sums) -> Sums:
    return type(first)(*map(operator.add, first, second))


class ReadTotals(Totals):
    """This rank's total loss and item count for each mean or sum that makes up a step's loss.

    Attributes:
        is_shared: Whether other ranks add to the sums. If not, counts can stay on the host.
    """

    def __init__(self, zero: Tensor, ranks: Ranks) -> None:
        super().__init__(zero, ranks)
        self.is_shared = not ranks.is_alone
        self._batches = BatchSums()
        self._parts: dict[PartKey, PartSums] = {}

    def add_batch(
        self,
        counted: Sequence[CountedPart],
        totals: Sequence[Any],
        weight: Weight,
        items: Weight,
        samples: int,
        place: int,
    ) -> None:
        """Add one batch's loss summands `counted`, whose summed item losses are `totals`.

        `weight` is what the batch's gradient was weighed by. `place` is the batch's index in the
        step, which picks its pseudo-random number.
        """
        mark, weight = math.sin((place + 2) ** 2), self._wide(weight)
        weight_probe, is_empty = weight * mark, any(each.part.empty_checks for each in counted)
        batch = BatchSums(self._wide(items), weight, samples, is_empty)
        self._batches = _added(self._batches, batch)
        for part, total in zip(counted, totals, strict=True):
            total = self._wide(total.detach() if isinstance(total, Tensor) else total)
            count = self._wide(part.count)
            total_probe = total * mark if part.key.kind == SAMPLES else 0.0
            sums = PartSums(total, count, samples, count * mark, total_probe, weight_probe)
            earlier = self._parts.get(part.key)
            self._parts[part.key] = sums if earlier is None else _added(earlier, sums)

    def _wide(self, value: Any) -> Any:
        return value.to(self.zero.dtype) if isinstance(value, Tensor) else value

    def names(self) -> StepNames:
        losses = dict.fromkeys(key.term for key in self._parts if key.term != UNNAMED)
        return self._names(tuple(losses), tuple(self._parts))

    def local_sums(self, names: StepNames) -> tuple[BatchSums, list[PartSums]]:
        """Return this rank's totals: of its batches, and of each loss summand in `names.parts`.

        A summand that only other ranks had gets zeros.
        """
        return self._batches, [self._parts.get(key, PartSums()) for key in names.parts]

    def _packed_losses(self, names: StepNames) -> list[Tensor]:
        if not self.is_shared:
            return [self.zero]
        batches, parts = self.local_sums(names)
        values = (value for sums in (batches, *parts) for value in sums)
        return [v if isinstance(v, Tensor) else self.zero + v if v else self.zero for v in values]

    def _count_losses(self, names: StepNames) -> int:
        shared = len(BatchSums._fields) + len(names.parts) * len(PartSums._fields)
        return shared if self.is_shared else 1

    def global_sums(
        self, names: StepNames, values: Sequence[Tensor]
    ) -> tuple[BatchSums, list[PartSums]]:
        """Return all ranks' totals: of the batches, and of each loss summand in `names.parts`.

        `values` are the all-reduced losses, as `unpacked` returns them.
        """
        if not self.is_shared:
            return self.local_sums(names)
        start, size = len(BatchSums._fields), len(PartSums._fields)
        parts = [PartSums(*values[i : i + size]) for i in range(start, len(values), size)]
        return BatchSums(*values[:start]), parts

    def terms_of(
        self, names: StepNames, parts: Sequence[PartSums], shares: Sequence[Weight]
    ) -> tuple[Tensor, list[Tensor]]:
        """Return the step's loss and each named term, from the totals `parts` of their summands.

        A mean is weighed by its entry in `shares`: the share of the step whose batches had it.
        """
        terms = dict.fromkeys(names.losses, self.zero)
        for key, sums, share in zip(names.parts, parts, shares, strict=True):
            value = sums.total if key.kind == SUM else sums.total * (share * inverse(sums.count))
            terms[key.term] = terms.get(key.term, self.zero) + value
        return sum(terms.values(), self.zero), [terms[name] for name in names.losses]


class ReproducibleReadTotals(ReproducibleTotals, ReadTotals):
    """`ReadTotals` that are also kept for each batch."""

    _of_one_batch = ReadTotals

    def add_batch(self, *batch: Any) -> None:  # type: ignore[override]
        if self._batch is not None:
            self._batch.add_batch(*batch)
        super().add_batch(*batch)


def new_read_totals(zero: Tensor, ranks: Ranks, batches: int) -> ReadTotals:
    """Return the empty totals of a step that has this many batches over all ranks."""
    if ranks.is_reproducible:
        return ReproducibleReadTotals(zero, ranks, batches)
    return ReadTotals(zero, ranks)


def parts_to_check(names: StepNames, *, by_samples: bool) -> list[int]:
    """Return the indices in `names.parts` of the loss summands that may have been weighed wrongly.

    Each batch had one weight: its samples if `by_samples`, and otherwise the count of its first
    summand. That is right only for a summand whose counts are in proportion to those weights.
    """
    keys = {index: key for index, key in enumerate(names.parts) if key.source != CONSTANT}
    if by_samples:
        return [index for index, key in keys.items() if key.kind == MEAN]
    has_one_count = len(keys) == 1 or all(key.source == RETURNED for key in keys.values())
    return [] if has_one_count and all(key.kind != SUM for key in keys.values()) else list(keys)


def is_same_in_each_batch(part: PartSums) -> bool:
    """Return whether a loss summand had one value in all batches, as a penalty on weights has."""
    total, count = float(part.total), float(part.count)
    expected = float(part.count_probe) * total / count if count else math.nan
    return abs(float(part.total_probe) - expected) < _TOLERANCE * abs(total)


def is_in_proportion(part: PartSums, batches: BatchSums) -> bool:
    """Return whether a loss summand's item counts were in proportion to the batches' weights.

    Only then have the weighted gradients added up to the gradient of its mean over the step.
    """
    count, weight = float(part.count), float(batches.weight)
    if not (count and weight):
        return not count
    if (share := float(part.samples) / float(batches.samples)) < 1 and float(batches.empty):
        return False
    given = float(part.weight_probe) / weight
    return not abs(share * float(part.count_probe) / count - given) > _TOLERANCE
