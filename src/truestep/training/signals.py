"""Turning a signal into a request to stop at the next safe point."""

import contextlib
import logging
import math
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Iterator
from typing import Any, TextIO, TypeVar

from truestep.data.workers import STOP_SIGNALS

logger = logging.getLogger("truestep")
T = TypeVar("T")

LOADER_SECONDS = 5.0
"""After a signal, a loader that has been silent this long is no longer waited for."""


class Interrupted(Exception):
    """Some rank was signalled, and all have reached a point at which the state can be saved."""


class _LoaderIsSilent(BaseException):
    """Raised inside the loader. A dataset's own `except Exception` must not catch it."""


class Signals:
    """The handlers of SIGTERM, SIGUSR1 and SIGINT during one call to `train`.

    Attributes:
        exit_code: 128 plus the number of the first signal that this rank caught, or 0.
    """

    def __init__(self) -> None:
        self.exit_code = 0
        self._installed: contextlib.ExitStack | None = None
        self._waiting_since = math.inf
        self._loader_error: BaseException | None = None

    def install(self) -> None:
        """Python allows handlers only on the main thread, so on any other this does nothing."""
        if self._installed or threading.current_thread() is not threading.main_thread():
            return
        self._installed = undo = contextlib.ExitStack()
        for number in STOP_SIGNALS:
            former = signal.signal(number, self._handle) or signal.SIG_DFL
            undo.callback(signal.signal, number, former)
        self._watch_loader(undo)
        for name in ("stdout", "stderr"):
            if _is_pipe(stream := getattr(sys, name)):
                setattr(sys, name, output := _PipedOutput(stream, self))
                undo.callback(setattr, sys, name, stream)
                undo.callback(output.flush)

    def uninstall(self) -> None:
        installed, self._installed = self._installed, None
        if installed:
            installed.close()
        self._loader_error = None

    def wait_for(self, steps: Iterator[T], otherwise: T) -> T:
        """The next of `steps`, or `otherwise` if the loader fails or is stuck after a signal."""
        try:
            self._waiting_since = time.monotonic()
            step = next(steps)
            self._waiting_since = math.inf
            return step
        except (Exception, _LoaderIsSilent) as error:
            if not self.exit_code:
                raise
            logger.warning("Stopping without the next batch: %s", error)
            # Its traceback keeps the loader alive, whose shutdown is slow, until after the save.
            self._loader_error = error
            return otherwise
        finally:
            self._waiting_since = math.inf

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.exit_code:
            raise KeyboardInterrupt
        if not self.exit_code:
            self.exit_code = 128 + number
        elif self._loader_is_silent():
            raise _LoaderIsSilent(f"the loader has given nothing for {LOADER_SECONDS:g} s.")

    def _loader_is_silent(self) -> bool:
        return time.monotonic() - self._waiting_since > LOADER_SECONDS

    def _watch_loader(self, undo: contextlib.ExitStack) -> None:
        """Only a further signal can break the main thread out of a wait, so a thread sends one.

        A handler can't start it, since the next signal might raise in the middle of that.
        """
        ended, main = threading.Event(), threading.get_ident()

        def watch() -> None:
            while not ended.wait(LOADER_SECONDS / 10):
                if self.exit_code and self._loader_is_silent():
                    signal.pthread_kill(main, signal.SIGTERM)

        watcher = threading.Thread(target=watch, name="loader watch", daemon=True)
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(ended.set)


def ending(exit_code: int) -> BaseException:
    """What `train` raises after a signal. Ctrl-C must not end a notebook or a prompt."""
    interactive = hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules
    if interactive and exit_code == 128 + signal.SIGINT:
        return KeyboardInterrupt()
    return SystemExit(exit_code)


def _is_pipe(stream: Any) -> bool:
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except (AttributeError, OSError, ValueError):
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


class _PipedOutput:
    """A stream whose reader, such as `tee`, may die of the signal that asks this process to save.

    What is printed after that is dropped. Without a signal, a broken pipe raises as ever.
    """

    def __init__(self, stream: TextIO, signals: Signals) -> None:
        self._stream, self._signals = stream, signals

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._reader_may_be_gone():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._reader_may_be_gone():
            self._stream.flush()

    @contextlib.contextmanager
    def _reader_may_be_gone(self) -> Iterator[None]:
        try:
            yield
        except ConnectionError:
            if not self._signals.exit_code:
                raise
            # The descriptor itself is redirected, or Python's last flush would fail too.
            nowhere = os.open(os.devnull, os.O_WRONLY)
            os.dup2(nowhere, self._stream.fileno())
            os.close(nowhere)
