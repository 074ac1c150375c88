"""Turning a signal into a request to stop at the next safe point."""

import signal
import threading
from typing import Any

from truestep.data.workers import STOP_SIGNALS


class Interrupted(Exception):
    """Some rank was signalled, and all have reached a point at which the state can be saved."""


class Signals:
    """The handlers of SIGTERM, SIGUSR1 and SIGINT during one call to `train`.

    Attributes:
        exit_code: 128 plus the number of the first signal that this rank caught, or 0.
    """

    def __init__(self) -> None:
        self.exit_code = 0
        self._replaced: dict[int, Any] = {}

    def install(self) -> None:
        """Python allows handlers only on the main thread, so on any other this does nothing."""
        if not self._replaced and threading.current_thread() is threading.main_thread():
            for number in STOP_SIGNALS:
                self._replaced[number] = signal.signal(number, self._handle) or signal.SIG_DFL

    def uninstall(self) -> None:
        while self._replaced:
            signal.signal(*self._replaced.popitem())

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.exit_code:
            raise KeyboardInterrupt
        self.exit_code = self.exit_code or 128 + number
