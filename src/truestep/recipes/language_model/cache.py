"""The cache of encoded data, which is written once and then mapped into memory.

An entry is a folder that is named by a hash of all that decides its contents. It is written under
another name while a lock is held, and then renamed. So an entry is whole or absent, and a second
writer waits for the first and uses its result.

A process holds a shared lock on each entry that it uses. A writer deletes the entries that no
process has locked, and that none has opened for `_DAYS_KEPT` days.
"""

import atexit
import fcntl
import functools
import itertools
import json
import logging
import os
import shutil
import tempfile
import time
import weakref
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from filelock import FileLock
from rich.filesize import decimal

from truestep.errors import InputError
from truestep.recipes.common.files import PARTIAL, write_whole_folder
from truestep.recipes.common.garbage import no_full_collections
from truestep.recipes.common.shards.cache import cache_folder
from truestep.recipes.language_model.encoding import Row

logger = logging.getLogger("truestep")

_VARIABLE = "HF_DATASETS_CACHE"
_FACTS = "facts.json"
_TOKENS_AT_ONCE = 1 << 17
_DAYS_KEPT = 14
_ROW = np.dtype(
    [
        ("start", "<i8"),  # the index of the row's first token
        ("name", "<u8"),
        ("prompt_name", "<u8"),
        ("length", "<i4"),
        ("given", "<i4"),  # the number of tokens before the first that is learnt
        ("file", "<i4"),
        ("kind", "u1"),
    ]
)
_DTYPES = {
    "tokens": np.dtype("<i4"),
    "is_learnt": np.dtype(bool),
    "rows": _ROW,
    "places": np.dtype("S24"),
}

Encode = Callable[[dict[str, Any]], Iterable[tuple[int, Row]]]
"""Yields each row with the index of its file, and puts any facts to keep into the given dict."""


class Arrays(NamedTuple):
    """The mapped contents of an entry.

    Attributes:
        tokens: The token ids of all rows, one row after another.
        is_learnt: For each token, whether the loss covers it.
        rows: For each row, the fields of `_ROW`.
        places: For each row, its origin without the file's name, such as b":12".
    """

    tokens: np.ndarray
    is_learnt: np.ndarray
    rows: np.ndarray
    places: np.ndarray


class Entry:
    """The encoded rows of some files. It is pickled as its path, for a loader's workers.

    The folder is not pruned while this object exists.

    Attributes:
        folder: The entry's folder.
        files: The names of the files, for messages.
        facts: What the encoding noted about the data.
    """

    def __init__(self, folder: Path, files: Sequence[str]) -> None:
        self.folder, self.files = folder, list(files)
        descriptor = os.open(folder / _FACTS, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # The file system may have no locks, or be read-only.
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            os.utime(descriptor)
        self.facts = json.loads((folder / _FACTS).read_bytes())

    @property
    def arrays(self) -> Arrays:
        return _mapped(self.folder)

    def origin(self, row: int) -> str:
        """Return the file and the line or number of the document that `row` comes from."""
        return self.files[self.arrays.rows[row]["file"]] + self.arrays.places[row].decode()


def cached(key: str, files: Sequence[str], encode: Encode) -> Entry:
    """Return the entry `key`, which is first written from `encode` unless the cache has it."""
    root = cache_folder() / "tokens"
    if entry := _opened(root / key, files):
        return entry
    folder = _writable(root) / key
    try:
        with _lock(folder.parent, key):
            if entry := _opened(folder, files):
                return entry
            shutil.rmtree(folder, ignore_errors=True)
            _prune(folder.parent)
            write_whole_folder(folder, lambda partial: _write(partial, files, encode))
            _mapped.cache_clear()
            logger.info(
                "The tokens take %s of the %s in %s, which keeps unused tokens for %d days.",
                *(_size(folder), _size(folder.parent), folder.parent, _DAYS_KEPT),
            )
            return Entry(folder, files)
    except OSError as error:
        if error.filename and not str(error.filename).startswith(str(folder.parent)):
            raise
        raise InputError(
            f"can't write the encoded data to {folder.parent}: {error.strerror or error}. Make "
            f"room there, or set the environment variable {_VARIABLE} to another folder."
        ) from None


def _opened(folder: Path, files: Sequence[str]) -> Entry | None:
    """Return the entry in `folder`, or None if any of its files is missing or cut short."""
    with suppress(OSError, ValueError, KeyError):
        entry = Entry(folder, files)
        if all((folder / name).stat().st_size == entry.facts["bytes"][name] for name in _DTYPES):
            return entry
    return None


def _lock(root: Path, key: str) -> FileLock:
    return FileLock(root / f".{key}.lock")


def _prune(root: Path) -> None:
    """Delete the entries that are long unused, and the folders that killed writers have left."""
    for partial in root.glob(f"{PARTIAL}*"):  # A living writer holds its lock.
        with suppress(OSError), _lock(root, partial.name.removeprefix(PARTIAL)).acquire(timeout=0):
            shutil.rmtree(partial)
    oldest = time.time() - _DAYS_KEPT * 24 * 3600
    for facts in root.glob(f"[!.]*/{_FACTS}"):
        with suppress(OSError), facts.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            if facts.stat().st_mtime < oldest:
                shutil.rmtree(facts.parent)


def _size(folder: Path) -> str:
    total = 0
    for parent, _, names in os.walk(folder):
        with suppress(OSError):  # Another writer may be renaming its folder.
            total += sum(Path(parent, name).stat().st_size for name in names)
    return decimal(total)


def _writable(root: Path) -> Path:
    """Return `root`, or a folder that lasts as long as this process if `root` can't be written."""
    with suppress(OSError):
        root.mkdir(mode=0o700, parents=True, exist_ok=True)  # Tokens give the user's text away.
        if os.access(root, os.W_OK):
            return root
    return _stand_in(root)


@functools.cache
def _stand_in(root: Path) -> Path:
    logger.warning(
        "%s can't be written, so each start encodes the data again. Set the environment variable "
        "%s to a folder that can.",
        *(root, _VARIABLE),
    )
    folder = tempfile.mkdtemp(prefix="truestep-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


@no_full_collections()
def _write(folder: Path, files: Sequence[str], encode: Encode) -> None:
    facts: dict[str, Any] = {}
    with ExitStack() as stack:
        opened = {name: stack.enter_context((folder / name).open("wb")) for name in _DTYPES}
        rows: list[tuple[int, ...]] = []
        places: list[str] = []
        parts: list[list[int]] = []
        end = written = 0

        def flush() -> None:
            lengths = list(map(len, parts))
            learnt = np.arange(len(parts)) % 2 == 1
            tokens = itertools.chain.from_iterable(parts)
            opened["tokens"].write(np.fromiter(tokens, _DTYPES["tokens"], sum(lengths)).tobytes())
            opened["is_learnt"].write(np.repeat(learnt, lengths).tobytes())
            opened["rows"].write(np.array(rows, _ROW).tobytes())
            opened["places"].write(np.array(places, _DTYPES["places"]).tobytes())

        for file, row in encode(facts):
            length = sum(map(len, row.parts))
            names = int(row.name, 16), int(row.prompt_name, 16)
            rows.append((end, *names, length, len(row.parts[0]), file, row.kind))
            places.append(row.origin.removeprefix(files[file]))
            parts += row.parts
            end += length
            if end - written >= _TOKENS_AT_ONCE:
                flush()
                rows, places, parts, written = [], [], [], end
        flush()
        facts["bytes"] = {name: file.tell() for name, file in opened.items()}
    (folder / _FACTS).write_text(json.dumps(facts), encoding="utf-8")


@functools.lru_cache(maxsize=16)
def _mapped(folder: Path) -> Arrays:
    def mapped(path: Path, dtype: np.dtype[Any]) -> np.ndarray:
        if not path.stat().st_size:  # An empty file can't be mapped.
            return np.empty(0, dtype)
        return np.asarray(np.memmap(path, dtype, mode="r"))

    return Arrays(**{name: mapped(folder / name, dtype) for name, dtype in _DTYPES.items()})
