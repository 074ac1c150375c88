"""One writer at a time in a store that has no locks."""

import contextlib
import json
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truestep.checkpoint.storage import machine
from truestep.checkpoint.storage.base import InUse

logger = logging.getLogger("truestep")

LEASE_SECONDS = 30.0
"""A lease that has not been renewed for this long is free."""
RENEWALS = 6
"""How often it is renewed in that time."""

_tokens_in_use: set[str] = set()


class _Holder(NamedTuple):
    token: str
    host: str
    machine: str
    pid: int
    expires: float

    def has_ended(self) -> bool:
        """Known at once only for a process of this machine."""
        if self.machine != machine.machine_id():
            return False
        if self.pid == os.getpid():
            return self.token not in _tokens_in_use
        return machine.has_ended(self.pid)


class Lease:
    """A file that names the holder of a folder, which writes it again every few seconds.

    A holder that has been silent for too long, or whose clock is far behind, can be replaced while
    it lives. So it calls `check` before each change, and stops there.

    Args:
        read: Gives the file's contents, or None if there is none.
    """

    def __init__(
        self,
        folder: str,
        read: Callable[[], bytes | None],
        write: Callable[[bytes], None],
        delete: Callable[[], None],
    ) -> None:
        self._folder, self._read, self._write, self._delete = folder, read, write, delete
        self._token = secrets.token_hex(16)

    @contextlib.contextmanager
    def held(self, may_release: Callable[[], bool]) -> Iterator[None]:
        began = self._wait_until_free()
        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[released], name="lease", daemon=True)
        self._sign()
        # A rival that found the lease free just before that has then signed too, and one has lost.
        time.sleep(min(time.monotonic() - began, LEASE_SECONDS / RENEWALS))
        self.check()
        _tokens_in_use.add(self._token)
        renewer.start()
        try:
            yield
        finally:
            released.set()
            _tokens_in_use.discard(self._token)
            if may_release():
                renewer.join()
                with contextlib.suppress(OSError, InUse):  # It will expire.
                    self._delete() if self._is_ours(self._holder()) else None

    def check(self) -> None:
        """Raise if another process has taken the lease."""
        holder = self._holder()
        if holder is None:  # Someone has cleared the folder, or a later holder has come and gone.
            raise InUse(
                f"{self._folder} was taken over or cleared by another process, so this one "
                "writes no more to it. Run again to go on from what is there."
            )
        if not self._is_ours(holder):
            raise self._refusal(holder)

    def _wait_until_free(self) -> float:
        """Returns when the look that found it free began."""
        looked, first = time.monotonic(), self._holder()
        if first is None or first.has_ended():
            return looked
        seconds = min(first.expires - time.time(), LEASE_SECONDS)
        if seconds > 0:
            logger.warning(
                "%s was in use a moment ago. Waiting up to %.0f s to see whether it still is.",
                self._folder,
                seconds,
            )
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            time.sleep(LEASE_SECONDS / RENEWALS / 5)
            looked, holder = time.monotonic(), self._holder()
            if holder is None or holder.has_ended():
                break
            if holder != first:
                raise self._refusal(holder)
        return looked

    def _renew(self, released: threading.Event) -> None:
        while not released.wait(LEASE_SECONDS / RENEWALS):
            with contextlib.suppress(OSError):  # The next save reports a store that stays down.
                if not self._is_ours(self._holder()) or released.is_set():
                    return
                self._sign()

    def _sign(self) -> None:
        process = socket.gethostname(), machine.machine_id(), os.getpid()
        holder = _Holder(self._token, *process, expires=time.time() + LEASE_SECONDS)
        self._write(json.dumps(holder._asdict()).encode())

    def _holder(self) -> _Holder | None:
        try:
            facts = json.loads(self._read() or b"")
            return _Holder(*(kind(facts[name]) for name, kind in _Holder.__annotations__.items()))
        except (ValueError, TypeError, KeyError):  # A folder copied from a disk has an empty one.
            return None

    def _is_ours(self, holder: _Holder | None) -> bool:
        return holder is not None and holder.token == self._token

    def _refusal(self, holder: _Holder) -> InUse:
        return InUse(
            f"{self._folder} is in use by another process ({holder.pid} on {holder.host!r}). Wait "
            "for it, or choose another folder."
        )
