"""Tables and lists that name pictures: their header, and their columns of files and splits."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.folders import SUFFIXES, has_suffix, split_in
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.shards.parquet import ParquetShard
from truestep.recipes.common.tables import (
    DELIMITERS,
    FILE_HEADING,
    LABEL_HEADINGS,
    MAX_ROWS,
    SPLIT_HEADINGS,
    TOTALS,
    Row,
    as_rows,
    parse_rows,
    plain_heading,
    read_json_rows,
    splits_of_cells,
)
from truestep.recipes.common.text import read_raw_lines, tidy

_SAMPLED_ROWS = 300
_UP_TO_SUFFIX = re.compile(rf"(.*?(?:{'|'.join(map(re.escape, SUFFIXES))}))\s(.*)", re.IGNORECASE)


class Entry(NamedTuple):
    """A table's row, the file that it names, its split if it has one, and if the file exists."""

    row: Row
    picture: Path
    split: str | None
    exists: bool


def split_in_name(table: Path) -> str | None:
    """Return the split that a table's name mentions. `trainval.txt` is for training."""
    return "train" if "trainval" in plain_heading(table.stem) else split_in(table.stem)


def mentions_pictures(path: Path, index: PictureIndex) -> bool:
    """Return whether a picture's name is near the start of a file, in any format or encoding."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        text = file.read(1 << 20).replace(b"\0", b"").decode(errors="ignore")
    words = set(re.split(r'[,;|"\s]+', text)) | set(re.split(r'[,;|"\t\r\n]+', text))
    return any(has_suffix(word) or index.matches(word) for word in words if word)


class PictureTable:
    """A parsed table or list. It has no `rows` if none of its cells names a picture in `index`.

    The column of files is the one whose cells name pictures. The header is above the first of
    those cells. `file_column` and `split_column` are the settings that override what is found.
    """

    def __init__(
        self,
        path: Path,
        index: PictureIndex,
        file_column: str | None = None,
        split_column: str | int | None = None,
    ) -> None:
        self.path, self._index, self._chosen_splits = path, index, split_column
        rows = _read_rows(path, index)
        fits = self._fits(rows)
        chosen = [c for c in fits if any(row.cell(c) == file_column for row in rows[:20])]
        fits = {column: fits[column] for column in chosen or fits}
        self.file_column = max(fits, key=fits.__getitem__, default=0)
        best = [column for column, fit in fits.items() if fit == fits[self.file_column]]
        self._rivals = [column for column in best if column != self.file_column]
        rows = rows if fits else []
        first = next((i for i, row in enumerate(rows) if self._names_picture(row)), len(rows))
        above = [row for row in rows[:first] if sum(map(bool, row.cells)) > 1]
        header = max(reversed(above), key=self._fit_as_header, default=None)
        self.headings = header.cells if header else []
        self.rows = [
            row
            for row in (rows[rows.index(header) + 1 :] if header else rows[first:])
            if row.cells != self.headings and self._is_entry(row)
        ]

    def _fits(self, rows: list[Row]) -> dict[int, tuple[int, bool, int]]:
        """Return a score for each column in which some cell names an existing picture."""
        sample = rows[:_SAMPLED_ROWS] + rows[_SAMPLED_ROWS :: len(rows) // _SAMPLED_ROWS + 1]
        fits = {}
        for column in range(max((len(row.cells) for row in sample), default=0)):
            cells = {row.cell(column) for row in sample}
            if found := [cell for cell in cells if cell and self._index.matches(cell)]:
                headed = any(
                    FILE_HEADING.search(plain_heading(row.cell(column))) for row in rows[:5]
                )
                fits[column] = sum(map(has_suffix, found)), headed, len(found)
        return fits

    def _names_picture(self, row: Row) -> bool:
        cell = row.cell(self.file_column)
        return has_suffix(cell) or bool(cell and self._index.matches(cell))

    def _is_entry(self, row: Row) -> bool:
        """Return whether `row` is data, and not a note or a total below the table."""
        name = row.cell(self.file_column).casefold()
        is_filled = name not in ("", *TOTALS) and sum(map(bool, row.cells)) > 1
        return is_filled or "/" in name or self._names_picture(row)

    def _fit_as_header(self, row: Row) -> tuple[bool, int, bool]:
        """Return a sort key that is highest for the row that looks most like the header."""
        names = [plain_heading(cell) for cell in row.cells]
        is_of_files = bool(FILE_HEADING.search(plain_heading(row.cell(self.file_column))))
        return any(name in LABEL_HEADINGS for name in names), sum(map(bool, names)), is_of_files

    def cells(self, column: int) -> list[str]:
        return [row.cell(column) for row in self.rows]

    def heading(self, column: int) -> str:
        return self.headings[column] if column < len(self.headings) else ""

    def column(self, *names: str) -> int | None:
        """Return the index of the column with the first of the headings `names` that exists."""
        headings = [plain_heading(heading) for heading in self.headings]
        columns = (headings.index(name) for name in map(plain_heading, names) if name in headings)
        return next((column for column in columns if column != self.file_column), None)

    @cached_property
    def split_column(self) -> int | None:
        """The column that the setting `split_column` names, or else that has a usual heading."""
        chosen = self._chosen_splits
        if chosen is not None:
            return self.chosen_column(chosen) if chosen else None
        column = self.column(*SPLIT_HEADINGS)
        return column if column is not None and any(self.splits_in(column)) else None

    def splits_in(self, column: int) -> list[str | None]:
        """Return the split that each row's cell in `column` names."""
        cells = self.cells(column)
        return list(map(splits_of_cells(self.heading(column), cells).get, cells))

    def chosen_column(self, chosen: str | int) -> int | None:
        """Return the column with the heading `chosen`, or else with that number, from 1."""
        column = self.column(str(chosen))
        if column is None and isinstance(chosen, int) and chosen - 1 != self.file_column:
            return chosen - 1 if any(self.cells(chosen - 1)) else None
        return column

    @cached_property
    def _is_local(self) -> bool:
        """Whether the table is in a subfolder, and names its pictures by their paths from there."""
        cells = (row.cell(self.file_column) for row in self.rows[:_SAMPLED_ROWS])
        folder = self.path.parent
        is_nested = folder != self._index.root and folder.is_relative_to(self._index.root)
        return is_nested and any(self._index.at(folder, cell) for cell in cells)

    @property
    def gives_splits(self) -> bool:
        return bool(self.split) or self.split_column is not None

    @cached_property
    def split(self) -> str | None:
        """The split in the file's name, or else in the name of a folder that has only tables."""
        is_apart = self.path.parent != self._index.root and not self._is_local
        return split_in_name(self.path) or (split_in(self.path.parent.name) if is_apart else None)

    @cached_property
    def entries(self) -> list[Entry]:
        """Each row with its picture and split. Raises `InputError` if either is ambiguous."""
        splits = [self.split] * len(self.rows)
        if self.split_column is not None:
            splits = self.splits_in(self.split_column)
            if None in splits:
                raise InputError(
                    f"{self.path}:{self.rows[splits.index(None)].line}: its split is not train, "
                    "val or test. Correct the row."
                )
        return list(map(self._entry, self.rows, splits))

    def _entry(self, row: Row, split: str | None) -> Entry:
        """Find the file that `row` names. A missing file is later reported as a bad picture."""
        cell, index = row.cell(self.file_column), self._index
        folder = self.path.parent if self._is_local else index.root
        found = index.at(folder, cell) if self._is_local else index.matches(cell)
        if len(found) > 1 and not index.at(folder, cell):  # Another cell may name the folder.
            inside = (index.matches(f"{other}/{cell}") for other in row.cells if other)
            found = next((paths for paths in inside if 0 < len(paths) < len(found)), found)
        found = index.best(found, cell, split)
        if len(found) > 1:
            raise InputError(
                f"{self.path}:{row.line}: {cell!r} could be {found[0]} or {found[1]}. "
                "Write its folder and its extension too."
            )
        return Entry(
            row, found[0] if found else folder / cell.replace("\\", "/"), split, bool(found)
        )

    def drop_rows_of(self, ignored: PictureIndex) -> None:
        """Remove the rows that name one of the pictures that `ignore_files` leaves out."""
        self.entries = [
            entry
            for entry in self.entries
            if entry.exists or not ignored.matches(entry.row.cell(self.file_column))
        ]
        self.rows = [entry.row for entry in self.entries]

    def rival_column(self) -> int | None:
        """Return a column that names other pictures just as well as the column of files does."""
        for column in self._rivals:
            for row, picture, *_ in self.entries[:_SAMPLED_ROWS]:
                if (found := self._index.matches(row.cell(column))) and picture not in found:
                    return column
        return None


def _read_rows(path: Path, index: PictureIndex) -> list[Row]:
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
    head = lines[:_SAMPLED_ROWS]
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
