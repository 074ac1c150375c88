"""Parsing the rows of CSV, TSV and JSON files, and the cells that hold flags or splits."""

import csv
import json
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.folders import has_suffix, split_in, split_named
from truestep.recipes.common.text import read_raw_lines, tidy

DELIMITERS = ",\t;|"
MAX_ROWS = 20_000_000
MAX_JSON_BYTES = 2 << 30
SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "isvalid")
PLURAL_HEADINGS = ("labels", "tags", "classes", "categories", "targets", "genres")
LABEL_HEADINGS = (
    *("label", "labelname", "class", "classname", "category", "target", "tag"),
    *PLURAL_HEADINGS,
    *("species", "breed", "diagnosis", "classid", "labelid", "y"),
)
FILE_HEADING = re.compile(r"file|path|im(age|g)|picture|photo|name|id$")
TOTALS = ("total", "sum")
"""The names of the row that a spreadsheet adds below a table."""
LIST_SEPARATOR = "\x1f"
"""Joins the items of a JSON list in one cell. No label can hold it, as it is not printable."""

_MAX_KEYS = 10_000
_FLOAT = re.compile(r"\d+[.,]0+|\d([.,]\d+)?[eE][+-]\d\d?")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}


class Row(NamedTuple):
    """A table's row: the number (from 1) of the line on which it ends, and its stripped cells."""

    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""


def parse_rows(path: Path, lines: Sequence[str], delimiter: str) -> list[Row]:
    """Parse `lines` as CSV and return the rows that are not blank. `path` is only for messages."""
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [Row(reader.line_num, [tidy(cell) for cell in cells]) for cells in reader]
    except csv.Error as error:
        raise InputError(f"{path}:{reader.line_num}: {error}. Is a quote left open?") from None
    return [row for row in rows if any(row.cells)]


def read_json_rows(path: Path) -> list[Row]:
    """Return the rows of a JSON or JSON Lines file, below a header of their keys on line 0."""
    if path.suffix.lower() == ".json":
        if path.stat().st_size > MAX_JSON_BYTES:
            raise InputError(f"{path} is larger than the limit of {MAX_JSON_BYTES >> 30} GiB.")
        with suppress(ValueError, RecursionError):  # JSON Lines often has this suffix too.
            return as_rows(path, enumerate(_records(json.loads(path.read_bytes())), 1))
    return as_rows(path, _json_lines(path))


def _json_lines(path: Path) -> Iterator[tuple[int, dict[str, Any]]]:
    for number, line in enumerate(read_raw_lines(path, most=MAX_ROWS), 1):
        if line.strip():
            try:
                yield number, {**json.loads(line)}
            except (ValueError, RecursionError, TypeError):
                raise InputError(f"{path}:{number}: each line must be one JSON object.") from None


def _records(content: Any) -> Iterator[dict[str, Any]]:
    """Yield the rows in a JSON value.

    That is a list of rows or of files, an object of such lists by split or by class, or an object
    with a value for each file.
    """
    if isinstance(content, list):
        yield from (item if isinstance(item, dict) else {"file": item} for item in content)
    elif isinstance(content, dict):
        heading = "split" if all(map(split_named, content)) else "value"
        for key, value in content.items():
            if isinstance(value, list) and not has_suffix(key):
                yield from (record | {heading: key} for record in _records(value))
            else:
                yield {"file": key} | (value if isinstance(value, dict) else {"value": value})


def as_rows(path: Path, records: Iterable[tuple[int, dict[str, Any]]]) -> list[Row]:
    """Return numbered records as rows of text, below a header of their keys on line 0."""
    columns: dict[str, None] = {}
    rows = []
    for number, record in records:
        columns |= dict.fromkeys(record)
        if len(columns) > _MAX_KEYS:
            raise InputError(f"{path} has more than the limit of {_MAX_KEYS:,} different keys.")
        rows.append(Row(number, [_as_cell(record.get(key)) for key in columns]))
    return [Row(0, list(map(tidy, columns))), *rows]


def _as_cell(value: Any) -> str:
    items = value if isinstance(value, list) else [value]
    return LIST_SEPARATOR.join(tidy(str(v)) for v in items if isinstance(v, str | int | float))


def as_integer(cell: str) -> str:
    """Turn "3.0" or "3.00E+00" into "3", since some programs save integers as floats."""
    if not _FLOAT.fullmatch(cell):
        return cell
    if "e" not in cell.lower():
        return re.split("[.,]", cell)[0]
    number = float(cell.replace(",", "."))
    return str(int(number)) if number.is_integer() else cell


def flag(cell: str) -> bool | None:
    """Return the truth value of a cell such as "1.0" or "no", or None for any other cell."""
    return _FLAGS.get(as_integer(cell).casefold())


def plain_heading(heading: str) -> str:
    """Return `heading` in lower case, with only its letters and digits."""
    return re.sub(r"[\W_]", "", heading.casefold())


def splits_of_cells(heading: str, cells: Collection[str]) -> dict[str, str | None]:
    """Return the split that each cell of a column names, or None for a cell that names none.

    A column such as `is_valid` or `is_training` holds flags.
    """
    name = plain_heading(heading)
    meanings: dict[bool | None, str] = {}
    if name.startswith("is") and (flagged := split_named(name.removeprefix("is"))):
        meanings = {True: flagged, False: "test" if flagged == "train" else "train"}
    return {cell: meanings.get(flag(cell)) or split_in(cell) for cell in set(cells)}


def holds_only_splits(heading: str, cells: Iterable[str]) -> bool:
    """Return whether a column of any heading has a few different cells, which all name splits."""
    different = set(cells)
    if len(different) > 6 or any(re.search(r"[/\\.][a-z]", cell, re.I) for cell in different):
        return False  # Such as paths, which may lead through a split's folder.
    return all(splits_of_cells(heading, different).values())
