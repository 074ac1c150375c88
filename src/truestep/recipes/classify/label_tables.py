"""Finding a table's columns of labels, and turning their cells into each picture's labels."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from functools import cached_property

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.source import ClassifySource, Labelled
from truestep.recipes.common.folders import has_suffix, is_printable
from truestep.recipes.common.picture_tables import PictureTable
from truestep.recipes.common.tables import (
    LABEL_HEADINGS,
    LIST_SEPARATOR,
    PLURAL_HEADINGS,
    as_integer,
    flag,
    holds_only_splits,
    plain_heading,
)
from truestep.recipes.common.text import plain_spaces, some

logger = logging.getLogger("truestep")

_NO_VALUE = re.compile(r"^(#?N/A|n/a|[Nn]a[Nn]|NULL|#[A-Z/0]+[!?])$")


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


Columns = Mapping[LabelTable, list[int]]
"""The column of labels in each table, or its column of flags for each class."""


def read_labels(source: ClassifySource, columns: Columns) -> dict[LabelTable, Labelled]:
    """Return the labels that each table gives its pictures. A picture may have none or several."""
    separator = _separator(source, {t: own for t, own in columns.items() if len(own) == 1})
    rows = {
        table: _flagged(table, own) if len(own) > 1 else _listed(source, table, own[0], separator)
        for table, own in columns.items()
    }
    spellings = (label for table in rows.values() for labels in table for label in labels)
    names = source.class_names(spellings, loosely=True)
    if respelt := [label for label, name in names.items() if label.split() != name.split()]:
        logger.warning(
            "These labels count as their usual spelling, which differs in case or form: %s.",
            some(respelt),
        )
    found = {table: _by_picture(source, table, own, names) for table, own in rows.items()}
    _refuse_notes(source, found)
    return found


def _flagged(table: LabelTable, columns: list[int]) -> list[list[str]]:
    """Return each row's labels, which are the headings of the columns that are set."""
    flags = {cell: flag(cell) for column in columns for cell in set(table.cells(column))}
    for row in table.rows if None in flags.values() else ():
        if any(flags[row.cell(column)] is None for column in columns):
            raise InputError(
                f"{table.path}:{row.line}: the columns of several labels must hold 0 or 1."
            )
    return [[table.headings[c] for c in columns if flags[row.cell(c)]] for row in table.rows]


def _listed(
    source: ClassifySource, table: LabelTable, column: int, separator: str | None
) -> list[list[str]]:
    """Return each row's labels, from its cell in `column`."""
    width = len(table.headings) or max(min(len(row.cells) for row in table.rows), column + 1)
    if wide := next((row for row in table.rows if any(row.cells[width:])), None):
        raise InputError(
            f"{table.path}:{wide.line}: the row has more cells than the table has columns. "
            'Put several labels in one cell, as in "cat;dog", with the quotes.'
        )

    def labels(cell: str) -> list[str]:
        if cell in source.known:
            return [cell]
        parts = _NO_VALUE.sub("", cell).split(LIST_SEPARATOR)
        if separator:
            parts = [piece for part in parts for piece in _pieces(part, separator)]
        return [as_integer(part.strip()) for part in parts if plain_spaces(part)]

    cells = table.cells(column)
    meanings = {cell: labels(cell) for cell in set(cells)}
    if all(len(own) > 1 and set(own) <= {"0", "1"} for own in meanings.values()):
        source.tree.disagree(
            f"{table.path}:{table.rows[0].line}: each label is a vector of 0 and 1.",
            "Write the classes' names or numbers, or give each class a column with its name.",
        )
    return [meanings[cell] for cell in cells]


def _pieces(cell: str, separator: str) -> list[str]:
    return cell.split() if separator == " " else cell.split(separator)


def _separator(source: ClassifySource, columns: Columns) -> str | None:
    """Return the separator between the labels in a cell, or None if no cell has several.

    "|" and ";" always separate. A comma or a space can be part of a name, as in "ankle boot", so it
    separates only if the parts are labels elsewhere too.
    """
    settings = source.settings
    if settings.multi_label is False or settings.label_separator:
        return settings.label_separator
    cells = {cell for table, (column,) in columns.items() for cell in table.cells(column)}
    cells = {plain_spaces(cell) for cell in cells if LIST_SEPARATOR not in cell}
    is_asked = settings.multi_label or source.multi_label

    def is_headed(*names: str) -> bool:
        return any(table.column(*names) == column for table, (column,) in columns.items())

    for separator in (separator for separator in "|;, " if any(separator in c for c in cells)):
        parts = {c: {part.strip() for part in c.split(separator)} for c in cells if separator in c}
        made_of_labels = sorted(cell for cell in parts if parts[cell] <= cells)
        uses = Counter(part for pieces in parts.values() for part in pieces)
        is_plural = is_headed(*(PLURAL_HEADINGS if separator == "," else ("tags", "genres")))
        if (
            separator in ("|;," if settings.multi_label else "|;")
            or len(made_of_labels) == len(parts)
            or (made_of_labels and (is_headed(*PLURAL_HEADINGS) or all(map(str.isdecimal, uses))))
            or ((made_of_labels or max(uses.values()) > 1) and (is_asked or is_plural))
        ):
            return separator
        if made_of_labels and not source.known:
            raise InputError(
                f"{next(iter(columns)).path}: is {made_of_labels[0]!r} one label or several? Its "
                "parts are labels too. Set multi_label=false, or "
                f"'label_separator=\"{separator}\"'."
            )
    return None


def _by_picture(
    source: ClassifySource, table: LabelTable, rows: list[list[str]], names: Mapping[str, str]
) -> Labelled:
    """Join the labels of the rows that name the same picture."""
    found: Labelled = {}
    repeats, unprintable = [], {label for label in set().union(*rows) if not is_printable(label)}
    for (row, picture, *_), labels in zip(table.entries, rows, strict=True):
        if unprintable.intersection(labels):
            raise InputError(
                f"{table.path}:{row.line}: a label has a line break, a tab or another control "
                "character. Correct the row."
            )
        earlier = found.get(picture, ())
        found[picture] = tuple(dict.fromkeys([*earlier, *(names[label] for label in labels)]))
        if earlier and found[picture] != earlier:
            repeats.append(f"{row.line}: {picture.name} already has the label {earlier[0]!r}")
    is_open = source.settings.multi_label is None and not source.multi_label
    if is_open and 0 < len(repeats) < max(0.1 * len(rows), 2):
        raise InputError(
            f"{table.path}:{repeats[0]}. Correct the row or, if pictures have several, set "
            "multi_label=true."
        )
    return found


def _refuse_notes(source: ClassifySource, found: Mapping[LabelTable, Labelled]) -> None:
    """Refuse a row that names no file and would make a class, as a row of totals does."""
    real = {
        label
        for table, labelled in found.items()
        for entry in table.entries
        if entry.exists or has_suffix(entry.picture.name)
        for label in labelled[entry.picture]
    }
    for table, labelled in found.items():
        for row, picture, *_ in table.entries:
            if not real.issuperset(labelled[picture]):
                source.tree.disagree(
                    f"{table.path}:{row.line}: {row.cell(table.file_column)!r} is no picture, and "
                    f"no picture has its label {some(labelled[picture])}.",
                    "Delete the row if it is a note or a total.",
                )


def one_to_one(pairs: Iterable[tuple[str, str]]) -> dict[str, str] | None:
    """Return `pairs` as a dict if no first or second item goes with two others, and else None."""
    different = set(pairs)
    mapping = dict(different)
    return mapping if len(different) == len(mapping) == len(set(mapping.values())) else None
