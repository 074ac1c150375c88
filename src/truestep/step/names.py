"""Agreeing over the ranks on which terms a step has, since a pass may log what it likes."""

import zlib

import torch

from truestep.parallel.ranks import Ranks
from truestep.step.totals import TermNames


class NameAgreement:
    """Gives all ranks the same names in the same order, at the price of a small collective.

    A plain loss that brings no name in its first step is spared that price. If it logs a figure
    later after all, the rank says so with its next status, and the figure counts from then on.

    Attributes:
        is_needed: Whether this rank has seen a name, or expects one.
    """

    def __init__(self, ranks: Ranks, expected: bool) -> None:
        self._ranks, self.is_needed = ranks, expected
        self._is_on = True

    def turn_on(self) -> None:
        self._is_on = self.is_needed = True

    def agreed(self, own: TermNames) -> TermNames:
        if self._ranks.size == 1:
            return own
        if not self._is_on:
            self.is_needed |= any(own)
            return TermNames()
        names = own if self._same_everywhere(own) else self._union(own)
        self._is_on = self.is_needed = self.is_needed or any(names)
        return names

    def _same_everywhere(self, own: TermNames) -> bool:
        checksums = torch.zeros(self._ranks.size, dtype=torch.int64)
        checksums[self._ranks.rank] = zlib.crc32(repr(own).encode())
        self._ranks.sum_(checksums)
        return len(set(checksums.tolist())) == 1

    def _union(self, own: TermNames) -> TermNames:
        kinds = zip(*self._ranks.gather(own), strict=True)
        return TermNames(*(tuple(dict.fromkeys(sum(kind, ()))) for kind in kinds))
