"""Calls to an fsspec file system, retried while the store is down. Errors show no secrets."""

import errno
import logging
import os
import time
from collections.abc import Mapping
from typing import Any

from truestep._support.credentials import without_secrets
from truestep.errors import InputError

logger = logging.getLogger("truestep")

RETRY_SECONDS = 60.0
"""How long a failing call is retried."""
FIRST_RETRY_SECONDS = 10.0
"""How long a call is retried before the store's first answer, since its address may be wrong."""
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.25, 8.0

_MISTAKES = (ValueError, TypeError, NotImplementedError, ImportError)


class StoreIsDown(OSError):
    """The error for a call to the store that has failed on every retry."""


class Client:
    """A wrapper that calls the fsspec file system of a URL, and retries transient failures.

    Attributes:
        root: The URL's path, as the file system spells it.
        is_down: Whether the last call ran out of retries. Cleanup is then skipped, since it would
            wait as long again.
    """

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._url, self._options = url, options
        self._retry_seconds = FIRST_RETRY_SECONDS
        self.is_down = False
        from fsspec import url_to_fs

        try:
            # A cached instance would keep the credentials of its first use.
            self.fs, root = url_to_fs(url, **{"skip_instance_cache": True, **options})
        except ImportError as error:
            repair = "pip install 'truestep[s3]'" if url.startswith("s3") else str(error)
            raise InputError(f"{url} needs a package that is not installed: {repair}") from None
        except Exception as error:
            raise InputError(f"Can't open {url}: {self._text(error)}.") from None
        self.root: str = root.rstrip("/")

    def __call__(self, method: str, *args: Any, **options: Any) -> Any:
        """Call the file system's `method` and return its result. Any error becomes an `OSError`."""
        began, pause = time.monotonic(), FIRST_PAUSE_SECONDS
        while True:
            try:
                self.fs.invalidate_cache()  # Other processes write there too.
                result = getattr(self.fs, method)(*args, **options)
            except Exception as error:
                final, text = self._final_form(error), self._text(error)
            else:
                self._retry_seconds, self.is_down = RETRY_SECONDS, False
                return result
            # Raised outside `except`, so that no traceback shows the original error's secrets.
            if final is not None:
                raise final
            if (waited := time.monotonic() - began) >= self._retry_seconds:
                self.is_down = True
                raise StoreIsDown(f"the store has failed for {waited:.0f} s, last with {text}")
            if pause == FIRST_PAUSE_SECONDS:
                logger.warning("%s has failed with %s. Trying again.", self._url, text)
            time.sleep(pause)
            pause = min(2 * pause, LONGEST_PAUSE_SECONDS)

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
