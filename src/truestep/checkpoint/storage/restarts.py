"""Waiting for the lock of a job's earlier start, which a launcher has begun to replace."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from truestep._support import launcher
from truestep.checkpoint.storage.base import InUse
from truestep.checkpoint.storage.client import stop_if_signalled

logger = logging.getLogger("truestep")
T = TypeVar("T")

HANDOVER_SECONDS = 120.0
"""How long a restart waits for a lock. NFS keeps the lock of a lost machine for 90 s."""


def after_earlier_start(folder: object, lock: Callable[[], T]) -> T:
    """Return `lock()`, which raises `InUse` if another process holds the lock of `folder`.

    In a job that a launcher restarts, that process may be a rank of the earlier start that is still
    saving. To fail would use up the launcher's restarts in seconds, so `lock` is tried again.
    """
    deadline, has_told = time.monotonic() + HANDOVER_SECONDS, False
    while True:
        try:
            return lock()
        except InUse:
            if not launcher.may_be_restart() or time.monotonic() > deadline:
                raise
        if not has_told:
            has_told = True
            logger.warning(
                "%s is in use, perhaps by an earlier start of this job. Waiting up to %.0f s.",
                folder,
                HANDOVER_SECONDS,
            )
        stop_if_signalled()
        time.sleep(0.2)
