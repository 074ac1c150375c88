"""Parsing the rows of CSV and TSV files."""

import csv
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.text import tidy

DELIMITERS = ",\t;|"
MAX_ROWS = 20_000_000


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
