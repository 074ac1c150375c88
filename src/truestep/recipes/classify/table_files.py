"""Parsing the tables and lists that name pictures: CSV, TSV, JSON, Parquet and plain text."""

import re
from collections.abc import Sequence
from pathlib import Path

from truestep.recipes.classify.picture_index import PictureIndex
from truestep.recipes.common.folders import SUFFIXES, has_suffix
from truestep.recipes.common.shards.parquet import ParquetShard
from truestep.recipes.common.tables import (
    DELIMITERS,
    MAX_ROWS,
    Row,
    as_rows,
    parse_rows,
    read_json_rows,
)
from truestep.recipes.common.text import read_raw_lines, tidy

_HEAD_LINES = 300
_UP_TO_SUFFIX = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s(.*)", re.IGNORECASE)


def read_rows(path: Path, index: PictureIndex) -> list[Row]:
    """Return the rows of a table or list."""
    if path.suffix.lower() in (".json", ".jsonl"):
        return read_json_rows(path)
    if path.suffix.lower() == ".parquet":
        return _parquet_rows(path)
    lines = read_raw_lines(path, most=MAX_ROWS)
    if delimiter := _delimiter(path, lines, index):
        return parse_rows(path, lines, delimiter)
    if path.suffix.lower() != ".txt":
        return parse_rows(path, lines, "\t" if path.suffix.lower() == ".tsv" else ",")
    numbered = ((number, tidy(line)) for number, line in enumerate(lines, 1))
    return [Row(number, _list_cells(line, index)) for number, line in numbered if line]


def _delimiter(path: Path, lines: Sequence[str], index: PictureIndex) -> str | None:
    """Return the delimiter that sets pictures' names apart from other cells, if one does."""
    head = lines[:_HEAD_LINES]
    present = [delimiter for delimiter in DELIMITERS if any(delimiter in line for line in head)]

    def named(sample: Sequence[str], delimiter: str) -> int:
        rows = (row for row in parse_rows(path, sample, delimiter) if len(row.cells) > 1)
        return sum(any(cell and index.matches(cell) for cell in row.cells) for row in rows)

    for sample in (head, lines):  # The first rows may all name pictures that are missing.
        counts = {delimiter: named(sample, delimiter) for delimiter in present}
        if any(counts.values()):
            return max(counts, key=counts.__getitem__)
    return None


def _list_cells(line: str, index: PictureIndex) -> list[str]:
    """Split a list's line into a picture's name and its label, either of which may have spaces.

    Several numbers after the name become a cell each.
    """
    if match := _UP_TO_SUFFIX.fullmatch(line):
        name, rest = match.groups()
    elif has_suffix(line) and line[0].isdecimal() and not index.matches(line):
        return line.split(maxsplit=1)  # The label comes first.
    elif has_suffix(line) or index.matches(line):
        return [line]
    else:
        name, rest = [*line.split(maxsplit=1), ""][:2]
    return [name.strip('"'), *(rest.split() if re.fullmatch(r"[-\d.\s]*", rest) else [tidy(rest)])]


def _parquet_rows(path: Path) -> list[Row]:
    file = ParquetShard(path, path)
    headings = file.columns().values
    rows = zip(*map(file.values, headings), strict=True)
    return as_rows(path, enumerate((dict(zip(headings, row, strict=True)) for row in rows), 1))
