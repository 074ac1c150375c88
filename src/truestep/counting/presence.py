"""What a part of the loss counts for in a step, if only some of its batches have that part."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from truestep.counting.counting import DECLARED, RETURNED, Counted
from truestep.counting.verdicts import MEAN


@dataclasses.dataclass
class Presence:
    """A batch that takes another branch adds zero to a part, as it does in a plain loop.

    But one that lacks it since a check such as `if mask.any():` failed has only no items for it.

    Attributes:
        having, empty: The samples of the batches with each part, and of those that failed a check.
        guards: The check that each mean came after.
    """

    samples: int = 0
    having: Counter[Any] = dataclasses.field(default_factory=Counter)
    empty: Counter[int] = dataclasses.field(default_factory=Counter)
    guards: dict[Any, int] = dataclasses.field(default_factory=dict)

    def add(self, counted: Sequence[Counted], samples: int) -> None:
        self.samples += samples
        self.having.update({each.key: samples for each in counted})
        self.empty.update({check: samples for each in counted for check in each.part.empty_checks})
        means = (each for each in counted if each.way.kind == MEAN)
        self.guards |= {each.key: each.part.guard for each in means if each.part.guard}

    @classmethod
    def of_all(cls, ranks: Iterable["Presence"]) -> "Presence":
        whole = cls()
        for own in ranks:
            whole.samples += own.samples
            whole.having += own.having
            whole.empty += own.empty
            whole.guards |= own.guards
        return whole

    def share(self, key: Any) -> float:
        """What the part's mean over the batches that have it is multiplied by."""
        if key[1] in (DECLARED, RETURNED) or not self.samples:
            return 1.0
        return min((self.having[key] + self.empty[self.guards.get(key, 0)]) / self.samples, 1.0)
