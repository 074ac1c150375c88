"""A lease that allows one writer at a time in a store that has no locks."""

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
"""How many times a lease is renewed within `LEASE_SECONDS`."""

_tokens_in_use: set[str] = set()


class _Holder(NamedTuple):
    """The contents of a lease file: which process holds it, and until which Unix time."""

    token: str
    host: str
    machine: str
    pid: int
    expires: float

    def has_ended(self) -> bool:
        """Return whether the holder is known to be gone. That needs it to be on this machine."""
        if self.machine != machine.machine_id():
            return False
        if self.pid == os.getpid():
            return self.token not in _tokens_in_use
        return machine.has_ended(self.pid)


class Lease:
    """A lock in the form of a file that names its holder, who rewrites it every few seconds.

    A live holder can lose the lease, if it stalls for too long or its clock is far behind. So it
    calls `check` before each change to the folder.

    Args:
        folder: The folder's name in messages.
        read: Returns the file's contents, or None if there is no file.
        write: Replaces the file's contents.
        delete: Deletes the file.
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
        """Take the lease or raise `InUse`. On exit it is deleted, if `may_release()` is true."""
        began = self._wait_until_free()
        released = threading.Event()
        renewer = threading.Thread(target=self._renew, args=[released], name="lease", daemon=True)
        self._sign()
        # Wait as long as reading and writing took, so that a rival's write has landed by the check.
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
        """Raise `InUse` if this process has lost the lease."""
        holder = self._holder()
        if holder is None:  # Someone has cleared the folder, or a later holder has come and gone.
            raise InUse(
                f"{self._folder} was taken over or cleared by another process, so this one "
                "writes no more to it. Run again to go on from what is there."
            )
        if not self._is_ours(holder):
            raise self._refusal(holder)

    def _wait_until_free(self) -> float:
        """Wait until the lease is free, and return the monotonic time of the last read's start.

        Raises `InUse` if the holder renews it meanwhile.
        """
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
        """Write this process into the lease file, with a new expiry time."""
        process = socket.gethostname(), machine.machine_id(), os.getpid()
        holder = _Holder(self._token, *process, expires=time.time() + LEASE_SECONDS)
        self._write(json.dumps(holder._asdict()).encode())

    def _holder(self) -> _Holder | None:
        try:
            facts = json.loads(self._read() or b"")
            return _Holder(*(kind(facts[name]) for name, kind in _Holder.__annotations__.items()))
        except (ValueError, TypeError, KeyError):  # A folder from a disk has an empty .lock.
            return None

    def _is_ours(self, holder: _Holder | None) -> bool:
        return holder is not None and holder.token == self._token

    def _refusal(self, holder: _Holder) -> InUse:
        return InUse(
            f"{self._folder} is in use by another process ({holder.pid} on {holder.host!r}). Wait "
            "for it, or choose another folder."
        )
