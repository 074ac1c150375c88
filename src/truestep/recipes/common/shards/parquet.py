"""Parquet and Arrow files, whose pictures are unpacked once into the cache.

Parquet compresses many rows together, so reading one picture in place would cost as much as reading
a hundred or more. The copy has the encoded pictures end to end, and is read at random.
"""

import json
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.recipes.common.hub import reading, require_datasets
from truestep.recipes.common.members import Location, Member
from truestep.recipes.common.shards import cache
from truestep.recipes.common.shards.shard import Columns, Shard

_PICTURES_AT_ONCE = 32


@dataclass
class ParquetShard(Shard):
    """A Parquet file, or an Arrow file that `datasets` wrote.

    `features` describes the columns as `datasets` does, for a file that has no such description.
    """

    path: Path
    file: Path
    features: dict[str, Any] = field(default_factory=dict)

    def columns(self) -> Columns:
        schema, features = self._schema(), self.features
        with suppress(KeyError, TypeError, ValueError):
            features = json.loads(schema.metadata[b"huggingface"])["info"]["features"] | features
        values = [column.name for column in schema if _holds_values(column.type)]
        names = {name: _class_names(features.get(name)) for name in values}
        return Columns(
            [column.name for column in schema if _holds_pictures(column.type)],
            values,
            {name: classes for name, classes in names.items() if classes},
        )

    def values(self, column: str) -> list[Any]:
        names = self._schema().names
        if column not in names:
            return [None] * sum(map(len, self._batches(names[0], _PICTURES_AT_ONCE)))
        with reading(self.path):
            return [value for batch in self._batches(column, 4096) for value in batch.to_pylist()]

    def bytes_to_unpack(self, columns: Collection[str]) -> int:
        import pyarrow.parquet

        lacking = {c for c in columns if not cache.is_unpacked(self.file, c)}
        if not (lacking := lacking.intersection(self.columns().pictures)):
            return 0
        if self.file.suffix == ".arrow":
            return self.file.stat().st_size
        with reading(self.path), self.file.open("rb") as file:
            layout = pyarrow.parquet.read_metadata(file)
        groups = map(layout.row_group, range(layout.num_row_groups))
        chunks = (group.column(n) for group in groups for n in range(group.num_columns))
        own = (c for c in chunks if c.path_in_schema.removesuffix(".bytes") in lacking)
        return sum(chunk.total_uncompressed_size for chunk in own)

    def pictures(
        self, column: str, besides: Collection[str], *, unpack: bool = True
    ) -> list[tuple[str, Location]]:
        if column not in self.columns().pictures:
            raise InputError(f"{self.path} has no column {column!r}, which the other files have.")
        if unpack:
            container, cells = cache.unpacked(self.file, column, partial(self._unpack, column))
        else:
            container, cells = self.file, [(stored, 0) for stored in self.names(column)]
        names = [(stored or "").replace("\\", "/").rpartition("/")[2] for stored, _ in cells]
        uses, found, offset = Counter(names), list[tuple[str, Location]](), 0
        for number, (name, (stored, size)) in enumerate(zip(names, cells, strict=True)):
            if name in ("", "."):
                name = str(number)
            elif uses[name] > 1 or name.isdecimal():
                name = f"{number}/{name}"
            path = f"{self.path}/{column}/{name}"
            is_link = unpack and stored and not size  # The picture lies outside the shard.
            source = self.file.parent / stored if is_link else Member(path, container, offset, size)
            found.append((path, source))
            offset += size
        return found

    def names(self, column: str) -> list[str | None]:
        import pyarrow.parquet

        if self.file.suffix == ".arrow":
            return [stored for stored, _ in self._unpack(column, lambda _: None)]
        with reading(self.path), self.file.open("rb") as file:
            opened = pyarrow.parquet.ParquetFile(file)
            table = opened.read([f"{column}.path"], use_threads=False).flatten()
            paths = table[0].to_pylist() if table.num_columns else [None] * opened.metadata.num_rows
        return [path if isinstance(path, str) else None for path in paths]

    def _unpack(self, column: str, write: cache.Write) -> list[tuple[str | None, int]]:
        """Write the pictures of `column`, and return the stored path and the size of each."""
        cells = []
        for batch in self._batches(column, _PICTURES_AT_ONCE):
            for cell in batch.to_pylist():
                parts = cell if isinstance(cell, dict) else {"bytes": cell}
                data, stored = parts["bytes"] or b"", parts.get("path")
                write(data)
                cells.append((stored if isinstance(stored, str) else None, len(data)))
        return cells

    def _schema(self) -> Any:
        require_datasets(self.path)
        import pyarrow.parquet

        with reading(self.path), self.file.open("rb") as file:
            if self.file.suffix == ".arrow":
                return pyarrow.ipc.open_stream(file).schema
            return pyarrow.parquet.read_schema(file)

    def _batches(self, column: str, rows: int) -> Iterator[Any]:
        """Yield a column as Arrow arrays, without reading a whole row group into memory."""
        import pyarrow.parquet

        with reading(self.path), self.file.open("rb") as file:
            if self.file.suffix == ".arrow":
                batches = pyarrow.ipc.open_stream(file)
            else:
                opened = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
                batches = opened.iter_batches(rows, columns=[column], use_threads=False)
            for batch in batches:
                yield batch.column(column)


def _holds_pictures(kind: Any) -> bool:
    """Return whether an Arrow type is bytes, or the struct in which `datasets` keeps a file."""
    from pyarrow import types

    if types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return types.is_binary(kind) or types.is_large_binary(kind) or types.is_binary_view(kind)


def _holds_values(kind: Any) -> bool:
    """Return whether an Arrow type is a number or text, or a list or dictionary of those."""
    from pyarrow import types

    kind = getattr(kind, "value_type", kind)
    tests = types.is_integer, types.is_floating, types.is_boolean, types.is_string
    return any(test(kind) for test in (*tests, types.is_large_string, types.is_string_view))


def _class_names(feature: Any) -> list[str]:
    """Return the names in the description of a `ClassLabel`, or of a list of them, or else []."""
    if isinstance(feature, list) and feature:
        feature = feature[0]
    if isinstance(feature, dict):
        feature = feature.get("feature", feature)
    names = feature.get("names") if isinstance(feature, dict) else None
    return list(map(str, names)) if isinstance(names, list) else []
