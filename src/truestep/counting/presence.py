"""Weighs a summand of the loss that only some of a step's batches compute, as under an `if`."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence

from truestep.counting.counting import DECLARED, RETURNED, CountedPart
from truestep.counting.parts import PartKey
from truestep.counting.verdicts import MEAN


@dataclasses.dataclass
class Presence:
    """A record of which summands ("parts") of the loss each batch had, weighted by its samples.

    A batch that takes another branch adds zero to a part, as it does in a plain loop. But a batch
    that lacks a part because a check such as `if mask.any():` failed just has no items for it, and
    so does not lower the part's mean.

    Attributes:
        samples: The samples of all batches.
        having: For each part, the samples of the batches that had it.
        empty: For each check, the samples of the batches in which it found no items.
        guards: For each part that is a mean, the check that came before it.
    """

    samples: int = 0
    having: Counter[PartKey] = dataclasses.field(default_factory=Counter)
    empty: Counter[int] = dataclasses.field(default_factory=Counter)
    guards: dict[PartKey, int] = dataclasses.field(default_factory=dict)

    def add(self, counted: Sequence[CountedPart], samples: int) -> None:
        self.samples += samples
        self.having.update({each.key: samples for each in counted})
        self.empty.update({check: samples for each in counted for check in each.part.empty_checks})
        means = (each for each in counted if each.key.kind == MEAN)
        self.guards |= {each.key: each.part.guard for each in means if each.part.guard}

    @classmethod
    def of_all(cls, ranks: Iterable["Presence"]) -> "Presence":
        whole = cls()
        for of_rank in ranks:
            whole.samples += of_rank.samples
            whole.having += of_rank.having
            whole.empty += of_rank.empty
            whole.guards |= of_rank.guards
        return whole

    def share(self, key: PartKey) -> float:
        """Return the weight in the step's loss, from 0 to 1, of the summand `key`'s mean.

        It is the share of the step's samples whose batches had the summand, or lacked it only
        because the check before it, such as `if mask.any():`, found no items.
        """
        if key.source in (DECLARED, RETURNED) or not self.samples:
            return 1.0
        return min((self.having[key] + self.empty[self.guards.get(key, 0)]) / self.samples, 1.0)
