"""Parsing the tables and lists that name pictures: CSV, TSV, JSON Lines and plain text."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.recipes.classify.picture_index import PictureIndex, has_suffix
from truestep.recipes.common.folders import SUFFIXES
from truestep.recipes.common.tables import DELIMITERS, MAX_ROWS, Row, parse_rows
from truestep.recipes.common.text import read_raw_lines, tidy

LIST_SEPARATOR = "\x1f"
"""Joins the items of a JSON list in one cell. No label can hold it, as it is not printable."""

_HEAD_LINES = 300
_UP_TO_SUFFIX = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s(.*)", re.IGNORECASE)


def read_rows(path: Path, index: PictureIndex) -> list[Row]:
    """Return the rows of a table or list. The keys of JSON Lines become a header on line 0."""
    lines = read_raw_lines(path, most=MAX_ROWS)
    if path.suffix.lower() == ".jsonl":
        return _json_rows(path, lines)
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


def _json_rows(path: Path, lines: Sequence[str]) -> list[Row]:
    columns: dict[str, None] = {}
    rows = []
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                values = {key: _as_cell(value) for key, value in json.loads(line).items()}
            except (ValueError, RecursionError, AttributeError):
                raise InputError(f"{path}:{number}: each line must be one JSON object.") from None
            columns |= dict.fromkeys(values)
            if len(columns) > 10_000:
                raise InputError(f"{path} has more than the limit of 10,000 different keys.")
            rows.append(Row(number, [values.get(key, "") for key in columns]))
    return [Row(0, list(map(tidy, columns))), *rows]


def _as_cell(value: Any) -> str:
    if isinstance(value, list):
        return LIST_SEPARATOR.join(map(_as_cell, value))
    return "" if value is None or isinstance(value, dict) else tidy(str(value))
