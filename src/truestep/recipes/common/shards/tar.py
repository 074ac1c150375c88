"""WebDataset's tar shards, which are indexed once and then read in place.

The files `KEY.jpg` and `KEY.cls` make one row, with the columns `jpg` and `cls`. A key of the
object in `KEY.json` is the column `json.NAME`. Only text and JSON are decoded.
"""

import gzip
import json
import re
import tarfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.recipes.common.folders import SUFFIXES
from truestep.recipes.common.members import Location, Member
from truestep.recipes.common.shards import cache
from truestep.recipes.common.shards.shard import Columns, Shard

_TEXT = (".cls", ".cls2", ".class", ".label", ".txt", ".text", ".id", ".index", ".json")
_MOST_BYTES_DECODED = 1 << 20
_LONGEST_VALUE = 1000
_FILES_PREVIEWED = 1000

Row = tuple[str, dict[str, tuple[int, int]], dict[str, Any]]
"""A row's key, the (offset, size) of each of its pictures, and its values."""


@dataclass
class TarShard(Shard):
    """A tar file in WebDataset's layout. A gzipped one is unpacked into the cache."""

    path: Path
    file: Path

    def columns(self) -> Columns:
        with self._reading(), tarfile.open(self.file) as archive:
            rows = _rows(archive, _FILES_PREVIEWED)
        pictures = max((list(pictures) for _, pictures, _ in rows), key=len, default=[])
        values = {name: None for _, pictures, values in rows if pictures for name in values}
        return Columns(pictures, list(values), {})

    def values(self, column: str) -> list[Any]:
        return [values.get(column) for _, _, values in self._index()]

    def names(self, column: str) -> list[str | None]:
        return [key for key, _, _ in self._index()]

    def bytes_to_unpack(self, columns: Collection[str]) -> int:
        is_pending = self._is_gzipped and not cache.is_unpacked(self.file, "tar")
        return self.file.stat().st_size if is_pending else 0  # gzip hardly shrinks pictures.

    def pictures(
        self, column: str, besides: Collection[str], *, unpack: bool = True
    ) -> list[tuple[str, Location]]:
        container, rows = self.file, self._index()
        if unpack and self._is_gzipped:
            container, _ = cache.unpacked(self.file, "tar", self._gunzip)
        stem, found, taken = column.rpartition(".")[0], list[tuple[str, Location]](), set[str]()
        for number, (key, pictures, _) in enumerate(rows):
            # Shards often mix formats, so `KEY.png` stands in for a missing `KEY.jpg`.
            alike = (n for n in pictures if n.rpartition(".")[0] == stem and n not in besides)
            name = column if column in pictures else next(alike, column)
            path = f"{self.path}/{number}/{key}" if key in taken else f"{self.path}/{key}"
            path = f"{path}.{name}"
            taken.add(key)
            offset, size = pictures.get(name, (0, 0)) if unpack else (0, 0)
            found.append((path, Member(path, container, offset, size)))
        return found

    @property
    def _is_gzipped(self) -> bool:
        return self.path.suffix.lower() != ".tar"

    def _index(self) -> list[Row]:
        with self._reading():
            return cache.indexed(self.file, self._all_rows)

    def _all_rows(self) -> list[Row]:
        with (
            gzip.open(self.file) if self._is_gzipped else self.file.open("rb") as opened,
            tarfile.open(fileobj=opened, mode="r:") as archive,
        ):
            rows = _rows(archive)
            # `tarfile` takes a damaged or missing header for the archive's end, which is zeros.
            opened.seek(archive.offset)
            if opened.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError(f"no header at byte {archive.offset:,}")
        return rows

    def _gunzip(self, write: cache.Write) -> None:
        with self._reading(), gzip.open(self.file) as file:
            while piece := file.read(1 << 20):
                write(piece)

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (tarfile.TarError, gzip.BadGzipFile, EOFError, zlib.error) as error:
            reason = str(error).splitlines()[0].rstrip(":")
            raise InputError(
                f"{self.path} is not a whole tar file ({reason}). Download it again."
            ) from None


def _rows(archive: tarfile.TarFile, most_files: int | None = None) -> list[Row]:
    """Group the archive's files into rows, by their keys.

    A row's files should follow each other, but `tar` may scatter them. So files join the earlier
    row of their key, unless that row has one of their fields already.
    """
    rows: list[Row] = []
    latest: dict[str, tuple[Row, set[str]]] = {}
    for key, files in groupby(_files(archive, most_files), lambda file: file[0]):
        adjacent = [(field, entry, _values(archive, field, entry)) for _, field, entry in files]
        if key in latest and any(field in latest[key][1] for field, _, _ in adjacent):
            del latest[key]
        for field, entry, decoded in adjacent:
            if key not in latest or field in latest[key][1]:
                latest[key] = (key, {}, {}), set()
                rows.append(latest[key][0])
            (_, pictures, values), fields = latest[key]
            fields.add(field)
            values |= decoded
            if _suffix(field) in SUFFIXES:
                pictures[field] = entry.offset_data, entry.size
    # A file such as README.txt is no row, but a label whose picture is missing is.
    named = {name for _, pictures, values in rows if pictures for name in values}
    return [row for row in rows if row[1] or named & row[2].keys()]


def _files(
    archive: tarfile.TarFile, most: int | None
) -> Iterator[tuple[str, str, tarfile.TarInfo]]:
    """Yield the key, the field and the entry of each picture, text or JSON file."""
    regular: dict[str, tarfile.TarInfo] = {}
    for entry in islice(archive, most):
        if entry.isfile() and not entry.issparse():
            regular[entry.name] = entry
        stored = regular.get(entry.linkname if entry.islnk() else entry.name)
        parts = [part for part in entry.name.split("/") if part not in ("", ".")]
        stem, _, field = parts[-1].partition(".") if parts else ("", "", "")
        is_known = _suffix(field) in SUFFIXES or _suffix(field) in _TEXT
        if stored and stem and is_known and "__MACOSX" not in parts:
            yield "/".join([*parts[:-1], stem]), field, stored


def _suffix(field: str) -> str:
    return "." + field.rpartition(".")[2].lower()


def _values(archive: tarfile.TarFile, field: str, entry: tarfile.TarInfo) -> dict[str, Any]:
    """Return the values in a text or JSON file, or none if the file is damaged."""
    is_text = _suffix(field) in _TEXT and entry.size <= _MOST_BYTES_DECODED
    if is_text and (file := archive.extractfile(entry)):
        with suppress(ValueError, RecursionError):
            return _decoded(field.lower(), file.read().decode("utf-8-sig"))
    return {}


def _decoded(field: str, text: str) -> dict[str, Any]:
    """Return the short values in a text or JSON file, by column."""
    if field.endswith("json"):
        value = json.loads(text)
    else:
        value = int(text) if re.fullmatch(r"\s*-?[0-9]{1,18}\s*", text) else text.strip()
    found = {f"{field}.{k}": v for k, v in value.items()} if type(value) is dict else {field: value}
    return {name: value for name, value in found.items() if _is_short(value)}


def _is_short(value: Any) -> bool:
    if isinstance(value, list):
        return len(value) <= _LONGEST_VALUE and all(isinstance(v, int | str) for v in value)
    return len(value) <= _LONGEST_VALUE if isinstance(value, str) else type(value) is not dict
