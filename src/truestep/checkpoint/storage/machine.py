"""This machine's processes, and the temporary folders that they leave when they are killed."""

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
    """The same for all processes that see each other's ids, and for no others."""
    facts = [socket.gethostname()]
    with contextlib.suppress(OSError):  # Only Linux has these, and containers.
        facts.append(Path("/proc/sys/kernel/random/boot_id").read_text())
        facts.append(str(Path("/proc/self/ns/pid").readlink()))
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:12]


def has_ended(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except (OSError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


class Scratch:
    """A temporary folder that goes with this object. After a kill, the next process removes it."""

    def __init__(self) -> None:
        prefix = f"truestep-{machine_id()}-"
        _clear_after_the_killed(prefix, os.getpid())
        self.path = Path(tempfile.mkdtemp(prefix=f"{prefix}{os.getpid()}-"))
        self.close = weakref.finalize(self, _remove, self.path, os.getpid())


@functools.cache
def _clear_after_the_killed(prefix: str, once_for_pid: int) -> None:
    for folder in Path(tempfile.gettempdir()).glob(f"{prefix}*"):
        pid = folder.name.removeprefix(prefix).partition("-")[0]
        if pid.isdecimal() and has_ended(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # Not in a loader's worker.
        shutil.rmtree(folder, ignore_errors=True)
