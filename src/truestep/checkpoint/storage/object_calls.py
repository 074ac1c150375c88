"""Listing, reading and changing the objects below one path of an fsspec file system."""

import contextlib
import dataclasses
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

from truestep.checkpoint.storage.client import FIRST_PAUSE_SECONDS, RETRY_SECONDS, Client
from truestep.checkpoint.storage.machine import Scratch

PART_BYTES = 16 * 2**20
"""The size of each part of an upload to S3. s3fs holds ten parts in memory at a time."""


@dataclasses.dataclass(frozen=True)
class Objects:
    """The objects below `root`, by their relative names.

    Attributes:
        check: Called before each try to write or delete an object. It raises to prevent that.
    """

    call: Client
    root: str
    check: Callable[[], None] | None = None

    def __truediv__(self, name: str) -> Self:
        return dataclasses.replace(self, root=self._path(name))

    def checked_by(self, check: Callable[[], None] | None) -> Self:
        return dataclasses.replace(self, check=check)

    def _path(self, name: str) -> str:
        return f"{self.root}/{name}"

    @property
    def _is_s3(self) -> bool:
        return "s3" in self.call.fs.protocol

    @property
    def _bucket(self) -> str:
        return re.sub("(?<=[^/])/.*", "", self.root)

    def require_bucket(self) -> None:
        """Raise if the bucket doesn't exist, because some stores would create a misspelt one."""
        # Unlike a read's, a listing's error says what is wrong with the credentials.
        if self.top_files() or not self._is_s3:
            return
        try:
            self.call("call_s3", "head_bucket", Bucket=self._bucket)
        except FileNotFoundError:
            raise self._no_bucket() from None
        except PermissionError:  # The credentials may be for one folder only.
            pass

    def _no_bucket(self) -> OSError:
        return FileNotFoundError(f"the bucket {self._bucket!r} does not exist")

    def top_files(self) -> list[str]:
        """Return the names of the files directly in this folder."""
        return [name for name, kind in self._listing("ls").items() if kind == "file"]

    def files(self) -> list[str]:
        """Return the relative paths of all files in this folder and in its subfolders."""
        if self._is_s3:
            return [name for name, kind in self._listing("find").items() if kind == "file"]
        return [
            file
            for name, is_folder in self.entries().items()
            for file in ([f"{name}/{n}" for n in (self / name).files()] if is_folder else [name])
        ]

    def entries(self) -> dict[str, bool]:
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
            found = self.call(method, self.root, detail=True)
        except FileNotFoundError:
            return {}
        prefix = f"{self.root}/".lstrip("/")
        entries = found.values() if isinstance(found, dict) else found
        # A web console makes a folder as an empty object whose name ends in a slash.
        kinds = {
            e["name"].strip("/"): "directory" if e["name"][-1] == "/" else e["type"]
            for e in entries
        }
        return {n.removeprefix(prefix): kind for n, kind in kinds.items() if n.startswith(prefix)}

    def read(self, name: str) -> bytes | None:
        """Return a small file's contents, or None if there is no such file."""
        try:
            return self.call("cat_file", self._path(name))
        except FileNotFoundError:
            return None

    def modified(self, name: str) -> float | None:
        """Return the Unix time of a file's last write by the store's clock, or None if unknown."""
        call = self.call.once("modified", self._path(name))
        return None if call.exception() else call.result().timestamp()

    def download(self, name: str, path: Path) -> None:
        self.call("get_file", self._path(name), str(path))
        if not path.is_file():  # Getting a remote folder can create a local folder.
            raise FileNotFoundError(name)

    def write(self, name: str, contents: bytes = b"") -> None:
        self._put("pipe_file", self._path(name), contents, name=name)

    def upload(self, path: Path, name: str) -> None:
        size = max(PART_BYTES, path.stat().st_size // 9999)  # S3 takes at most 10,000 parts.
        parts = {"chunksize": size} if self._is_s3 else {}
        self._put("put_file", str(path), self._path(name), name=name, **parts)

    def copy(self, name: str, new_name: str) -> None:
        """Copy a file, and return only when the copy is complete.

        Outside S3 the file passes through this machine. Azure's `cp_file` only starts a copy, which
        fails if its source is deleted, and fsspec has no way to wait for it.
        """
        if self._is_s3:
            self._put("cp_file", self._path(name), self._path(new_name), name=new_name)
            return
        with contextlib.closing(Scratch()) as scratch:
            self.download(name, path := scratch.path / Path(name).name)
            self.upload(path, new_name)

    def publish(self, name: str, new_name: str) -> None:
        """Give `new_name` the contents of `name`, by a request that fails if `name` is gone.

        The file `name` may or may not remain.
        """
        from fsspec import AbstractFileSystem

        paths = self._path(name), self._path(new_name)
        can_copy = getattr(self.call.fs.cp_file, "__func__", None) is not AbstractFileSystem.cp_file
        self._put("cp_file" if can_copy else "mv", *paths, name=new_name)  # SFTP can only rename.
        # Azure has only begun the copy, and shows an empty file until it is complete.
        deadline = time.monotonic() + RETRY_SECONDS
        while can_copy and not self._is_s3 and len({self.call("size", p) for p in paths}) > 1:
            if time.monotonic() > deadline:
                raise OSError(f"the store has not finished copying {new_name}")
            time.sleep(FIRST_PAUSE_SECONDS)

    def delete(self, name: str) -> None:
        """Delete a file, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            self.call("rm_file", self._path(name), check=self.check)

    def remove_empty_folders(self) -> None:
        """Remove this folder and its subfolders if they have outlasted their files, as in SFTP."""
        if not self._is_s3:
            for name, is_folder in self.entries().items():
                (self / name).remove_empty_folders() if is_folder else None
            self._check()
            self.call.once("rmdir", self.root)

    def abort_uploads(self) -> None:
        """Abort the unfinished uploads to this folder, whose parts S3 hides and charges for.

        A failure is ignored, since this takes two permissions that nothing else needs.
        """
        if not self._is_s3:
            return
        bucket, _, key = self.root.partition("/")
        found = self.call.once("call_s3", "list_multipart_uploads", Bucket=bucket, Prefix=f"{key}/")
        for upload in () if found.exception() else found.result().get("Uploads", ()):
            self._check()
            which = {"Key": upload["Key"], "UploadId": upload["UploadId"]}
            self.call.once("call_s3", "abort_multipart_upload", Bucket=bucket, **which)

    def _check(self) -> None:
        if self.check is not None:
            self.check()

    def _put(self, method: str, *args: Any, name: str, **options: Any) -> None:
        """Create the file `name` by calling `method`, and its parent folder if that is needed."""
        try:
            self.call(method, *args, check=self.check, **options)
        except FileNotFoundError:
            # `makedirs` would create a misspelt bucket.
            try:
                self.call("ls", self._bucket)
            except FileNotFoundError:
                raise self._no_bucket() from None
            parent = self._path(name).rpartition("/")[0]
            self.call("makedirs", parent, check=self.check, exist_ok=True)
            self.call(method, *args, check=self.check, **options)
