"""The columns of a table that hold labels."""

from functools import cached_property

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.picture_tables import PictureTable
from truestep.recipes.common.tables import LABEL_HEADINGS, flag, holds_only_splits, plain_heading
from truestep.recipes.common.text import some


class LabelTable(PictureTable):
    """A table or list whose other columns may hold its pictures' labels."""

    @cached_property
    def other_columns(self) -> list[int]:
        """The indices of the non-empty columns other than those of files and splits."""
        used = {column for row in self.rows for column, cell in enumerate(row.cells) if cell}
        return sorted(used - {self.file_column, self.split_column})

    def holds_splits(self, column: int) -> bool:
        return holds_only_splits(self.heading(column), self.cells(column))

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

    @property
    def is_trainval(self) -> bool:
        """Whether the table is for training only if no other is, since it includes validation."""
        return "trainval" in plain_heading(self.path.stem)

    @property
    def headed_labels(self) -> list[int]:
        """The column whose heading says that it has labels, or none."""
        column = self.column(*LABEL_HEADINGS)
        return [] if column is None else [column]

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
