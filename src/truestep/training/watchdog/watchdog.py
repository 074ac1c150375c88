"""The thread that watches `train`, `eval` and `running`, and the errors of ranks that lose one."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import torch.distributed as dist

from truestep._support import launcher, worker_stacks
from truestep.parallel.ranks import Ranks
from truestep.training.watchdog.board import Board
from truestep.training.watchdog.places import place_of
from truestep.training.watchdog.stalls import LONG, TELLS_AFTER, Patience, Stall
from truestep.training.watchdog.stragglers import Stragglers

LONGEST_INTERVAL = 1.0
"""The most seconds between two looks at the job."""


class Watchdog:
    """Reports where a job is stuck or slow. It never ends a job, and the steps do nothing for it.

    Every rank must construct it.

    Args:
        progress: Returns how many steps are done, and how many batches have been evaluated.
    """

    def __init__(self, ranks: Ranks, progress: Callable[[], tuple[int, int]]) -> None:
        self._ranks, self._progress = ranks, progress
        self._timeout = ranks.seconds_until_timeout()
        # The store may hold the keys of an earlier trainer, or of a start that torchrun has ended.
        self._topic = f"truestep/{ranks.share(secrets.token_hex(8), 0)}"
        self._stall_board = Board(f"{self._topic}/stall", ranks.rank, connects=True)
        self._pace_board = Board(f"{self._topic}/pace", ranks.rank)
        self._patience = Patience(self._timeout)
        self._stragglers = Stragglers(self._pace_board, ranks.rank, ranks.size)
        self._stall: Stall | None = None
        self._is_watching = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the calling thread for a `with` block, and explain a collective that fails in it.

        Inside another such block, this does nothing.
        """
        if self._is_watching:
            yield
            return
        try:
            with self._thread():
                yield
        except SystemExit as ending:
            is_signalled = isinstance(ending.code, int) and ending.code > 128  # All ranks leave.
            if self._ranks.size > 1 and not is_signalled:
                launcher.note_failure()
            raise
        except Exception as error:
            if self._ranks.size > 1:
                launcher.note_failure()
                self._share_failure(error)
            raise
        if self._stall:
            self._stall.end()

    @contextlib.contextmanager
    def _thread(self) -> Iterator[None]:
        ended = threading.Event()
        arguments = threading.get_ident(), ended
        thread = threading.Thread(target=self._watch, args=arguments, name="watchdog", daemon=True)
        with worker_stacks.offered_by_forks():
            try:
                self._is_watching, self._stall = True, None
                thread.start()
                yield
            finally:
                self._is_watching = False
                ended.set()
                if thread.is_alive():
                    thread.join()

    def _watch(self, thread: int, ended: threading.Event) -> None:
        """Look at the counters until `ended`, and at the stack of `thread` while they stand still.

        With several ranks it always looks at the stack, to see how often this rank waits.
        """
        rank, size, timeout = self._ranks.rank, self._ranks.size, self._timeout
        first = latest = self._progress()
        still_seconds = 0.0
        self._stragglers.restart(first[0])
        for seconds in self._looks(ended):
            earlier, latest = latest, self._progress()
            still_seconds = still_seconds + seconds if latest == earlier else 0.0
            if latest != earlier:
                self._patience.leave()
                stall, self._stall = self._stall, None
                if stall:
                    stall.end()
                if size == 1:
                    continue
            place = place_of(thread, has_peers=size > 1, on_host=self._ranks.device.is_host)
            self._patience.observe(place, seconds)
            if size > 1 and latest[0] != first[0]:
                self._stragglers.observe(place, seconds, latest[0])
            if still_seconds >= TELLS_AFTER * timeout:
                self._stall = self._stall or Stall(self._stall_board, rank, size, timeout)
                has_begun = latest[0] != first[0] or latest[1] > first[1] + 1
                account = self._patience.account(latest[0], has_begun=has_begun, has_peers=size > 1)
                self._stall.update(account, still_seconds)
        self._patience.leave()
        self._stall_board.close()
        self._pace_board.close()

    def _looks(self, ended: threading.Event) -> Iterator[float]:
        """Yield at each time to look, until `ended`, how many seconds have passed since the last.

        Time in which this thread could not run, as while a laptop sleeps, is left out.
        """
        longest = min(LONGEST_INTERVAL, max(self._timeout / 50, 0.01))
        before = time.monotonic()
        while True:
            interval = min(longest, self._stragglers.interval) if self._ranks.size > 1 else longest
            busy = min(time.monotonic() - before, 2 * worker_stacks.ANSWER_SECONDS)
            before = time.monotonic()
            if ended.wait(interval):
                return
            waited, before = time.monotonic() - before, time.monotonic()
            yield busy + (waited if waited < interval + LONG * self._timeout / 2 else interval)

    def _share_failure(self, error: Exception) -> None:
        """Leave this rank's error for the others or, if a collective has broken, raise its cause.

        A rank that raises can't tell the others through a collective, since they may be waiting in
        another. So it leaves its message in the store, where they look once its connection closes.
        """
        rank, stall = self._ranks.rank, self._stall
        board = Board(f"{self._topic}/failure", 0)  # All ranks share one key.
        is_peer_lost = isinstance(error, dist.DistError) or "gloo" in str(error).lower()
        if not is_peer_lost:
            board.exchange(f"Rank {rank} failed with {type(error).__name__}: {error}")
        elif not (stall and stall.is_left_behind):
            board.exchange(None, [0])
        board.close()
        if not is_peer_lost:
            return
        if board.notes:
            raise RuntimeError(board.notes[0]) from error
        if stall and stall.has_cause:
            stuck = RuntimeError(f"The job was stuck, and a collective has failed.\n{stall.report}")
            raise stuck.with_traceback(error.__traceback__) from None
        if stall and stall.report:  # The backend's words may tell a lost peer from a silent one.
            error.args = (f"The job was stuck.\n{stall.report}\nThe collective failed: {error}",)
        error.add_note(f"Another rank has died, or was silent for {self._ranks.timeout}.")
