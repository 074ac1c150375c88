"""The operations that checkpoints need of the place where they are kept."""

import abc
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Self

from truestep.errors import CheckpointError

WRITING = ".writing-"
"""The prefix of the entry that marks a subfolder as unfinished."""
MANIFEST = "manifest.json"
"""The file of a subfolder that is written after all others, and deleted before them."""


class InUse(CheckpointError):
    """The error for a folder that another process has locked."""


class Storage(abc.ABC):
    """A folder on a disk or in an object store, whose subfolders appear and vanish atomically.

    A failure is raised as an `OSError`, whose text holds no credentials.

    Attributes:
        location: The folder's `Path` if it is on a disk, or else its URL.
    """

    location: Path | str

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_local(self) -> bool:
        """Whether the folder is on a disk, rather than in an object store."""
        return isinstance(self.location, Path)

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """Return the subfolder of that name, which need not exist."""

    @abc.abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Return a context that locks the folder against other writers, or raises `InUse`.

        The lock of a process that was killed doesn't keep the next process out.
        """

    def share_lock(self, gather: Callable[[Any], list[Any]]) -> None:  # noqa: B027
        """Make the writes of all ranks fail once rank 0 has lost its lock. Every rank must call it.

        Only an object store's lock, which is a lease, can be lost. On a disk this does nothing.

        Args:
            gather: Takes this rank's value and returns every rank's.
        """

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Return the names of this folder's files and subfolders. A missing folder has none."""

    @abc.abstractmethod
    def folders(self) -> list[str]:
        """Return the names of the finished subfolders."""

    @abc.abstractmethod
    def is_link(self, name: str) -> bool:
        """Return whether the entry `name` is a symbolic link, which only a user can have made."""

    @abc.abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Path]:
        """Yield a local path with the contents of the file `name`.

        The path may be deleted on exit, but a handle or memory map opened before stays valid.
        """

    @abc.abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Path]:
        """Yield a local path to write to. On exit, it is durably stored as the file `name`."""

    @abc.abstractmethod
    def begin(self, name: str) -> str:
        """Start the new subfolder `name`, and return the name under which to write its files."""

    @abc.abstractmethod
    def commit(self, name: str) -> None:
        """Finish the subfolder that `begin` started."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Move a subfolder to an unused name. A kill leaves it complete under one name or both."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a subfolder. A kill leaves it either complete or marked as unfinished."""

    @abc.abstractmethod
    def clear_unfinished(self, names: re.Pattern[str]) -> None:
        """Delete the unfinished subfolders whose names match the pattern `names`."""


def cause(error: Exception) -> str:
    """Return an error's text without its final full stop, for use inside another message."""
    return str(getattr(error, "strerror", None) or error).rstrip(".")
