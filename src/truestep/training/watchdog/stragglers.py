"""Finds a rank that is steadily slower than the others: the one that seldom waits for them."""

import logging
import statistics
from collections import Counter

from truestep.training.watchdog.board import Board
from truestep.training.watchdog.places import Place

logger = logging.getLogger("truestep")

LOOKS, STEPS = 30, 6
"""A window has at least this many looks at the stack, and this many steps."""
WINDOWS = 3
"""In how many windows in a row a rank must be the slow one."""
SHARE, STEP_SECONDS = 0.25, 0.01
"""How much longer the others must wait than that rank: as a share of the time, and in each step."""
FIRST_INTERVAL = 0.04
"""The seconds between looks in the first windows. It then doubles with each window."""


class Stragglers:
    """Counts how often this rank is found in a collective. Rank 0 compares the ranks' counts.

    Attributes:
        interval: The seconds that should pass before the next look.
    """

    def __init__(self, board: Board, rank: int, size: int) -> None:
        self._board, self._rank, self._size = board, rank, size
        self.interval = FIRST_INTERVAL
        self._windows, self._step_seconds = 0, 0.0
        self._slowest: list[int | None] = []
        self._named: set[int] = set()
        self.restart(0)

    def restart(self, steps: int) -> None:
        """Begin a new window, with `steps` steps done."""
        self._parts: Counter[str] = Counter()
        self._looks, self._seconds, self._first_step = 0, 0.0, steps

    def observe(self, place: Place, seconds: float, steps: int) -> None:
        """Count a look that has found the rank in `place`, `seconds` after the previous look."""
        self._looks, self._seconds = self._looks + 1, self._seconds + seconds
        if not place.is_waiting:
            self._parts[place.part] += 1
        # The ranks' windows end at about the same time, so the others' notes are there by now.
        if self._rank == 0 and self._windows and self._looks == LOOKS // 5:
            self._board.exchange(None, range(self._size))
        if self._rank == 0 and self._windows and self._looks == LOOKS // 3:
            self._compare()
        if self._looks >= LOOKS and steps - self._first_step >= STEPS:
            usual_part = max(self._parts, key=self._parts.__getitem__, default="")
            self._board.exchange([1 - self._parts.total() / self._looks, usual_part])
            self._step_seconds = self._seconds / (steps - self._first_step)
            self._windows += 1
            self.interval *= 2 if self._windows > WINDOWS and self.interval < 1 else 1
            self.restart(steps)

    def _compare(self) -> None:
        notes = dict(self._board.notes)
        if len(notes) < self._size:
            return
        slow = min(notes, key=lambda rank: notes[rank][0])
        own, part = notes.pop(slow)
        lost = statistics.median(waiting for waiting, _ in notes.values()) - own
        is_slow = lost >= SHARE and lost * self._step_seconds >= STEP_SECONDS
        self._slowest = [*self._slowest, slow if is_slow else None][-WINDOWS:]
        if self._slowest == [slow] * WINDOWS and slow not in self._named:
            self._named.add(slow)
            logger.warning(
                "Rank %d is steadily slower than the others, which wait for it for about %.0f%% of "
                "the time. It spends the most time in %s.",
                slow,
                round(100 * lost, -1),
                part,
            )
