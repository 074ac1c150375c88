"""Identifying this machine's processes, and temporary folders that are removed after a kill."""

import contextlib
import functools
import hashlib
import os
import shutil
import socket
import tempfile
import weakref
from pathlib import Path


@functools.cache
def machine_id() -> str:
    """Return an id of this host, boot and PID namespace, within which PIDs can be compared."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Linux only. They tell containers apart.
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:12]


def has_ended(pid: int) -> bool:
    """Return whether this machine has no process with that id."""
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


class Scratch:
    """A temporary folder that is deleted with this object, or after a kill by the next process."""

    def __init__(self) -> None:
        prefix = f"truestep-{machine_id()}-"
        _clear_after_the_killed(prefix, os.getpid())
        self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
        self.close = weakref.finalize(self, _remove, self.path, os.getpid())


@functools.cache
def _clear_after_the_killed(prefix: str, once_for_pid: int) -> None:
    """Delete the scratch folders of dead processes. The cache makes this run once a process."""
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        pid = folder.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and has_ended(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a forked dataloader worker.
        shutil.rmtree(folder, ignore_errors=True)
