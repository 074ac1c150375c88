"""The sums of a step whose counts are read from the loss, and so known only after each pass."""

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from truestep.counting.counting import RETURNED, Counted
from truestep.counting.parts import CONSTANT, Weight
from truestep.counting.verdicts import MEAN, SAMPLES, SUM
from truestep.model.objectives.base import UNNAMED
from truestep.step.plan import inverse
from truestep.step.totals import StepNames, Totals

Key = tuple[str, str, int, str]

_TOLERANCE = 1e-6


class Sums(NamedTuple):
    """Over the batches, of one part of the loss.

    Attributes:
        probe: Of each count times a number that belongs to its batch. Two parts' probes are in the
            proportion of their counts only if every batch's counts are.
        probe_of_total: The same of each total, for a part that is weighed by samples.
        probe_of_weights: The same of the weight that each of its batches was given.
        samples: Those of the batches that have it.
        empty: How many of those batches failed a check such as `if mask.any():`.
    """

    total: Any = 0.0
    count: Any = 0.0
    probe: Any = 0.0
    probe_of_total: Any = 0.0
    probe_of_weights: Any = 0.0
    samples: Any = 0.0
    empty: Any = 0.0

    def plus(self, *values: Any) -> "Sums":
        return Sums(*map(operator.add, self, values))


class ReadTotals(Totals):
    """Each part's sums, from which its mean over the step follows however it was weighed.

    Attributes:
        weights: Of the number by which each batch's gradient was weighed. Its `total` is the items.
        is_shared: Whether they are summed over ranks. If not, the host's counts stay on the host.
    """

    def __init__(self, zero: Tensor, *, is_shared: bool) -> None:
        super().__init__(zero)
        self.is_shared = is_shared
        self.weights = Sums()
        self.parts: dict[Key, Sums] = {}

    def add_batch(
        self,
        counted: Sequence[Counted],
        values: Sequence[Any],
        weight: Weight,
        items: Weight,
        samples: int,
        place: int,
    ) -> None:
        """`values` has each part's `total()`. `place` is another for each batch of the step."""
        mark = math.sin((place + 1) ** 2)
        weight, is_empty = self._wide(weight), any(each.part.empty_checks for each in counted)
        given = weight * mark
        self.weights = self.weights.plus(self._wide(items), weight, given, 0, 0, samples, is_empty)
        for part, value in zip(counted, values, strict=True):
            total = self._wide(value.detach() if isinstance(value, Tensor) else value)
            count, marked = self._wide(part.count), total * mark if part.way.kind == SAMPLES else 0
            sums = self.parts.get(part.key, Sums())
            self.parts[part.key] = sums.plus(total, count, count * mark, marked, given, samples, 0)

    def _wide(self, value: Any) -> Any:
        return value.to(self.zero.dtype) if isinstance(value, Tensor) else value

    def names(self) -> StepNames:
        losses = dict.fromkeys(key[0] for key in self.parts if key[0] != UNNAMED)
        return self._names(tuple(losses), tuple(self.parts))

    def own(self, names: StepNames) -> list[Sums]:
        """`weights`, and then each part's sums."""
        return [self.weights, *(self.parts.get(key, Sums()) for key in names.parts)]

    def _packed_losses(self, names: StepNames) -> list[Tensor]:
        if not self.is_shared:
            return [self.zero]
        values = (value for sums in self.own(names) for value in sums)
        return [v if isinstance(v, Tensor) else self.zero + v if v else self.zero for v in values]

    def terms_of(
        self, names: StepNames, parts: Sequence[Sums], shares: Sequence[Weight]
    ) -> tuple[Tensor, list[Tensor]]:
        """The loss, and each named term. `shares` are those of the step that the parts cover."""
        terms = dict.fromkeys(names.losses, self.zero)
        for (name, *_, kind), sums, share in zip(names.parts, parts, shares, strict=True):
            value = sums.total if kind == SUM else sums.total * (share * inverse(sums.count))
            terms[name] = terms.get(name, self.zero) + value
        return sum(terms.values(), self.zero), [terms[name] for name in names.losses]


def in_doubt(names: StepNames, *, by_samples: bool) -> list[int]:
    """The places of the parts that the batches' weights may not have suited."""
    places = [place for place, key in enumerate(names.parts) if key[1] != CONSTANT]
    keys = [names.parts[place] for place in places]
    if by_samples:
        return [place for place, key in zip(places, keys, strict=True) if key[3] == MEAN]
    has_one_count = len(keys) == 1 or all(key[1] == RETURNED for key in keys)
    return [] if has_one_count and all(key[3] != SUM for key in keys) else places


def is_same_in_each_batch(part: Sums) -> bool:
    """Whether it had one value, as a penalty on the weights has. Any shares then suit it."""
    total, count, probe, probe_of_total = map(float, part[:4])
    return bool(count) and abs(probe_of_total - probe * total / count) < _TOLERANCE * abs(total)


def is_in_proportion(part: Sums, weights: Sums) -> bool:
    """Whether each batch that has this part was given the share that the part's count asks for."""
    count, of_weights, present = float(part.count), float(weights.count), float(part.samples)
    if not (count and of_weights):
        return not count
    if (share := present / float(weights.samples)) < 1 and float(weights.empty):
        return False
    given = float(part.probe_of_weights) / of_weights
    return not abs(share * float(part.probe) / count - given) > _TOLERANCE
