"""Turns a signal into a request to stop at the next point at which the state can be saved."""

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
"""After a signal, the trainer waits at most this long for the data loader's next batch."""


class Interrupted(Exception):
    """Raised on all ranks, at a point where the state can be saved, after any rank got a signal."""


class _LoaderIsSilent(BaseException):
    """Raised by the signal handler to break out of a data loader that gives no batch.

    It is a `BaseException`, so that an `except Exception` in a dataset doesn't catch it.
    """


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
        self._relays: list[_PipeRelay] = []

    def install(self) -> None:
        """Install the handlers. This does nothing off the main thread, where Python forbids it."""
        if self._installed or threading.current_thread() is not threading.main_thread():
            return
        self._installed = undo = contextlib.ExitStack()
        for number in STOP_SIGNALS:
            former = signal.signal(number, self._handle) or signal.SIG_DFL
            undo.callback(signal.signal, number, former)
        piped = {stream.fileno(): stream for stream in (sys.stdout, sys.stderr) if _is_pipe(stream)}
        self._relays = [undo.enter_context(_PipeRelay(stream)) for stream in piped.values()]
        self._start_watcher(undo)
        undo.callback(self._flush_relays)

    def _flush_relays(self) -> None:
        """Flush stdout and stderr if a signal has redirected them, and prevent later redirections.

        Call it before the watcher thread ends, since that thread empties the pipes that they fill.
        """
        relays, self._relays = self._relays, []
        for relay in relays:
            relay.flush()

    def uninstall(self) -> None:
        installed, self._installed = self._installed, None
        if installed:
            installed.close()
        self._loader_error = None

    def wait_for(self, steps: Iterator[T]) -> T | None:
        """Return `next(steps)`, or None if the loader fails or hangs after a signal."""
        try:
            self._waiting_since = time.monotonic()
            step = next(steps)
            self._waiting_since = math.inf
            return step
        except (Exception, _LoaderIsSilent) as error:
            if not self.exit_code:
                raise
            logger.warning("Stopping without the next batch: %s", error)
            # The traceback keeps the loader alive, so its slow shutdown comes after the save.
            self._loader_error = error
            return None
        finally:
            self._waiting_since = math.inf

    def _handle(self, number: int, frame: Any) -> None:
        if number == signal.SIGINT and self.exit_code:
            raise KeyboardInterrupt
        if not self.exit_code:
            self.exit_code = 128 + number
            for relay in self._relays:
                relay.divert()
        elif self._loader_is_silent():
            raise _LoaderIsSilent(f"the loader has given nothing for {LOADER_SECONDS:g} s.")

    def _loader_is_silent(self) -> bool:
        return time.monotonic() - self._waiting_since > LOADER_SECONDS

    def _start_watcher(self, undo: contextlib.ExitStack) -> None:
        """Start the thread that, after a signal, interrupts a hanging loader and forwards output.

        Only another signal can break the main thread out of a wait, so the thread sends one. The
        handler can't start the thread, since the next signal might raise in the middle of that.
        """
        ended, main = threading.Event(), threading.get_ident()
        relays = self._relays

        def watch() -> None:
            while not ended.wait(LOADER_SECONDS / 10):
                if self.exit_code and self._loader_is_silent():
                    signal.pthread_kill(main, signal.SIGTERM)
                for relay in relays:
                    relay.forward()

        watcher = threading.Thread(target=watch, name="loader watch", daemon=True)
        watcher.start()
        undo.callback(watcher.join)
        undo.callback(ended.set)


def exit_exception(exit_code: int) -> BaseException:
    """Return the exception that `train` raises after a signal.

    That is `SystemExit`, except for Ctrl-C in a notebook or at a prompt, which must stay alive.
    """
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


class _PipeRelay:
    """Keeps `print` from raising when a signal has also killed the pipe's reader, such as `tee`.

    A `BrokenPipeError` would end the run before it has saved. So after a signal, `divert` points
    the stream's file descriptor at a second pipe, and `forward` copies from there to the reader
    for as long as the reader lives. Before a signal, the stream is left alone.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._descriptor, self._is_diverted = stream, stream.fileno(), False
        self._target = os.dup(self._descriptor)
        self._read_end, self._write_end = os.pipe()
        os.set_blocking(self._read_end, False)

    def __enter__(self) -> "_PipeRelay":
        return self

    def __exit__(self, *error: object) -> None:
        if self._is_diverted:
            self.forward()
            os.dup2(self._target, self._descriptor)
        for descriptor in (self._target, self._read_end, self._write_end):
            os.close(descriptor)

    def divert(self) -> None:
        os.dup2(self._write_end, self._descriptor)
        self._is_diverted = True

    def flush(self) -> None:
        if self._is_diverted:
            self._stream.flush()

    def forward(self) -> None:
        """Copy the diverted output to the original pipe, or drop it if the reader has died."""
        with contextlib.suppress(BlockingIOError):
            while data := os.read(self._read_end, 65_536):
                try:
                    while data:
                        data = data[os.write(self._target, data) :]
                except ConnectionError:
                    # Later output is discarded too, or Python's flush at exit would fail.
                    nowhere = os.open(os.devnull, os.O_WRONLY)
                    os.dup2(nowhere, self._target)
                    os.close(nowhere)
