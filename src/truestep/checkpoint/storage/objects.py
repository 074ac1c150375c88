"""A folder in an object store, or in any other fsspec file system.

Such a store can't rename. So a subfolder is written in its place, with the empty object
`.writing-NAME` beside it, and counts as absent while it has that marker and no manifest.

Every change is preceded by a check of the lease. But a writer can stall between the two, and make
that change at any later time. A late marker does no harm, since the manifest outranks it. Any other
late change is to a subfolder that already had its marker when the lease was taken over. The new
holder retires those names for good, with the empty object `.retired-NAME.lock`, and from then on
the subfolder is stored as `NAME~1`, or as `NAME~2` after that name is retired too.

A single file that is rewritten, such as a log, is uploaded as `.pending-TOKEN.lock`. After another
check of the lease, the store copies it into place. Each new holder deletes the pending files, so a
late copy fails. A file's deletion is announced by `.deleting-NAME.lock`. If a stalled writer leaves
that marker behind, the file counts as deleted, and a new file of that name is stored as `NAME~1`.
"""

import contextlib
import dataclasses
import re
import secrets
from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Self
from urllib.parse import quote

from truestep.checkpoint.storage.base import MANIFEST, WRITING, Storage
from truestep.checkpoint.storage.lease import Lease
from truestep.checkpoint.storage.machine import Scratch
from truestep.checkpoint.storage.object_calls import Objects

_PENDING = ".pending-"
_RETIRED = re.compile(r"\.retired-(.+)\.lock")
_CHECKPOINT = re.compile(r"(\.\w+-)?step-[^/~]+")
"""The names of the subfolders that `begin` is used for. No others are retired."""


class ObjectStore(Storage):
    """A `Storage` on an fsspec file system, which is locked with a `Lease`."""

    location: str

    def __init__(self, url: str, objects: Objects) -> None:
        self.location, self._named = url, objects
        self._lease: Lease | None = None
        self._is_shared = False
        # While the lease is held, these are known, which saves a listing for each subfolder.
        self._versions: dict[str, int] | None = None
        self._parents_versions: dict[str, int] | None = None

    def __truediv__(self, name: str) -> Self:
        inner = type(self)(f"{self.location}/{name}", self._named / name)
        inner._parents_versions = None if "/" in name else self._versions
        return inner

    @cached_property
    def _root(self) -> str:
        """The path under which this folder's objects are stored.

        It ends in `~1`, `~2` and so on if the plain name was given up because a stalled writer
        might still change it. The module's docstring explains that.
        """
        parent, _, name = self._named.root.rpartition("/")
        if not parent or not _CHECKPOINT.fullmatch(name):
            return self._named.root
        if (versions := self._parents_versions) is None:
            try:
                versions = _versions_in(Objects(self._named.call, parent).top_files())
            except PermissionError:  # The credentials may be for this folder only.
                versions = {}
        return f"{parent}/{_versioned(name, versions.get(name, 0))}"

    @property
    def _objects(self) -> Objects:
        return dataclasses.replace(self._named, root=self._root)

    def _stored_name(self, name: str) -> str:
        return (self / name)._root.rpartition("/")[2]

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        self._objects.require_bucket()
        lease = Lease(self.location, self._objects)
        self._write_under(lease)
        try:
            with lease.held(after_takeover=self._retire_unfinished):
                self._versions = _versions_in(files := self._objects.top_files())
                for file in files:
                    self._objects.delete(file) if file.startswith(_PENDING) else None
                yield
        finally:
            self._versions, self._is_shared = None, False
        self._write_under(None)  # After an error, a write that is still going on must be refused.

    def share_lock(self, gather: Callable[[Any], list[Any]]) -> None:
        claims = gather(self._lease and self._lease.claim)
        self._is_shared = len(claims) > 1
        if self._versions is None:
            self._write_under(Lease(self.location, self._objects, claims[0]))
        elif self._lease is not None and self._is_shared:
            self._lease.share()

    def _write_under(self, lease: Lease | None) -> None:
        self._lease, self._named = lease, self._named.checked_by(lease.check if lease else None)

    def _retire_unfinished(self) -> None:
        """Stop using the paths of unfinished subfolders, which a stalled writer may still change.

        A `.retired-NAME.lock` object tells all readers and writers to use the next version of the
        name, such as `NAME~1`. A subfolder that has a manifest is first copied there, since it may
        be the only checkpoint.
        """
        files = self._objects.top_files()
        versions = _versions_in(files)
        marked = _next_versions(f.removeprefix(WRITING) for f in files if f.startswith(WRITING))
        for name, version in marked.items():
            if _CHECKPOINT.fullmatch(name) and version > versions.get(name, 0):
                stored = _versioned(name, versions.get(name, 0))
                if self._has_manifest(stored):
                    with contextlib.suppress(FileNotFoundError):  # A late deletion has come.
                        self._copy(stored, _versioned(name, version))
                self._objects.write(f".retired-{_versioned(name, version - 1)}.lock")

    def _has_manifest(self, stored: str) -> bool:
        return MANIFEST in (self._objects / stored).top_files()

    def names(self) -> list[str]:
        return list(_by_name(self._objects.entries()))

    def folders(self) -> list[str]:
        entries = self._objects.entries()
        return [
            name
            for name, stored in _by_name(entries).items()
            if entries[stored] and (WRITING + stored not in entries or self._has_manifest(stored))
        ]

    def files(self) -> "StoredFiles":
        """List the files in this folder and in its subfolders."""
        return StoredFiles(self._objects.files())

    def is_link(self, name: str) -> bool:
        return False

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with contextlib.closing(Scratch()) as scratch:
            self._objects.download(name, path := scratch.path / Path(name).name)
            yield path

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with contextlib.closing(Scratch()) as scratch:
            yield (path := scratch.path / Path(name).name)
            self._objects.upload(path, name)

    @contextlib.contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yield a local path as `writing` does, for a file that a later writer may write again."""
        pending = f"{_PENDING}{secrets.token_hex(16)}.lock"
        with contextlib.closing(Scratch()) as scratch:
            yield (path := scratch.path / Path(name).name)
            try:
                self._objects.upload(path, pending)
                self._objects.publish(pending, name)
            finally:
                if not self._objects.call.is_down:
                    self._objects.checked_by(None).delete(pending)

    def delete(self, name: str) -> None:
        """Delete a file that a later writer may write again, if it is there."""
        with self.replacing(marker := _deletion_marker(name)) as path:
            path.touch()
        self._objects.delete(name)
        self._objects.delete(marker)

    def begin(self, name: str) -> str:
        self._objects.write(WRITING + self._stored_name(name))
        return name

    def commit(self, name: str) -> None:
        self._objects.delete(WRITING + self._stored_name(name))

    def rename(self, name: str, new_name: str) -> None:
        self._copy(self._stored_name(name), self._stored_name(new_name))
        self.commit(new_name)
        self.remove(name)

    def _copy(self, stored: str, target: str) -> None:
        """Mark the subfolder `target` as unfinished, and copy the files of `stored` into it."""
        self._objects.write(WRITING + target)
        for file in sorted((self._objects / stored).files(), key=lambda file: file == MANIFEST):
            self._objects.copy(f"{stored}/{file}", f"{target}/{file}")

    def remove(self, name: str) -> None:
        self._clear(self._stored_name(self.begin(name)))

    def clear_unfinished(self, names: re.Pattern[str]) -> None:
        if self._objects.call.is_down:
            return
        if self._is_shared:  # The save may have failed because another rank has stalled.
            self._retire_unfinished()
        files = self._objects.top_files()
        versions = _versions_in(files)
        self._versions = None if self._versions is None else versions
        for marker in files:
            name, version = _split(stored := marker.removeprefix(WRITING))
            if marker.startswith(WRITING) and names.fullmatch(name):
                if version == versions.get(name, 0) and self._has_manifest(stored):
                    self._objects.delete(marker)
                else:
                    (self._objects / stored).abort_uploads()
                    self._clear(stored)

    def _clear(self, stored: str) -> None:
        """Delete a subfolder that is marked as unfinished: the manifest first, the marker last.

        In that order, a kill never leaves a partial subfolder that looks complete.
        """
        folder = self._objects / stored
        for file in sorted(folder.files(), key=lambda file: file != MANIFEST):
            folder.delete(file)
        folder.remove_empty_folders()
        self._objects.delete(WRITING + stored)


class StoredFiles:
    """The files in a listing of an object store, each under the name that callers use.

    Attributes:
        by_name: Maps each file's relative path to the path under which it is stored.
    """

    def __init__(self, listing: Iterable[str]) -> None:
        self._listing = set(listing)
        present = sorted(file for file in self._listing if not self._is_being_deleted(file))
        self.by_name = {re.sub("(~1)+$", "", file): file for file in present}

    def _is_being_deleted(self, stored: str) -> bool:
        return _deletion_marker(stored) in self._listing

    def stored_as(self, name: str) -> str:
        """Return the path under which the file `name` is stored, or is to be stored."""
        stored = self.by_name.get(name, name)
        while self._is_being_deleted(stored):
            stored += "~1"
        return stored


def _deletion_marker(stored: str) -> str:
    return f".deleting-{quote(stored, safe='', errors='replace')}.lock"


def _versioned(name: str, version: int) -> str:
    return f"{name}~{version}" if version else name


def _split(stored: str) -> tuple[str, int]:
    """Split a stored name such as "step-00000005~2" into its name and version, by default 0."""
    name, _, version = stored.rpartition("~")
    is_versioned = version.isdecimal() and _CHECKPOINT.fullmatch(name)
    return (name, int(version)) if is_versioned else (stored, 0)


def _next_versions(stored: Iterable[str]) -> dict[str, int]:
    """Map each name among stored names of the form `NAME~VERSION` to its highest version plus 1."""
    return {name: version + 1 for name, version in sorted(map(_split, stored))}


def _versions_in(entries: Iterable[str]) -> dict[str, int]:
    """Return the version N in use, as in `NAME~N`, for each name with a `.retired-` marker."""
    return _next_versions(match[1] for match in map(_RETIRED.fullmatch, entries) if match)


def _by_name(entries: Iterable[str]) -> dict[str, str]:
    """Map each name that callers use to the entry that stores it, such as `NAME` to `NAME~1`.

    Entries of any other version than the one in use are left out.
    """
    versions = _versions_in(entries)
    split = {stored: _split(stored) for stored in entries}
    return {name: stored for stored, (name, v) in split.items() if v == versions.get(name, 0)}
