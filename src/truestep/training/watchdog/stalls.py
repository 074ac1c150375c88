"""Decides when a job that makes no progress is stuck, and reports it.

Every limit is a share of the timeout, so `timeout_seconds` scales them all.
"""

import dataclasses
import logging
import math
import time

from truestep._support.launcher import FROM_ANY_RANK
from truestep.training.watchdog.board import Board
from truestep.training.watchdog.places import (
    CHECKPOINT,
    COMPILER,
    DEBUGGER,
    OWN_LOOP,
    Frame,
    Place,
)
from truestep.training.watchdog.reports import Account, report

logger = logging.getLogger("truestep")

TELLS_AFTER = 0.05
"""A rank tells the others where it is once the job has made no progress for this long."""
LONG = 0.1
"""A stay in one place that is worth remembering, and the time that a rank has to answer."""
IDLE, FIRST_STEP, WORKING = 0.2, 0.5, 1.0
"""How long a rank may stay in one place: idle, idle before its first step, and at work."""
WAITING, LONGEST_WAIT = 0.5, 0.8
"""How long a rank may wait in a collective: at first, and however long earlier waits were."""
LAST_REPORT = 0.9
"""Once a rank has waited this long, the report is final, since the store may soon be gone."""

_BUSY = 0.1
"""A process that uses this share of a CPU core is at work."""


def _cpu_seconds() -> float:
    """Return the CPU time of this process, without that of the watchdog's thread, which asks."""
    return time.process_time() - time.thread_time()


@dataclasses.dataclass
class _Stay:
    """A thread's stay in one place, with the CPU time that the process had used at its start."""

    place: Place
    cpu_seconds: float = dataclasses.field(default_factory=_cpu_seconds)
    seconds: float = 0.0
    worker_stack: list[Frame] | None = None


class Patience:
    """Times this rank's stay in its place, and learns how long each part of the job may take."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._stay: _Stay | None = None
        self._usual: dict[str, float] = {}

    def observe(self, place: Place, seconds: float) -> None:
        """Record that the rank is in `place`, `seconds` after the previous look."""
        if self._stay and self._stay.place == place:
            self._stay.place, self._stay.seconds = place, self._stay.seconds + seconds
        else:
            self.leave()
            self._stay = _Stay(place)

    def leave(self) -> None:
        """End the stay. If it was long, the same part of the job may take twice as long again."""
        stay, self._stay = self._stay, None
        if stay and stay.seconds >= LONG * self._timeout:
            part = stay.place.part
            self._usual[part] = max(stay.seconds, self._usual.get(part, 0.0) / 2)

    def account(self, steps: int, *, has_begun: bool, has_peers: bool) -> Account:
        """Describe the stay. `has_begun` says whether a step or evaluation batch has ended yet."""
        stay = self._stay
        assert stay is not None
        place, seconds = stay.place, stay.seconds
        is_overdue = seconds >= self._limit(stay, has_begun)
        # A worker that is only slow gets no signal, and one that is stuck gets one.
        is_due = is_overdue or (has_peers and seconds >= IDLE * self._timeout)
        if stay.worker_stack is None and is_due:
            stay.worker_stack = place.ask_worker()
        line, stacks = place.evidence(stay.worker_stack or [])
        return Account(place.describe(steps), seconds, place.is_waiting, is_overdue, line, stacks)

    def _limit(self, stay: _Stay, has_begun: bool) -> float:
        place, timeout = stay.place, self._timeout
        usual = 2 * self._usual.get(place.part, 0.0)
        if place.is_waiting:
            return min(max(WAITING * timeout, usual), LONGEST_WAIT * timeout)
        if place.activity in (OWN_LOOP, COMPILER, DEBUGGER):
            return math.inf  # These are reported only because another rank waits.
        is_busy = _cpu_seconds() - stay.cpu_seconds > _BUSY * stay.seconds
        if is_busy or place.activity == CHECKPOINT:
            return max(WORKING * timeout, usual)
        return max((IDLE if has_begun else FIRST_STEP) * timeout, usual)


class Stall:
    """A time without progress, in which the ranks tell each other where they are.

    The lowest rank that answers reads all accounts and logs the report. The others copy the report
    from that rank, so that each has it for its error, even if the store is gone by then.

    Attributes:
        report: The latest report, or "" if no rank has been overdue.
        has_cause: Whether the report shows where a rank is behind.
        is_left_behind: Whether the others are about to fail for this rank, and the store with them.
    """

    def __init__(self, board: Board, rank: int, size: int, timeout: float) -> None:
        self._board, self._rank, self._size, self._timeout = board, rank, size, timeout
        self.report, self.has_cause = "", False
        self.is_left_behind = self._is_final = False
        self._seconds = 0.0
        self._reported: set[tuple[int, str]] = set()
        self._asked_at: dict[int, float] = {}
        self._heard_at: dict[int, float] = {}
        self._beats: dict[int, float] = {}
        self._answers = board.answers, 0.0
        board.notes.clear()

    def update(self, account: Account, seconds: float) -> None:
        """Share this rank's `account`, and report if it is time. The stall is `seconds` old."""
        self._seconds = seconds
        if self.is_left_behind:
            return
        self._listen()
        lower = (rank for rank in range(self._rank) if not self._is_silent(rank))
        speaker = next(lower, self._rank)
        wanted = [0] if speaker == 0 != self._rank else range(self._size)
        wanted = [rank for rank in wanted if rank != self._rank]
        for rank in wanted:
            self._asked_at.setdefault(rank, seconds)
        if speaker == self._rank:
            self._judge(account, wanted)
        elif speaker in self._heard_at and (note := self._board.notes[speaker])["report"]:
            self.report, self.has_cause = note["report"], note["has_cause"]
            self.is_left_behind = note["is_final"] and not account.is_waiting
        if self._size > 1:
            note = {"beat": time.monotonic(), "account": account, "report": ""}
            if speaker == self._rank:
                note.update(report=self.report, has_cause=self.has_cause, is_final=self._is_final)
            self._board.exchange(note, wanted)

    def end(self) -> None:
        """Say that the job goes on, if this rank has reported it as stuck."""
        if self._reported:
            logger.warning(
                "The job goes on, after %.0f s without progress.",
                self._seconds,
                extra=FROM_ANY_RANK,
            )

    def _listen(self) -> None:
        """Record which ranks have answered. A note counts once it changes, as it may be old."""
        if self._board.answers != self._answers[0]:
            self._answers = self._board.answers, self._seconds
        for rank, note in list(self._board.notes.items()):
            if self._beats.setdefault(rank, note["beat"]) != note["beat"]:
                self._beats[rank], self._heard_at[rank] = note["beat"], self._seconds

    def _is_silent(self, rank: int) -> bool:
        since = self._heard_at.get(rank, self._asked_at.get(rank, math.inf))
        return self._seconds - since > LONG * self._timeout

    def _judge(self, own: Account, others: list[int]) -> None:
        """Make the report if any rank is overdue, and log it if it names a new place."""
        silent = list(filter(self._is_silent, others))
        accounts = {self._rank: own}
        for rank in set(others) - set(silent):
            if rank not in self._heard_at:
                return
            accounts[rank] = Account(*self._board.notes[rank]["account"])
        if not any(account.is_overdue for account in accounts.values()):
            return
        waiting = {rank: each for rank, each in accounts.items() if each.is_waiting}
        behind = {rank: each for rank, each in accounts.items() if not each.is_waiting}
        still = {r: each for r, each in behind.items() if each.seconds >= LONG * self._timeout}
        if self.report and (len(behind) > len(still) or (self.has_cause and silent)):
            return  # A rank has just moved on, or is leaving with its error.
        behind = still or behind
        is_cut_off = silent and self._seconds - self._answers[1] > LONG * self._timeout
        self.report, self.has_cause = report(behind, waiting, silent, self._size), bool(behind)
        self._is_final = any(w.seconds >= LAST_REPORT * self._timeout for w in waiting.values())
        if is_cut_off:
            self.report += "\nThe store, through which the ranks answer, can't be reached either."
        places = {(rank, each.where) for rank, each in behind.items()}
        if not self._reported or places - self._reported:
            self._reported |= places or {(self._rank, "")}
            ending = f"It fails when a rank has waited for {self._timeout:g} s (timeout_seconds)."
            heading = " ".join(["The job seems stuck.", *[ending] * bool(waiting)])
            logger.warning("%s\n%s", heading, self.report, extra=FROM_ANY_RANK)
