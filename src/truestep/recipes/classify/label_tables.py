"""A table or list that names pictures: its header, and its columns of files, splits and labels."""

import re
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.picture_index import PictureIndex
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.classify.table_files import read_rows
from truestep.recipes.common.folders import has_suffix, split_in
from truestep.recipes.common.tables import (
    SPLIT_HEADINGS,
    Row,
    flag,
    holds_only_splits,
    plain_heading,
    splits_of_cells,
)
from truestep.recipes.common.text import some

PLURAL_HEADINGS = ("labels", "tags", "classes", "categories", "targets", "genres")
LABEL_HEADINGS = (
    *("label", "labelname", "class", "classname", "category", "target", "tag"),
    *PLURAL_HEADINGS,
    *("species", "breed", "diagnosis", "classid", "labelid", "y"),
)
_FILE_HEADING = re.compile(r"file|path|im(age|g)|picture|photo|name|id$")
_SAMPLED_ROWS = 300


class Entry(NamedTuple):
    """A table's row, the file that it names, its split if it has one, and if the file exists."""

    row: Row
    picture: Path
    split: str | None
    exists: bool


def split_in_name(table: Path) -> str | None:
    """Return the split that a table's name mentions. `trainval.txt` is for training."""
    return "train" if "trainval" in plain_heading(table.stem) else split_in(table.stem)


class LabelTable:
    """A parsed table or list. It has no `rows` if none of its cells names a picture in `index`.

    The column of files is the one whose cells name pictures. The header is above the first of
    those cells.
    """

    def __init__(self, path: Path, index: PictureIndex, settings: ClassifySettings) -> None:
        self.path, self._index, self._settings = path, index, settings
        rows = read_rows(path, index)
        fits = self._fits(rows)
        chosen = [c for c in fits if any(row.cell(c) == settings.file_column for row in rows[:20])]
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
                    _FILE_HEADING.search(plain_heading(row.cell(column))) for row in rows[:5]
                )
                fits[column] = sum(map(has_suffix, found)), headed, len(found)
        return fits

    def _names_picture(self, row: Row) -> bool:
        cell = row.cell(self.file_column)
        return has_suffix(cell) or bool(cell and self._index.matches(cell))

    def _is_entry(self, row: Row) -> bool:
        """Return whether `row` is data, and not a note or a total below the table."""
        name = row.cell(self.file_column).casefold()
        is_filled = name not in ("", "total", "sum") and sum(map(bool, row.cells)) > 1
        return is_filled or "/" in name or self._names_picture(row)

    def _fit_as_header(self, row: Row) -> tuple[bool, int, bool]:
        """Return a sort key that is highest for the row that looks most like the header."""
        names = [plain_heading(cell) for cell in row.cells]
        is_of_files = bool(_FILE_HEADING.search(plain_heading(row.cell(self.file_column))))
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
    def other_columns(self) -> list[int]:
        """The indices of the non-empty columns other than those of files and splits."""
        used = {column for row in self.rows for column, cell in enumerate(row.cells) if cell}
        return sorted(used - {self.file_column, self.split_column})

    @cached_property
    def split_column(self) -> int | None:
        """The column that the setting `split_column` names, or else that has a usual heading."""
        chosen = self._settings.split_column
        if chosen is not None:
            return self.chosen_column(chosen) if chosen else None
        column = self.column(*SPLIT_HEADINGS)
        return column if column is not None and any(self.splits_in(column)) else None

    def splits_in(self, column: int) -> list[str | None]:
        """Return the split that each row's cell in `column` names."""
        cells = self.cells(column)
        return list(map(splits_of_cells(self.heading(column), cells).get, cells))

    def holds_splits(self, column: int) -> bool:
        return holds_only_splits(self.heading(column), self.cells(column))

    def chosen_column(self, chosen: str | int) -> int | None:
        """Return the column with the heading `chosen`, or else with that number, from 1."""
        column = self.column(str(chosen))
        if column is None and isinstance(chosen, int) and chosen - 1 != self.file_column:
            return chosen - 1 if any(self.cells(chosen - 1)) else None
        return column

    @property
    def is_of_other_things(self) -> bool:
        """Whether the files' column has numbers that only happen to be the names of pictures.

        They may count the classes in a list of their names, or the epochs in a log.
        """
        names = self.cells(self.file_column)
        if not all(map(str.isdecimal, names)):
            return False
        is_log = plain_heading(self.heading(self.file_column)) in ("epoch", "step", "iteration")
        recurs = any(len({*self.cells(column)}) < len(names) for column in self.other_columns)
        return is_log or not (recurs or self.gives_splits)

    @cached_property
    def _is_local(self) -> bool:
        """Whether the table is in a subfolder, and names its pictures by their paths from there."""
        cells = (row.cell(self.file_column) for row in self.rows[:_SAMPLED_ROWS])
        folder = self.path.parent
        is_nested = folder != self._index.root and folder.is_relative_to(self._index.root)
        return is_nested and any(self._index.at(folder, cell) for cell in cells)

    @property
    def is_trainval(self) -> bool:
        """Whether the table is for training only if no other is, since it includes validation."""
        return "trainval" in plain_heading(self.path.stem)

    @property
    def headed_labels(self) -> list[int]:
        """The column whose heading says that it has labels, or none."""
        column = self.column(*LABEL_HEADINGS)
        return [] if column is None else [column]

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

    def label_columns(self, chosen: str | int | list[str] | None = None) -> list[int]:
        """Return the column of labels, or a column of flags for each class, or none if unclear.

        `chosen` is the setting `label_column`. If the table lacks that column, it has none.
        """
        if chosen:
            columns = list(
                map(self.chosen_column, chosen if isinstance(chosen, list) else [chosen])
            )
            return [] if None in columns else [c for c in columns if c is not None]
        named = [column for column in self.other_columns if self.heading(column)]
        cells = (cell for column in named for cell in set(self.cells(column)))
        if len(named) > 1 and all(flag(cell) is not None for cell in cells):
            # A class can be called "target" or "y" too.
            is_one_hot = (sum(bool(flag(row.cell(c))) for c in named) == 1 for row in self.rows)
            if not self.headed_labels or self.path.name == "_classes.csv" or all(is_one_hot):
                return named
        only = named or self.other_columns
        return self.headed_labels or (only if len(only) == 1 else [])

    def unclear_labels(self, chosen: str | int | list[str] | None) -> InputError:
        """Return the error for a table in which `label_columns` finds no column."""
        if chosen:
            names = [str(chosen)] if isinstance(chosen, str | int) else chosen
            name = next(name for name in names if self.column(name) is None)
            return InputError(
                f"label_column: {self.path} has no column {name!r}."
                f"{did_you_mean(name, self.headings)} It has: {some(self.headings) or 'no header'}."
            )
        columns = [column for column in self.other_columns if self.heading(column)]
        odd = [(row, c) for row in self.rows for c in columns if flag(row.cell(c)) is None]
        if 0 < len(odd) < len(self.rows) / 2:
            row, column = odd[0]
            return InputError(
                f"{self.path}:{row.line}: the column {self.heading(column)!r} has "
                f"{row.cell(column)!r}, and not 0 or 1. Correct the row, or set label_column."
            )
        return InputError(
            f"which column of {self.path} holds the labels? Name it with label_column=NAME, or "
            "with its number from 1. Columns of only 0 and 1 are named as label_column=[A,B]. "
            f"The headings are: {some(self.headings) or 'none'}."
        )
