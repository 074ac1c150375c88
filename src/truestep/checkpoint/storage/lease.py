"""A lease that allows one writer at a time in a store that has no locks.

The holder has two files. Its claim, `.claim-TOKEN.lock`, is written once, and gives the right to
write for as long as it exists. Its heartbeat, `.lock`, is rewritten every few seconds. A process
that sees no heartbeat for `LEASE_SECONDS` deletes the claim. So a holder that has stalled can't
regain the lease with a late heartbeat. No machine's clock is compared with another's.
"""

import contextlib
import json
import logging
import os
import re
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from truestep.checkpoint.storage import machine
from truestep.checkpoint.storage.base import InUse
from truestep.checkpoint.storage.client import stop_if_signalled
from truestep.checkpoint.storage.object_calls import Objects
from truestep.checkpoint.storage.restarts import after_earlier_start

logger = logging.getLogger("truestep")

LEASE_SECONDS = 30.0
"""A lease that has not been renewed for this long is free."""
RENEWALS = 6
"""How many times a lease is renewed within `LEASE_SECONDS`."""

_HEARTBEAT, _CLOCK = ".lock", ".clock.lock"
_CLAIM = re.compile(r"\.claim-\w+\.lock")
_TIMESTAMP_SECONDS = 2.0
"""How coarse a store's modification times may be."""

_claims_in_use: set[str] = set()


class _Holder(NamedTuple):
    """The process that holds or last held the lease, as its heartbeat file describes it.

    Attributes:
        token: The name of the process's claim file.
        is_alone: Whether this process is the only possible writer, so that its death ends all
            writing. It is not if other ranks write too, or a stalled earlier holder still may.
    """

    token: str
    host: str
    machine: str
    pid: int
    is_alone: bool

    def has_ended(self) -> bool:
        """Return whether the holder is known to be gone. On another machine that is never known."""
        if self.machine != machine.machine_id():
            return False
        if self.pid == os.getpid():
            return self.token not in _claims_in_use
        return machine.has_ended(self.pid)


class Lease:
    """The exclusive right to write to a folder, which a background thread keeps renewing.

    If the holder stalls for `LEASE_SECONDS`, another process may take the lease over.

    Args:
        folder: The folder's name in messages.
        claim: The name of rank 0's claim file, for a rank that writes under rank 0's lease and only
            checks it. None makes a new claim.
    """

    def __init__(self, folder: str, objects: Objects, claim: str | None = None) -> None:
        self._folder, self._objects = folder, objects.checked_by(None)
        self.claim = claim or f".claim-{secrets.token_hex(16)}.lock"
        self._is_alone, self._signing = False, threading.Lock()

    @contextlib.contextmanager
    def held(self, after_takeover: Callable[[], None]) -> Iterator[None]:
        """Hold the lease for a `with` block, or raise `InUse`.

        If an earlier writer may only have stalled, `after_takeover` is called before the block, to
        make its late writes harmless. If that call fails, the lease is left to expire, so that the
        next holder calls it again. It is also left to expire if the store is down on exit.
        """
        earlier, may_wake = after_earlier_start(self._folder, self._wait_until_free)
        self._objects.write(self.claim)
        if self._claims() - earlier != {self.claim}:
            self._objects.delete(self.claim)
            raise self._refusal(None)
        released, may_release = threading.Event(), not may_wake
        self._is_alone = not may_wake
        renewer = threading.Thread(target=self._renew, args=[released], name="lease", daemon=True)
        _claims_in_use.add(self.claim)
        try:
            for claim in earlier:
                self._objects.delete(claim)
            self._sign()
            renewer.start()
            if may_wake:
                after_takeover()
            may_release = self._is_alone = True
            yield
        finally:
            released.set()
            _claims_in_use.discard(self.claim)
            if may_release and not self._objects.call.is_down:
                renewer.join() if renewer.is_alive() else None
                with contextlib.suppress(OSError, InUse):  # It will expire.
                    self.check()
                    self._objects.delete(self.claim)
                    self._objects.delete(_HEARTBEAT)

    def share(self) -> None:
        """Record that other ranks write under this lease, and may outlive this process."""
        self._is_alone = False
        self._sign()

    def check(self) -> None:
        """Raise `InUse` if this process has lost the lease."""
        holder = _holder_in(self._objects.read(_HEARTBEAT))
        # A heartbeat that names another claim is a late one, as long as this claim exists.
        if holder is not None and not _CLAIM.fullmatch(holder.token):
            raise self._refusal(holder)
        self._check_claim()

    def _check_claim(self) -> None:
        if self._objects.read(self.claim) is None:
            raise InUse(
                f"{self._folder} was taken over or cleared by another process, so this one "
                "writes no more to it. Run again to go on from what is there."
            )

    def _claims(self) -> set[str]:
        return set(filter(_CLAIM.fullmatch, self._objects.top_files()))

    def _wait_until_free(self) -> tuple[set[str], bool]:
        """Wait until the lease is released, its holder is dead, or it has expired.

        Raises `InUse` if the holder renews it meanwhile.

        Returns:
            The names of the claim files that earlier holders left behind, and whether one of those
            holders, or one of their ranks, may still be alive and write.
        """
        claims, first = self._claims(), self._objects.read(_HEARTBEAT)
        holder = _holder_in(first)
        is_only_holder = claims <= ({holder.token} if holder else set())
        if is_only_holder and (holder is None or holder.has_ended()):
            # A thread of this process may still be in a call that was abandoned.
            is_dead = holder is not None and holder.is_alone and holder.pid != os.getpid()
            return claims, bool(claims) and not is_dead
        seconds = LEASE_SECONDS - (self._heartbeat_age() if is_only_holder else 0)
        if seconds > 0:
            logger.warning(
                "%s was in use a moment ago. Waiting up to %.0f s to see whether it still is.",
                self._folder,
                seconds,
            )
        deadline = time.monotonic() + seconds
        while True:
            is_last_look = time.monotonic() >= deadline
            latest = self._objects.read(_HEARTBEAT)
            if latest != first and (renewed_by := _holder_in(latest)):
                raise self._refusal(renewed_by)
            is_gone = holder is not None and (latest is None or holder.has_ended())
            if is_last_look or (is_gone and self._claims() <= {holder and holder.token}):
                return (left := claims & self._claims()), bool(left)
            stop_if_signalled()
            time.sleep(LEASE_SECONDS / RENEWALS / 5)

    def _heartbeat_age(self) -> float:
        """Return a lower bound, in seconds, on the heartbeat's age by the store's clock."""
        self._objects.write(_CLOCK)
        now, then = self._objects.modified(_CLOCK), self._objects.modified(_HEARTBEAT)
        self._objects.delete(_CLOCK)
        return 0 if now is None or then is None else max(now - then - _TIMESTAMP_SECONDS, 0)

    def _renew(self, released: threading.Event) -> None:
        with contextlib.suppress(InUse):  # The next write reports that.
            while not released.wait(LEASE_SECONDS / RENEWALS):
                with contextlib.suppress(OSError):  # The next save reports a store that stays down.
                    self.check()
                    self._sign() if not released.is_set() else None

    def _sign(self) -> None:
        """Write a heartbeat that names this process, and differs from every earlier one."""
        with self._signing:
            process = socket.gethostname(), machine.machine_id(), os.getpid()
            holder = _Holder(self.claim, *process, self._is_alone)
            text = json.dumps(holder._asdict() | {"beat": secrets.token_hex(8)})
            self._objects.checked_by(self._check_claim).write(_HEARTBEAT, text.encode())

    def _refusal(self, holder: _Holder | None) -> InUse:
        which = f" ({holder.pid} on {holder.host!r})" if holder else ""
        return InUse(
            f"{self._folder} is in use by another process{which}. Wait for it, or choose another "
            "folder."
        )


def _holder_in(heartbeat: bytes | None) -> _Holder | None:
    try:
        facts = {"is_alone": False} | json.loads(heartbeat or b"")
        return _Holder(*(kind(facts[name]) for name, kind in _Holder.__annotations__.items()))
    except (ValueError, TypeError, KeyError):  # A folder from a disk has an empty .lock.
        return None
