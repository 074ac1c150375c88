"""One MindRecord file: a JSON header, pages of records, and an SQLite index beside it.

Each row has a record in a raw page (MessagePack: numbers and text) and one in a blob page (arrays
and bytes). A record starts with its length.
"""

import json
import sqlite3
from contextlib import closing
from pathlib import Path, PureWindowsPath
from typing import Any, BinaryIO, Self

import numpy as np

from truestep.errors import InputError
from truestep.interop.faults import DamagedFileError, import_extra, printable, reading

LARGEST_HEADER = 2**27  # MindSpore's own limit

_LENGTH_BYTES = 8
_SCALARS = {"int32": int, "int64": int, "float32": float, "float64": float, "string": str}
_ARRAYS = ("int32", "int64", "float32", "float64")
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)
_POSITIONS = """
SELECT PAGE_ID_RAW, PAGE_OFFSET_RAW, PAGE_OFFSET_RAW_END,
       PAGE_ID_BLOB, PAGE_OFFSET_BLOB, PAGE_OFFSET_BLOB_END
FROM INDEXES ORDER BY ROW_ID
"""


class Shard:
    """One file of a MindRecord dataset, with the position of each of its rows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        import_extra("msgpack", path)
        with reading(path, "MindRecord", *_MALFORMED):
            header = _read_header(path)
            self.schema: dict[str, dict[str, Any]] = header["schema"][0]["schema"]
            self._blob_fields: list[str] = header["schema"][0]["blob_fields"]
            _check_schema(self.schema, self._blob_fields)
            # PureWindowsPath splits at both kinds of slash.
            self._names = [PureWindowsPath(name).name for name in header["shard_addresses"]]
            self._number = range(len(self._names)).index(header["shard_id"])
            pages = [page for page in header["page"] or () if page["shard_id"] == self._number]
            self._spans = _locate_rows(path, header, pages)

    def __len__(self) -> int:
        return len(self._spans)

    def with_siblings(self) -> list[Self]:
        """Open and return all the shards of this shard's dataset, in order."""
        shards = []
        for number, name in enumerate(self._names):
            path = self.path.parent / name
            if number != self._number and not (name.isprintable() and path.is_file()):
                raise InputError(
                    f"{printable(str(path))}: this shard is missing. {self.path.name} is one of "
                    f"{len(self._names)}; to read only some, give their paths in a list."
                )
            shard = self if number == self._number else type(self)(path)
            if (shard._number, shard._names) != (number, self._names):
                raise InputError(f"{path}: it is not shard {number} of the set of {self.path}.")
            shards.append(shard)
        return shards

    def read(self, row: int) -> dict[str, Any]:
        """Read the row at this index of the shard, as a dict of its fields."""
        import msgpack

        raw, blob = self._spans[row].tolist()
        errors = (*_MALFORMED, msgpack.UnpackException)
        with reading(self.path, f"MindRecord at row {row}", *errors), self.path.open("rb") as file:
            values = msgpack.unpackb(_read_record(file, *raw))
            arrays = self._split(_read_record(file, *blob)) if self._blob_fields else {}
            return {
                name: _decode_blob(arrays[name], field)
                if name in arrays
                else _checked_scalar(name, values[name], field)
                for name, field in self.schema.items()
            }

    def _split(self, blob: bytes) -> dict[str, bytes]:
        """Split a blob record by field. If it has several fields, each starts with its length."""
        if len(self._blob_fields) == 1:
            return {self._blob_fields[0]: blob}
        parts, end = {}, 0
        for name in self._blob_fields:
            start = end + _LENGTH_BYTES
            end = start + int.from_bytes(blob[end:start], "big")
            parts[name] = blob[start:end]
        if end != len(blob):
            raise DamagedFileError(
                f"its length fields add up to {end:,} bytes, and it has {len(blob):,}"
            )
        return parts


def _read_header(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        size = path.stat().st_size
        if not 0 < length <= min(size - _LENGTH_BYTES, LARGEST_HEADER):
            raise DamagedFileError(f"its header claims {length:,} bytes, in a file of {size:,}")
        header = json.loads(file.read(length))
    if header["version"] != "3.0":
        raise DamagedFileError(
            f"it has format version {header['version']!r}, and only '3.0' is known"
        )
    return header


def _check_schema(schema: dict[str, dict[str, Any]], blob_fields: list[str]) -> None:
    for name, field in schema.items():
        is_blob = "shape" in field or field["type"] == "bytes"
        known = _ARRAYS if "shape" in field else (*_SCALARS, "bytes")
        if field["type"] not in known or is_blob != (name in blob_fields):
            raise DamagedFileError(f"its field {name!r} is of the unknown kind {field}")
    if not set(blob_fields) <= schema.keys():
        raise DamagedFileError(f"its schema lacks some of the fields {blob_fields}")


def _locate_rows(path: Path, header: dict[str, Any], pages: list[dict[str, Any]]) -> np.ndarray:
    """Return the byte offsets of each row's two records, read from the shard's `.db` index.

    The shape is (rows, 2, 2): the raw and the blob record, and the start and the end of each.
    """
    size = path.stat().st_size
    pages = sorted(pages, key=lambda page: page["page_id"])
    if [page["page_id"] for page in pages] != list(range(len(pages))):
        raise DamagedFileError("its header does not list every page")
    starts = [header["header_size"] + n * header["page_size"] for n in range(len(pages))]
    used = [page["page_size"] for page in pages]
    needed = max(map(sum, zip(starts, used, strict=True)), default=0)
    if needed > size or min(starts, default=0) < 0:
        raise DamagedFileError(f"it is cut: its pages end at byte {needed:,}, and it has {size:,}")
    rows = max((page["end_row_id"] for page in pages), default=0)
    if not 0 <= rows <= size // _LENGTH_BYTES:
        raise DamagedFileError(f"its header claims {rows:,} rows, in a file of {size:,} bytes")

    index = path.with_name(path.name + ".db")
    if not index.is_file():
        raise InputError(f"{index}: this index is missing. MindSpore wrote it beside {path.name}.")
    with reading(index, "a MindRecord index", sqlite3.Error, *_MALFORMED):
        page, start, end = np.moveaxis(_read_index(index, rows), -1, 0)
        inside = (page >= 0) & (start >= 0) & (start <= end) & (end - start >= _LENGTH_BYTES)
        if not inside.all() or (end > np.array(used, np.int64)[page]).any():
            raise DamagedFileError(f"it points outside the pages of {path.name}")
        return np.array(starts, np.int64)[page][..., None] + np.stack([start, end], axis=-1)


def _read_index(index: Path, rows: int) -> np.ndarray:
    """Return the positions in a `.db` index, which must list exactly `rows` rows.

    The shape is (rows, 2, 3): the raw and the blob record, and for each its page number and its
    start and end within that page.
    """
    # "immutable" takes no lock and writes no journal, so read-only and network folders work.
    with closing(sqlite3.connect(f"{index.resolve().as_uri()}?immutable=1", uri=True)) as database:
        kinds = database.execute("SELECT type FROM sqlite_master WHERE name = 'INDEXES'").fetchall()
        if kinds != [("table",)]:  # a query on an SQL view might never end
            raise DamagedFileError("it has no table INDEXES")
        cursor = database.execute(f"{_POSITIONS} LIMIT ?", [rows + 1])
        positions = np.fromiter(cursor, np.dtype((np.int64, 6)))
    if len(positions) != rows:
        raise DamagedFileError(f"it does not list the {rows:,} rows that the file has")
    return positions.reshape(rows, 2, 3)


def _read_record(file: BinaryIO, start: int, end: int) -> bytes:
    """Return the record between two byte offsets, without the length field that starts it."""
    file.seek(start)
    length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
    payload = file.read(end - start - _LENGTH_BYTES)
    if length != len(payload):
        raise DamagedFileError(
            f"a length field says {length:,} bytes, and the record has {len(payload):,}"
        )
    return payload


def _checked_scalar(name: str, value: Any, field: dict[str, Any]) -> int | float | str:
    kind = _SCALARS[field["type"]]
    if not isinstance(value, (int, float) if kind is float else kind):
        raise DamagedFileError(f"{name!r} is a {type(value).__name__} instead of {field['type']}")
    return kind(value)


def _decode_blob(data: bytes, field: dict[str, Any]) -> bytes | np.ndarray:
    if field["type"] == "bytes":
        return data
    dtype = np.dtype(field["type"]).newbyteorder("<")
    values = _unpack_integers(data) if dtype.kind == "i" else np.frombuffer(data, dtype)
    return values.astype(field["type"]).reshape(field["shape"])


def _unpack_integers(data: bytes) -> np.ndarray:
    """Decode MindRecord's compressed form of an integer array, to a flat int64 array.

    The data has a 4-byte count, then two bits for each value that select its width (1, 2, 4 or 8
    bytes), and then the little-endian values.
    """
    count = int.from_bytes(data[:4], "big")
    first = 4 + (count + 3) // 4
    if first + count > len(data):
        raise DamagedFileError(f"an array claims {count:,} integers in {len(data):,} bytes")
    content = np.frombuffer(data + bytes(8), np.uint8)
    codes = content[4:first, None] >> np.array([6, 4, 2, 0]) & 3
    widths = 1 << codes.ravel()[:count]
    if first + widths.sum() != len(data):
        raise DamagedFileError(
            f"an array of {count:,} integers does not fill its {len(data):,} bytes"
        )
    # Read eight bytes at each value, then shift out the bytes of later values, keeping the sign.
    words = np.ndarray(len(data) + 1, "<i8", content, strides=(1,))[
        first + widths.cumsum() - widths
    ]
    spare = 64 - 8 * widths
    return words << spare >> spare
