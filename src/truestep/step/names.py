"""Agreeing over the ranks on which terms a step has, since a pass may log what it likes."""

import zlib
from collections.abc import Callable

from truestep.parallel.ranks import Ranks
from truestep.step.totals import TermNames


class NameAgreement:
    """Gives all ranks the same names in the same order, with a small collective beside backward.

    A plain loss that brings no name in its first step is spared that. If it logs a figure
    later after all, the rank says so with its next status, and the figure counts from then on.

    Attributes:
        is_needed: Whether this rank has seen a name, or expects one.
    """

    def __init__(self, ranks: Ranks, expected: bool) -> None:
        self._ranks, self.is_needed = ranks, expected
        self._is_on = True
        self.begin_step()

    def begin_step(self) -> None:
        self._checksums: Callable[[], list[list[float]]] | None = None

    def announce(self, own: TermNames) -> None:
        """Called after the last forward pass, so that the answer is there when `agreed` asks."""
        if self._is_on and self._checksums is None and self._ranks.size > 1:
            self._checksums = self._ranks.start_gather([zlib.crc32(repr(own).encode())])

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
        self.announce(own)
        assert self._checksums is not None
        first, *others = self._checksums()
        return all(checksum == first for checksum in others)

    def _union(self, own: TermNames) -> TermNames:
        kinds = zip(*self._ranks.gather(own), strict=True)
        return TermNames(*(tuple(dict.fromkeys(sum(kind, ()))) for kind in kinds))
