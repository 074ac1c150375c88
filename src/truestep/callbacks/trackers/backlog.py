"""The entries that a tracker may not have yet."""

import itertools
import threading
from collections import deque

MOST_BYTES = 64 << 20


class Backlog:
    """Lines of JSON, oldest first. One thread adds them, and another sends them.

    Args:
        unconfirmed_bytes: How much to keep of what was sent, for a client that only buffers it.
    """

    def __init__(self, unconfirmed_bytes: int = 0) -> None:
        self.dropped = 0
        self._unconfirmed_bytes = unconfirmed_bytes
        self._sent: deque[str] = deque()
        self._unsent: deque[str] = deque()
        self._sent_bytes = self._unsent_bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """How many lines are unsent."""
        return len(self._unsent)

    def add(self, line: str) -> None:
        with self._lock:
            self._unsent.append(line)
            self._unsent_bytes += len(line)
            while self._unsent_bytes > MOST_BYTES and len(self._unsent) > 1:
                self._unsent_bytes -= len(self._unsent.popleft())
                self.dropped += 1

    def oldest(self, count: int) -> list[str]:
        with self._lock:
            return list(itertools.islice(self._unsent, count))

    def mark_sent(self, lines: list[str]) -> None:
        """`lines` came from `oldest`. Some may have been dropped since."""
        with self._lock:
            for line in lines:
                if self._unsent and self._unsent[0] is line:
                    self._sent.append(self._unsent.popleft())
                    self._unsent_bytes -= len(line)
                    self._sent_bytes += len(line)
            while self._sent and self._sent_bytes - len(self._sent[0]) >= self._unconfirmed_bytes:
                self._sent_bytes -= len(self._sent.popleft())

    def take_back(self) -> bool:
        """Count the unconfirmed lines as unsent again, and say whether there were any."""
        with self._lock:
            lines, self._sent = self._sent, deque()
            self._unsent.extendleft(reversed(lines))
            self._unsent_bytes += self._sent_bytes
            self._sent_bytes = 0
            return bool(lines)

    def text(self) -> str:
        """All that a resumed run must offer the tracker again."""
        with self._lock:
            return "\n".join((*self._sent, *self._unsent))
