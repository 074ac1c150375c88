"""Calls to an fsspec file system, with retries and a time limit. Errors show no secrets."""

import contextlib
import errno
import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from contextvars import ContextVar
from functools import partial
from typing import Any

from truestep._support.credentials import without_secrets
from truestep.errors import CheckpointError, InputError

logger = logging.getLogger("truestep")

RETRY_SECONDS = 60.0
"""How long a failing call is retried."""
FIRST_RETRY_SECONDS = 10.0
"""How long a call is retried before the store's first answer, since its address may be wrong."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8.0
SILENT_SECONDS = 10.0
"""Each try waits at least this long for the store's answer."""
PING_SECONDS = 1.0
"""During a slow call, a small request is sent this often to tell whether the store answers."""

_TICK_SECONDS = 0.1
_MISTAKES = (ValueError, TypeError, NotImplementedError, ImportError)
_caught_signal: ContextVar[Callable[[], int | None]] = ContextVar("signal", default=lambda: None)


class StoreIsDown(OSError):
    """The error for a call to the store that has failed on every retry, or has had no answer."""


class Signalled(CheckpointError):
    """The error for a wait that a signal has ended. Its argument is the signal's number."""


@contextlib.contextmanager
def waiting_until_signal(caught: Callable[[], int | None], *numbers: int) -> Iterator[None]:
    """Let the signals in `numbers` abort this thread's waits for a store or a lease, in a block.

    Such a wait then raises `Signalled`.

    Args:
        caught: Returns the number of the signal that has been caught, or None.
    """
    token = _caught_signal.set(lambda: caught() if caught() in numbers else None)
    try:
        yield
    finally:
        _caught_signal.reset(token)


def stop_if_signalled() -> None:
    """Raise `Signalled` inside `waiting_until_signal`, if a signal has been caught."""
    if number := _caught_signal.get()():
        raise Signalled(number)


class Client:
    """A wrapper that calls the fsspec file system of a URL, and retries transient failures.

    Each call runs on a thread, and is abandoned if the store is silent. The libraries' time limits
    can't be used, since they differ by file system and are multiplied by the libraries' retries.

    Attributes:
        root: The URL's path, as the file system spells it.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._retry_seconds = FIRST_RETRY_SECONDS
        self._has_failed = False
        self._abandoned: list[Future[Any]] = []
        from fsspec import get_filesystem_class, url_to_fs

        try:
            get_filesystem_class(url.partition(":")[0])  # An import is not the store's silence.
            # A cached instance would keep the credentials of its first use.
            opening = partial(url_to_fs, url, **{"skip_instance_cache": True, **options})
            self.fs, root = self._finished(opening, SILENT_SECONDS, ping=None).result()
        except ImportError as error:
            repair = "pip install 'truestep[s3]'" if url.startswith("s3") else str(error)
            raise InputError(f"{url} needs a package that is not installed: {repair}") from None
        except Exception as error:
            raise InputError(f"Can't open {url}: {self._text(error)}.") from None
        self.root: str = root.rstrip("/")

    @property
    def is_down(self) -> bool:
        """Whether the last call ran out of retries, or an abandoned call may yet take effect.

        Cleanup is then skipped, since it would wait as long again.
        """
        return self._has_failed or not all(call.done() for call in self._abandoned)

    def __call__(
        self, method: str, *args: Any, check: Callable[[], None] | None = None, **options: Any
    ) -> Any:
        """Call the file system's `method` and return its result. Any error becomes an `OSError`.

        `check` is called before each try, and may raise to prevent it.
        """
        began, pause = time.monotonic(), FIRST_PAUSE_SECONDS
        while True:
            if check is not None:
                check()
            left = began + self._retry_seconds - time.monotonic()
            call = self.once(method, *args, seconds=left, **options)
            if not isinstance(error := call.exception(), Exception):
                self._retry_seconds, self._has_failed = RETRY_SECONDS, False
                return call.result()
            if (final := self._final_form(error)) is not None:
                raise final
            text = self._text(error)
            if (waited := time.monotonic() - began) >= self._retry_seconds:
                self._has_failed = True
                raise StoreIsDown(f"the store has failed for {waited:.0f} s, last with {text}")
            if pause == FIRST_PAUSE_SECONDS:
                logger.warning("%s has failed with %s. Trying again.", self._url, text)
            stop_if_signalled()
            time.sleep(min(pause, self._retry_seconds - waited))
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

    def once(self, method: str, *args: Any, seconds: float = 0, **options: Any) -> Future[Any]:
        """Try a call once, and return its finished future, whose error may hold secrets.

        Raises `StoreIsDown` if the store is silent for `seconds`, or `SILENT_SECONDS` if longer.
        """
        self.fs.invalidate_cache()  # Other processes write there too.
        work = partial(getattr(self.fs, method), *args, **options)
        ping = partial(self.fs.cat_file, f"{self.root}/.ping")
        return self._finished(work, max(seconds, SILENT_SECONDS), ping)

    def _finished(
        self, work: Callable[[], Any], seconds: float, ping: Callable[[], Any] | None
    ) -> Future[Any]:
        """Run `work` on a thread, and return its future once it has finished.

        While `work` is slow, the small request `ping` is repeated to tell a long transfer from a
        dead store. If neither has answered for `seconds`, `work` is abandoned and `StoreIsDown` is
        raised. The wait counts polls and not clock time, so that a pause of this process is not a
        timeout.
        """
        call, pinged, silent = _in_background(work), None, 0.0
        try:
            while not wait([call], _TICK_SECONDS).done:
                silent += _TICK_SECONDS
                if pinged is not None and pinged.done():
                    if isinstance(pinged.exception(), FileNotFoundError | PermissionError | None):
                        pinged, silent, self._retry_seconds = None, 0.0, RETRY_SECONDS
                    elif silent % PING_SECONDS < _TICK_SECONDS:
                        pinged = None
                if silent >= seconds:
                    self._has_failed = True
                    raise StoreIsDown(f"the store has not answered for {silent:.0f} s")
                if silent >= 2 * PING_SECONDS:
                    stop_if_signalled()
                if silent >= PING_SECONDS and pinged is None and ping is not None:
                    pinged = _in_background(ping)
        finally:
            if not call.done():
                self._abandoned.append(call)
        return call

    def _final_form(self, error: Exception) -> OSError | None:
        """Return the `OSError` to raise for a permanent error, or None if a retry may succeed."""
        if isinstance(error, FileNotFoundError):
            return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
            return PermissionError(
                f"the credentials are missing, wrong or lack a permission ({self._text(error)})"
            )
        is_full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)
        return OSError(self._text(error)) if is_full or isinstance(error, _MISTAKES) else None

    def _text(self, error: Exception) -> str:
        return without_secrets(f"{type(error).__name__}: {error}", self._options).rstrip(".")


def _in_background(work: Callable[[], Any]) -> Future[Any]:
    """Start `work` on a daemon thread. An executor's thread would hold up the process's exit."""
    future: Future[Any] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="store call", daemon=True).start()
    return future
