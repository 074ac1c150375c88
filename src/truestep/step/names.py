"""Agreeing over the ranks on what a step sums, since batches may have different loss terms."""

import zlib
from collections.abc import Callable

from truestep.model.objectives.figures import require_one_reduction
from truestep.parallel.ranks import Ranks
from truestep.step.totals import StepNames


class NameAgreement:
    """Makes all ranks agree on which loss terms and logged figures a step all-reduces, in order.

    The ranks compare a checksum of their names while backward runs, and exchange the names only if
    it differs. If the first step has no names at all, later steps leave that collective out. A rank
    that does get a name later tells the others before the next step, and the name counts from that
    step on.

    Attributes:
        is_needed: Whether this rank has seen a name, or expects one.
    """

    def __init__(self, ranks: Ranks, expected: bool) -> None:
        self._ranks, self.is_needed = ranks, expected
        self._is_on = True
        self.begin_step()

    def begin_step(self) -> None:
        self._sent: tuple[StepNames, Callable[[], list[list[float]]]] | None = None

    def announce(self, local: Callable[[], StepNames]) -> None:
        """Start to all-gather a checksum of the names that `local()` returns, without waiting.

        Call it after the last forward pass, so that the exchange overlaps backward.
        """
        if self._is_on and self._sent is None and self._ranks.size > 1:
            names = local()
            self._sent = names, self._ranks.start_gather([zlib.crc32(repr(names).encode())])

    def turn_on(self) -> None:
        self._is_on = self.is_needed = True

    def agreed(self, local: Callable[[], StepNames]) -> StepNames:
        """Return the union of all ranks' names of terms and figures. `local()` has this rank's."""
        if self._ranks.size == 1:
            return local()
        if not self._is_on:
            self.is_needed |= any(local())
            return StepNames()
        self.announce(local)
        assert self._sent is not None
        (names, checksums), self._sent = self._sent, None
        first, *others = checksums()
        if any(checksum != first for checksum in others):
            kinds = zip(*self._ranks.gather(local()), strict=True)
            names = StepNames(*(tuple(dict.fromkeys(sum(kind, ()))) for kind in kinds))
            require_one_reduction(names.logged)
        self._is_on = self.is_needed = self.is_needed or any(names)
        return names
