"""The queue of log entries that a tracker may not have received yet."""

import itertools
import threading
from collections import deque

MAX_BYTES = 64 << 20


class EntryQueue:
    """A thread-safe queue of log entries, each a line of JSON, that wait to be sent to a tracker.

    Beyond `MAX_BYTES` of unsent lines, the oldest are dropped and counted in `dropped`.

    Args:
        unconfirmed_bytes: How much of the sent lines to keep for sending again, for a client that
            buffers them and may lose them.
    """

    def __init__(self, unconfirmed_bytes: int = 0) -> None:
        self.dropped = 0
        self._unconfirmed_bytes = unconfirmed_bytes
        self._sent: deque[str] = deque()
        self._unsent: deque[str] = deque()
        self._sent_bytes = self._unsent_bytes = 0
        self._lock = threading.Lock()

    def __len__(self) -> int:
        """Return the number of unsent lines."""
        return len(self._unsent)

    def add(self, line: str) -> None:
        with self._lock:
            self._unsent.append(line)
            self._unsent_bytes += len(line)
            while self._unsent_bytes > MAX_BYTES and len(self._unsent) > 1:
                self._unsent_bytes -= len(self._unsent.popleft())
                self.dropped += 1

    def oldest(self, count: int) -> list[str]:
        """Return up to `count` of the oldest unsent lines, without removing them."""
        with self._lock:
            return list(itertools.islice(self._unsent, count))

    def mark_sent(self, lines: list[str]) -> None:
        """Mark `lines`, a result of `oldest`, as sent. Lines dropped since then are ignored."""
        with self._lock:
            for line in lines:
                if self._unsent and self._unsent[0] is line:
                    self._sent.append(self._unsent.popleft())
                    self._unsent_bytes -= len(line)
                    self._sent_bytes += len(line)
            while self._sent and self._sent_bytes - len(self._sent[0]) >= self._unconfirmed_bytes:
                self._sent_bytes -= len(self._sent.popleft())

    def requeue_unconfirmed(self) -> bool:
        """Queue again the recently sent lines, which a failed client may have lost from its buffer.

        Returns whether there were any.
        """
        with self._lock:
            lines, self._sent = self._sent, deque()
            self._unsent.extendleft(reversed(lines))
            self._unsent_bytes += self._sent_bytes
            self._sent_bytes = 0
            return bool(lines)

    def text(self) -> str:
        """Return, for a checkpoint, the lines that the tracker may lack: just sent, or unsent."""
        with self._lock:
            return "\n".join((*self._sent, *self._unsent))
