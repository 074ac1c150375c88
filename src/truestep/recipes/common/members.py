"""Files that lie inside a larger file, such as the pictures in a tar shard."""

import io
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from truestep.errors import InputError

_SMALL_BYTES = 1 << 14


@dataclass(frozen=True, slots=True)
class Member:
    """A file that is stored as `size` bytes at `offset` in the file `container`.

    `path` names it in messages and in the run's lists, as if its shard were a folder. No file is
    kept open, so a member can be read from any thread or dataloader worker.
    """

    path: str
    container: Path
    offset: int
    size: int

    def __str__(self) -> str:
        return self.path

    def read_bytes(self) -> bytes:
        with self._open_container() as file:
            file.seek(self.offset)
            return file.read(self.size)

    def open(self, mode: str = "rb") -> BinaryIO:
        """Open the member as a file, which is read on demand unless it is small."""
        if self.size <= _SMALL_BYTES:
            return io.BytesIO(self.read_bytes())
        return io.BufferedReader(_Window(self._open_container(), self.offset, self.size))

    def _open_container(self) -> io.FileIO:
        try:
            return io.FileIO(self.container)
        except FileNotFoundError:  # This is no bad picture: a whole shard must not be skipped.
            raise InputError(
                f"{self.container}, which holds {self.path}, is gone. Start the command again."
            ) from None


Location = Path | Member
"""A file on disk, or inside a shard."""


class _Window(io.RawIOBase):
    """A read-only view of `size` bytes from `offset` on in `file`, which it closes."""

    def __init__(self, file: io.FileIO, offset: int, size: int) -> None:
        self._file, self._offset, self._size, self._position = file, offset, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._offset + self._position)
        count = self._file.readinto(memoryview(buffer)[: max(self._size - self._position, 0)]) or 0
        self._position += count
        return count

    def close(self) -> None:
        self._file.close()
        super().close()
