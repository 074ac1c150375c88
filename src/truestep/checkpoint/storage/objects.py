"""A folder in an object store, or in any other fsspec file system.

Such a store can't rename. So a subfolder is written in its place, and counts as absent for as
long as the empty object `.writing-NAME` lies beside it.
"""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from truestep.checkpoint.storage.base import WRITING, Storage
from truestep.checkpoint.storage.client import Client
from truestep.checkpoint.storage.lease import Lease
from truestep.checkpoint.storage.machine import Scratch

PART_BYTES = 16 * 2**20
"""The size of each part of an upload to S3. s3fs holds ten parts in memory at a time."""
_LEASE = ".lock"


class ObjectStore(Storage):
    """A `Storage` on an fsspec file system, which is locked with a `Lease`."""

    location: str

    def __init__(self, url: str, client: Client, root: str) -> None:
        self.location, self._call, self._root = url, client, root
        self._is_s3 = "s3" in client.fs.protocol
        self._top = re.sub("(?<=[^/])/.*", "", root)
        self._lease: Lease | None = None

    def __truediv__(self, name: str) -> Self:
        return type(self)(f"{self.location}/{name}", self._call, self._path(name))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        lease = Lease(
            self.location,
            read=self._read_lease,
            write=lambda text: self._put("pipe_file", self._path(_LEASE), text, name=_LEASE),
            delete=lambda: self._delete(_LEASE),
        )
        # Unlike a read's, a listing's error says what is wrong with the credentials.
        if not self.names() and self._is_s3:
            self._require_bucket()
        with lease.held(may_release=lambda: not self._call.is_down):
            self._lease = lease
            try:
                yield
            finally:
                self._lease = None

    def _require_bucket(self) -> None:
        """Raise if the bucket doesn't exist, because some stores would create a misspelt one."""
        try:
            self._call("call_s3", "head_bucket", Bucket=self._top)
        except FileNotFoundError:
            raise self._no_bucket() from None
        except PermissionError:  # The credentials may be for one folder only.
            pass

    def _no_bucket(self) -> OSError:
        return FileNotFoundError(f"the bucket {self._top!r} does not exist")

    def _read_lease(self) -> bytes | None:
        try:
            return self._call("cat_file", self._path(_LEASE))
        except FileNotFoundError:
            return None

    def _check_lease(self) -> None:
        if self._lease is not None:
            self._lease.check()

    def names(self) -> list[str]:
        return list(self._entries())

    def folders(self) -> list[str]:
        entries = self._entries()
        return [n for n, is_folder in entries.items() if is_folder and WRITING + n not in entries]

    def files(self) -> list[str]:
        """Return the relative paths of all files in this folder and in its subfolders."""
        if self._is_s3:
            return [name for name, kind in self._listing("find").items() if kind == "file"]
        return [
            file
            for name, is_folder in self._entries().items()
            for file in ([f"{name}/{n}" for n in (self / name).files()] if is_folder else [name])
        ]

    def _entries(self) -> dict[str, bool]:
        """Return, for each name directly in this folder, whether it is a subfolder.

        On S3 this is derived from the files, because SeaweedFS keeps listing an emptied folder.
        """
        if self._is_s3:
            return {file.partition("/")[0]: "/" in file for file in self.files()}
        return {name: kind == "directory" for name, kind in self._listing("ls").items()}

    def _listing(self, method: str) -> dict[str, str]:
        """Return "file" or "directory" for each path that the file system's `ls` or `find` gives.

        Use `find` only with s3fs: fsspec's generic version hides failures.
        """
        try:
            found = self._call(method, self._root, detail=True)
        except FileNotFoundError:
            return {}
        prefix = f"{self._root}/".lstrip("/")
        entries = found.values() if isinstance(found, dict) else found
        # A web console makes a folder as an empty object whose name ends in a slash.
        kinds = {
            e["name"].strip("/"): "directory" if e["name"][-1] == "/" else e["type"]
            for e in entries
        }
        return {n.removeprefix(prefix): kind for n, kind in kinds.items() if n.startswith(prefix)}

    def is_link(self, name: str) -> bool:
        return False

    @contextlib.contextmanager
    def reading(self, name: str) -> Iterator[Path]:
        with contextlib.closing(Scratch()) as scratch:
            path = scratch.path / Path(name).name
            self._call("get_file", self._path(name), str(path))
            if not path.is_file():  # Getting a remote folder can create a local folder.
                raise FileNotFoundError(name)
            yield path

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        with contextlib.closing(Scratch()) as scratch:
            yield (path := scratch.path / Path(name).name)
            self._check_lease()
            # S3 takes at most 10,000 parts.
            size = max(PART_BYTES, path.stat().st_size // 9999)
            parts = {"chunksize": size} if self._is_s3 else {}
            self._put("put_file", str(path), self._path(name), name=name, **parts)

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        self._check_lease()
        self._delete(name)

    def begin(self, name: str) -> str:
        self._check_lease()
        self._put("pipe_file", self._path(WRITING + name), b"", name=WRITING + name)
        return name

    def commit(self, name: str) -> None:
        self.delete(WRITING + name)

    def rename(self, name: str, new_name: str) -> None:
        self.begin(new_name)
        for file in (self / name).files():
            target = f"{new_name}/{file}"
            self._put("cp_file", self._path(f"{name}/{file}"), self._path(target), name=target)
        self.commit(new_name)
        self.remove(name)

    def remove(self, name: str) -> None:
        self._clear(self.begin(name))

    def clear_unfinished(self, names: re.Pattern[str]) -> None:
        if self._call.is_down:
            return
        for entry in self.names():
            if entry.startswith(WRITING) and names.fullmatch(name := entry.removeprefix(WRITING)):
                self._check_lease()
                self._abort_uploads(name)
                self._clear(name)

    def _clear(self, name: str) -> None:
        """Delete an unfinished subfolder's files, and then its marker."""
        for file in (self / name).files():
            self._delete(f"{name}/{file}")
        if not self._is_s3:  # SFTP and the like have folders that outlast their files.
            with contextlib.suppress(Exception):
                self._call.fs.rm(self._path(name), recursive=True)
        self._delete(WRITING + name)

    def _abort_uploads(self, name: str) -> None:
        """Abort a subfolder's unfinished uploads, whose parts S3 keeps hidden and charges for."""
        if not self._is_s3:
            return
        bucket, _, key = self._path(name).partition("/")
        with contextlib.suppress(Exception):  # It takes two permissions that nothing else needs.
            call = self._call.fs.call_s3
            found = call("list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/")
            for upload in found.get("Uploads", ()):
                which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
                call("abort_multipart_upload", Bucket=bucket, **which)

    def _delete(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._call("rm_file", self._path(name))

    def _put(self, method: str, *args: Any, name: str, **options: Any) -> None:
        """Create the file `name` by calling `method`, and its parent folder if that is needed."""
        try:
            self._call(method, *args, **options)
        except FileNotFoundError:
            # `makedirs` would create a misspelt bucket.
            try:
                self._call("ls", self._top)
            except FileNotFoundError:
                raise self._no_bucket() from None
            self._call("makedirs", self._path(name).rpartition("/")[0], exist_ok=True)
            self._call(method, *args, **options)
