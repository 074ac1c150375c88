"""The operations that checkpoints need of the place where they are kept."""

import abc
import re
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Self

from truestep.errors import CheckpointError

WRITING = ".writing-"
"""Before a folder's name: the entry that stands for it while it is unfinished."""


class InUse(CheckpointError):
    """Another process holds the folder."""


class Storage(abc.ABC):
    """A folder on a disk or in an object store. Its subfolders appear and go as a whole.

    A failure is an `OSError`, whose text holds no credentials.

    Attributes:
        location: Its path or URL. A `Path` is on a disk.
    """

    location: Path | str

    def __str__(self) -> str:
        return str(self.location)

    @property
    def is_local(self) -> bool:
        return isinstance(self.location, Path)

    @abc.abstractmethod
    def __truediv__(self, name: str) -> Self:
        """A folder inside this one. It need not exist."""

    @abc.abstractmethod
    def held(self) -> AbstractContextManager[None]:
        """Keep other writers out, or raise `InUse`. A holder that is killed loses its hold."""

    @abc.abstractmethod
    def names(self) -> list[str]:
        """Of all that is directly in this folder. None, if it does not exist."""

    @abc.abstractmethod
    def folders(self) -> list[str]:
        """The names of the finished subfolders."""

    @abc.abstractmethod
    def is_link(self, name: str) -> bool:
        """Whether this is a symbolic link, which only a user can have made."""

    @abc.abstractmethod
    def reading(self, name: str) -> AbstractContextManager[Path]:
        """A file on this machine with that file's contents. What is opened inside stays valid."""

    @abc.abstractmethod
    def writing(self, name: str) -> AbstractContextManager[Path]:
        """A path on this machine to write to. On leaving, the file is durably stored."""

    @abc.abstractmethod
    def begin(self, name: str) -> str:
        """Start a subfolder that does not exist. Returns the one in which to write its files."""

    @abc.abstractmethod
    def commit(self, name: str) -> None:
        """Finish the subfolder that `begin` started."""

    @abc.abstractmethod
    def rename(self, name: str, new_name: str) -> None:
        """Move a subfolder to a free name. A kill leaves it whole under one name, or both."""

    @abc.abstractmethod
    def remove(self, name: str) -> None:
        """Delete a subfolder. A kill leaves it whole, or unfinished."""

    @abc.abstractmethod
    def clear_unfinished(self, names: re.Pattern[str]) -> None:
        """Delete what is left of the unfinished subfolders with such names."""


def cause(error: Exception) -> str:
    """An error's text, to end a sentence with."""
    return str(getattr(error, "strerror", None) or error).rstrip(".")
