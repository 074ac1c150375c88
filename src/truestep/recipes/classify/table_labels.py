"""Turning the cells of tables into each picture's labels."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable
from truestep.recipes.classify.source import ClassifySource, Labelled
from truestep.recipes.common.folders import has_suffix, is_printable
from truestep.recipes.common.tables import LIST_SEPARATOR, PLURAL_HEADINGS, as_integer, flag
from truestep.recipes.common.text import plain_spaces, some

logger = logging.getLogger("truestep")

_NO_VALUE = re.compile(r"^(#?N/A|n/a|[Nn]a[Nn]|NULL|#[A-Z/0]+[!?])$")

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
