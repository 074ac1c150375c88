"""Agreeing over the ranks on what a step has to sum, since each pass may bring its own names."""

import zlib
from collections.abc import Callable

from truestep.parallel.ranks import Ranks
from truestep.step.totals import StepNames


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
        self._sent: tuple[StepNames, Callable[[], list[list[float]]]] | None = None

    def announce(self, own: Callable[[], StepNames]) -> None:
        """Called after the last forward pass, so that the answer is there when `agreed` asks."""
        if self._is_on and self._sent is None and self._ranks.size > 1:
            names = own()
            self._sent = names, self._ranks.start_gather([zlib.crc32(repr(names).encode())])

    def turn_on(self) -> None:
        self._is_on = self.is_needed = True

    def agreed(self, own: Callable[[], StepNames]) -> StepNames:
        if self._ranks.size == 1:
            return own()
        if not self._is_on:
            self.is_needed |= any(own())
            return StepNames()
        self.announce(own)
        assert self._sent is not None
        (names, checksums), self._sent = self._sent, None
        first, *others = checksums()
        if any(checksum != first for checksum in others):
            kinds = zip(*self._ranks.gather(own()), strict=True)
            names = StepNames(*(tuple(dict.fromkeys(sum(kind, ()))) for kind in kinds))
        self._is_on = self.is_needed = self.is_needed or any(names)
        return names
