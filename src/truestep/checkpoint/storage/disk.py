"""A folder on a local or shared disk. A subfolder is committed by renaming it."""

import contextlib
import errno
import fcntl
import functools
import os
import re
import shutil
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Self

from truestep.checkpoint.storage.base import WRITING, InUse, Storage
from truestep.checkpoint.storage.restarts import after_earlier_start

_REMOVING = ".removing-"
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP)

_locks: set[IO[bytes]] = set()


def _close_inherited_locks() -> None:
    """Close the lock files in a forked child.

    A dataloader worker can outlive a killed parent, and must not lock out the next start.
    """
    while _locks:
        _locks.pop().close()


os.register_at_fork(after_in_child=_close_inherited_locks)


class Disk(Storage):
    """A `Storage` on a POSIX file system, which is locked with `flock`."""

    location: Path

    def __init__(self, path: Path) -> None:
        self.location = path

    def __truediv__(self, name: str) -> Self:
        return type(self)(self.location / name)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self.location.mkdir(parents=True, exist_ok=True)
        with (self.location / ".lock").open("ab", buffering=0) as lock:
            try:
                after_earlier_start(self, functools.partial(self._lock, lock))
            except OSError as error:
                if error.errno not in _NO_LOCKS:
                    raise
                warnings.warn(
                    f"The file system of {self} has no locks, so nothing keeps a second run out "
                    "of that folder. Start only one.",
                    stacklevel=1,
                )
            _locks.add(lock)
            try:
                yield
            finally:
                _locks.discard(lock)
                with contextlib.suppress(OSError, ValueError):  # A new fork may still have it open.
                    fcntl.flock(lock, fcntl.LOCK_UN)

    def _lock(self, file: IO[bytes]) -> None:
        try:
            # Unlike lockf's, this lock survives when the process opens the file again.
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InUse(
                f"{self} is in use by another process. Wait for it, or choose another folder."
            ) from None

    def names(self) -> list[str]:
        return [entry.name for entry in self._entries()]

    def folders(self) -> list[str]:
        found = (entry.name for entry in self._entries() if entry.is_symlink() or entry.is_dir())
        return [name for name in found if not name.startswith((WRITING, _REMOVING))]

    def _entries(self) -> list[os.DirEntry[str]]:
        try:
            return list(os.scandir(_looked_up(self.location)))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def is_link(self, name: str) -> bool:
        return (self.location / name).is_symlink()

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        path = _looked_up(self.location / name)
        if not path.is_file():
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        yield path

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        path = _looked_up(self.location) / name
        yield path
        sync_to_disk(path)

    def begin(self, name: str) -> str:
        (self.location / (WRITING + name)).mkdir(exist_ok=True)
        return WRITING + name

    def commit(self, name: str) -> None:
        sync_to_disk(self.location / (WRITING + name))
        self.rename(WRITING + name, name)

    def rename(self, name: str, new_name: str) -> None:
        (self.location / name).rename(self.location / new_name)
        sync_to_disk(self.location)

    def remove(self, name: str) -> None:
        shutil.rmtree((self.location / name).rename(self.location / (_REMOVING + name)))

    def clear_unfinished(self, names: re.Pattern[str]) -> None:
        for entry in self._entries():
            name = entry.name.removeprefix(WRITING).removeprefix(_REMOVING)
            if name != entry.name and names.fullmatch(name):
                (shutil.rmtree if entry.is_dir(follow_symlinks=False) else os.unlink)(entry.path)


def _looked_up(path: Path) -> Path:
    """Return `path`, after making NFS look it up again if it seems to be absent.

    NFS caches that a name is absent until the folder that holds the name is opened again.
    """
    for parent in () if path.exists() else reversed(path.parents):
        with contextlib.suppress(OSError):
            os.scandir(parent).close()
    return path


def sync_to_disk(path: Path) -> None:
    """Flush a file's contents, or a folder's list of names, to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
