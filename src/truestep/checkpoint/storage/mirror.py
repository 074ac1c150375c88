"""A working copy, on this machine, of the small files in an object store's folder."""

import contextlib
import shutil
import threading
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from truestep.checkpoint.storage.base import Storage, cause
from truestep.checkpoint.storage.machine import Scratch
from truestep.checkpoint.storage.objects import ObjectStore
from truestep.errors import CheckpointError


class Mirror:
    """A local temporary copy of some files in an object store's folder, synchronised on request.

    The store's copy is the authoritative one. Hidden files and checkpoints are not mirrored.

    Args:
        storage: The folder in the object store.
        names: The files and subfolders to mirror, or globs of files. They are uploaded in this
            order, so a file whose presence means that the others are complete goes last.

    Attributes:
        path: The local folder, which lasts as long as this object. It is named like the remote
            folder.
    """

    def __init__(self, storage: Storage, names: Sequence[str]) -> None:
        if not isinstance(storage, ObjectStore):
            raise TypeError(f"{storage} is on a disk, and needs no mirror.")
        self._storage, self._names, self._scratch = storage, names, Scratch()
        name = storage.location.rpartition("/")[2]
        self.path = self._scratch.path / (name if name.strip(".") else "run")
        self.path.mkdir()
        self._in_store: dict[str, tuple[int, int]] = {}
        self._lock = threading.Lock()

    def fetch(self, *names: str) -> None:
        """Make the named local files and subfolders, or all of them, match the store."""
        names = names or tuple(self._names)
        with self._lock, self._failing("read"):
            listed = self._storage.files().by_name
            stored = {file: place for file, place in listed.items() if _is_mirrored(file, names)}
            for file in {file for file in self._in_store if _is_mirrored(file, names)} - {*stored}:
                (self.path / file).unlink(missing_ok=True)
                del self._in_store[file]
            for file, place in stored.items():
                with contextlib.suppress(FileNotFoundError), self._storage.reading(place) as copy:
                    (self.path / file).parent.mkdir(parents=True, exist_ok=True)
                    self._in_store[file] = _version(copy.replace(self.path / file))

    def store(self) -> None:
        """Upload the files that are new or changed, and delete those that were deleted locally."""
        with self._lock, self._failing("write"):
            present = {file: _version(self.path / file) for file in self._files()}
            if present == self._in_store:
                return
            stored_as = self._storage.files().stored_as
            for file in reversed([file for file in self._in_store if file not in present]):
                self._storage.delete(stored_as(file))
                del self._in_store[file]
            for file, version in present.items():
                if self._in_store.get(file) != version:
                    with self._storage.replacing(stored_as(file)) as copy:
                        shutil.copyfile(self.path / file, copy)  # A log may grow meanwhile.
                    self._in_store[file] = version

    def _files(self) -> Iterator[str]:
        for top in (top for name in self._names for top in sorted(self.path.glob(name))):
            for path in [top, *sorted(top.rglob("*"))]:
                file = path.relative_to(self.path).as_posix()
                if _is_mirrored(file, self._names) and path.is_file():
                    yield file

    @contextlib.contextmanager
    def _failing(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise CheckpointError(f"Can't {verb} {self._storage}: {cause(error)}.") from None


def _is_mirrored(file: str, names: Sequence[str]) -> bool:
    parts = file.split("/")
    return (
        any(f"{file}/".startswith(f"{name}/") or fnmatchcase(file, name) for name in names)
        and all(part and not part.startswith(".") for part in parts)
        and not any(part.startswith("step-") for part in parts[:-1])
    )


def _version(path: Path) -> tuple[int, int]:
    status = path.stat()
    return status.st_size, status.st_mtime_ns
