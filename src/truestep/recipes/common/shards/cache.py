"""The cache of what is derived from a shard: the index of its rows, and its unpacked bytes.

An index is named by the shard's name, size, time of change and first and last bytes, so it outlives
a move. Unpacked bytes are named by their own hash, so copies of a shard share them. Both appear by
a rename once they are whole, and the index comes last. A kill therefore loses one shard's work.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub.constants import HF_HOME

from truestep.errors import InputError

_VERSION = 1
_END_BYTES = 1 << 16

Write = Callable[[Any], None]
"""A function that appends a bytes-like object to a shard's unpacked bytes."""


def cache_folder() -> Path:
    """Return the folder `truestep` in the cache of the `datasets` library."""
    parent = os.environ.get("HF_DATASETS_CACHE") or Path(HF_HOME, "datasets")
    return Path(parent, "truestep").expanduser().absolute()


def indexed(file: Path, build: Callable[[], Any]) -> Any:
    """Return the JSON value that `build` derives from `file`, from the cache if it is there.

    If the cache can't be written, the value is built at each call.
    """
    entry = _entry(file, "index")
    with _locked(entry):
        if (index := load(entry)) is None:
            index = build()
            with suppress(OSError):
                store(entry, index)
    return index


def unpacked(file: Path, part: str, unpack: Callable[[Write], Any]) -> tuple[Path, Any]:
    """Return the file of the bytes that `unpack` writes for a `part` of `file`, and its result.

    `unpack` is called only if the cache lacks either of them. Its result must be a JSON value.
    """
    entry = _entry(file, part)
    with _locked(entry):
        if (found := _whole_copy(entry)) is None:
            try:
                found = _unpack(entry, unpack)
                store(entry, found)
            except OSError as error:
                raise InputError(
                    f"{file} can't be unpacked into {entry.parent} ({error.strerror or error}). "
                    "Set HF_DATASETS_CACHE to a folder with room for a copy of the pictures."
                ) from None
    return entry.with_name(found["name"]), found["result"]


def is_unpacked(file: Path, part: str) -> bool:
    """Return whether the cache has what `unpacked` returns for these arguments."""
    return _whole_copy(_entry(file, part)) is not None


def free_bytes() -> int:
    """Return the room for copies. It includes what partial copies take, as they will be reused."""
    folder = cache_folder()
    existing = next(place for place in (folder, *folder.parents) if place.exists())
    return shutil.disk_usage(existing).free + sum(_size(p) or 0 for p in folder.glob("*.partial"))


def _whole_copy(entry: Path) -> dict[str, Any] | None:
    found = load(entry)
    return found if found and _size(entry.with_name(found["name"])) == found["size"] else None


def _unpack(entry: Path, unpack: Callable[[Write], Any]) -> dict[str, Any]:
    entry.parent.mkdir(parents=True, exist_ok=True)
    partial, digest = entry.with_suffix(".partial"), hashlib.sha256()
    try:
        # The file is not truncated. Where locks don't reach across machines, two processes may
        # fill it at once, and they write the same bytes at the same places.
        with os.fdopen(os.open(partial, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as copy:

            def write(data: Any) -> None:
                digest.update(data)
                copy.write(data)

            result, size = unpack(write), copy.tell()
            copy.flush()
            os.fsync(copy.fileno())
        whole = entry.with_name(f"{digest.hexdigest()[:32]}.bin")
        try:
            if _size(whole) != size:
                partial.replace(whole)
        except FileNotFoundError:
            whole.stat()  # It exists if the other process has just renamed the file.
    finally:
        partial.unlink(missing_ok=True)
    return {"name": whole.name, "size": size, "result": result}


def load(entry: Path) -> Any:
    """Return the value in a JSON file of the cache, or None if the file is absent or damaged."""
    try:
        return json.loads(entry.read_bytes())
    except (OSError, ValueError):
        return None


def store(entry: Path, value: Any) -> None:
    """Write a JSON file of the cache atomically. Several processes may do so at once."""
    entry.parent.mkdir(parents=True, exist_ok=True)
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_text(json.dumps(value, separators=(",", ":")))
        partial.replace(entry)
    finally:
        partial.unlink(missing_ok=True)


def _entry(file: Path, part: str) -> Path:
    status = file.stat()
    digest = hashlib.sha256(ascii((_VERSION, part, status.st_size, status.st_mtime_ns)).encode())
    digest.update(os.fsencode(file.name))
    with file.open("rb") as opened:
        for start in (0, max(status.st_size - _END_BYTES, 0)):
            opened.seek(start)
            digest.update(opened.read(_END_BYTES))
    return cache_folder() / f"{digest.hexdigest()[:32]}.json"


@contextmanager
def _locked(entry: Path) -> Iterator[None]:
    """Hold the lock of an entry that is not built yet, so that ranks don't repeat the work.

    The result is right without the lock, which a read-only or network file system may refuse.
    """
    with ExitStack() as stack:
        if not entry.exists():
            with suppress(OSError, NotImplementedError):
                stack.enter_context(FileLock(entry.with_suffix(".lock"), fallback_to_soft=False))
        yield


def _size(path: Path) -> int | None:
    try:
        return path.stat().st_size
    except OSError:
        return None
