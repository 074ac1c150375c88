"""Notes that the ranks leave for each other in the process group's store.

A collective can't carry them, since a rank that is stuck joins none.
"""

import json
import threading
from collections.abc import Iterable
from typing import Any

from truestep._support import private

ANSWER_SECONDS = 5.0
"""How long anyone waits for the store, whose machine may be lost."""


class Board:
    """A key for each rank, which a thread reads and writes, so that no caller hangs on the store.

    Args:
        topic: The start of the keys, which must be the same on every rank.
        connects: Whether to open another connection to the store. The default one is locked while
            this rank waits in it, as it does to form a process group.

    Attributes:
        notes: The latest note that was read of each rank.
        answers: How many exchanges the store has answered.
    """

    def __init__(self, topic: str, rank: int, *, connects: bool = False) -> None:
        self._topic, self._rank, self._connects = topic, rank, connects
        self.notes: dict[int, Any] = {}
        self.answers = 0
        self._store: Any = None
        self._has_failed = False
        self._thread: threading.Thread | None = None

    def exchange(self, note: Any, wanted: Iterable[int] = ()) -> None:
        """Start to post this rank's `note`, unless it is None, and to read the `wanted` ranks'.

        This does nothing while an earlier exchange is under way, or once the store has failed,
        since PyTorch prints a long trace for each failure.
        """
        if not (self._has_failed or (self._thread and self._thread.is_alive())):
            self._thread = threading.Thread(
                target=self._exchange, args=(note, list(wanted)), name="watchdog store", daemon=True
            )
            self._thread.start()

    def _exchange(self, note: Any, wanted: list[int]) -> None:
        try:
            if self._store is None:
                store = private.default_store()
                self._store = store.clone() if self._connects else store
            store = self._store
            if note is not None:
                store.set(f"{self._topic}/{self._rank}", json.dumps(note))
            for rank in wanted:
                if store.check([key := f"{self._topic}/{rank}"]):
                    self.notes[rank] = json.loads(store.get(key))
            self.answers += 1
        except (RuntimeError, ValueError):  # The store has died, or the group was destroyed.
            self._has_failed = True

    def close(self) -> None:
        """Wait for the exchange that is under way, and drop the connection."""
        if self._thread is not None:
            self._thread.join(ANSWER_SECONDS)
        self._store = self._thread = None
