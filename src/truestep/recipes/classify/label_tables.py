"""Reading images' labels from CSV and TSV tables."""

import logging
import operator
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import takewhile
from pathlib import Path

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.folders import SUFFIXES, is_printable, split_in
from truestep.recipes.common.tables import DELIMITERS, MAX_ROWS, Row, parse_rows
from truestep.recipes.common.text import read_raw_lines, some, tidy

logger = logging.getLogger("truestep")

Labelled = dict[Path, tuple[str, ...]]
"""The class names of each image file."""

_PLURAL_HEADINGS = ("labels", "tags", "classes", "categories", "targets", "genres")
_LABEL_HEADINGS = (
    *("label", "labelname", "class", "classname", "category", "target", "tag"),
    *_PLURAL_HEADINGS,
    *("species", "breed", "diagnosis", "classid", "labelid", "y"),
)
_SPLIT_HEADINGS = ("split", "set", "subset", "dataset", "partition", "isvalid")
_FILE_HEADING = re.compile(r"file|path|im(age|g)|picture|photo|name|id$")
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False, "": False}
_NO_VALUE = re.compile(r"^(#?N/A|[Nn]a[Nn]|NULL|#[A-Z/0]+[!?])$")
_SAMPLED_LINES = 300


class PictureIndex:
    """A look-up of image files by the end of their path, in any case, with or without suffix."""

    def __init__(self, root: Path, pictures: Iterable[Path]) -> None:
        self.root = root
        self._by_stem: dict[str, list[Path]] = defaultdict(list)
        for path in pictures:
            self._by_stem[_parts(path.name)[-1]].append(path)

    def find(self, cell: str, split: str | None = None) -> list[Path]:
        """Return the files that best match a table's `cell`: several only if it is ambiguous.

        Among otherwise equal matches, a file in the folder of `split` is preferred.
        """
        parts = _parts(_without_zero_decimals(cell))
        name = cell.replace("\\", "/").rpartition("/")[2]
        fits = {}
        for path in self._by_stem.get(parts[-1], ()):
            path_parts = _parts(os.path.relpath(path, self.root))
            shared = sum(takewhile(bool, map(operator.eq, reversed(path_parts), reversed(parts))))
            # One path must be a suffix of the other, or both must have the same parent folder.
            if shared >= min(len(path_parts), len(parts), 2):
                in_split = split in map(split_in, path_parts[:-1])
                spelt = tidy(path.name) == name, path.name.casefold() == name.casefold()
                fits[path] = (shared, path_parts == parts, in_split, *spelt)
        return [path for path, fit in fits.items() if fit == max(fits.values())]


def _parts(path: str) -> list[str]:
    """Split `path` into lower-case components, without the last component's image suffix."""
    parts = re.split(r"[\\/]+", tidy(path).casefold().removeprefix("./"))
    return [*parts[:-1], parts[-1].rpartition(".")[0] if _has_suffix(path) else parts[-1]]


def _has_suffix(cell: str) -> bool:
    return f".{cell.rpartition('.')[2].lower()}" in SUFFIXES and "." in cell


def _plain(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.casefold())


class LabelTable:
    """A parsed CSV or TSV file of images' labels.

    Its delimiter, header row and column of images are detected from which cells name image files in
    `index`.
    """

    def __init__(self, path: Path, index: PictureIndex, delimiters: str = DELIMITERS) -> None:
        self.path, self._index = path, index
        lines = read_raw_lines(path, most=MAX_ROWS)
        # Sample the whole table, since its first rows may all name images that are missing.
        sample = lines[:_SAMPLED_LINES] + lines[_SAMPLED_LINES :: len(lines) // _SAMPLED_LINES + 1]
        fits = {
            (delimiter, column): fit
            for delimiter in delimiters
            for column, fit in self._fits(parse_rows(path, sample, delimiter))
        }
        delimiter, self.file_column = max(fits, key=fits.__getitem__, default=(",", 0))
        rows = parse_rows(path, lines, delimiter) if fits else []
        first = next((i for i, row in enumerate(rows) if self._names_picture(row)), len(rows))
        header = max(reversed(rows[:first]), key=self._fit_as_header, default=None)
        if header is not None and self._fit_as_header(header)[1] < 2:
            header = None  # a title
        self.headings = header.cells if header else []
        self.rows = [
            row
            for row in (rows[rows.index(header) + 1 :] if header else rows[first:])
            if row.cells != self.headings and self._is_entry(row)
        ]

    def _fits(self, rows: list[Row]) -> Iterable[tuple[int, tuple[int, ...]]]:
        """Yield (column, score) for each column in which some cell names an existing image.

        The column with the highest score is taken as the column of images.
        """
        width = max((len(row.cells) for row in rows), default=0)
        for column in range(width):
            cells = {row.cell(column) for row in rows}
            if found := [cell for cell in cells if cell and self._index.find(cell)]:
                headed = any(_FILE_HEADING.search(_plain(row.cell(column))) for row in rows[:5])
                yield column, (width > 1, sum(map(_has_suffix, found)), headed, len(found))

    def _names_picture(self, row: Row) -> bool:
        cell = row.cell(self.file_column)
        return bool(self._index.find(cell)) or (_has_suffix(cell) and sum(map(bool, row.cells)) > 1)

    def _is_entry(self, row: Row) -> bool:
        """Return whether `row` is data, and not a note or a total below the table."""
        name = row.cell(self.file_column).casefold()
        is_filled = name not in ("", "total", "sum") and sum(map(bool, row.cells)) > 1
        return is_filled or self._names_picture(row)

    def _fit_as_header(self, row: Row) -> tuple[bool, int, bool]:
        """Return a sort key that is highest for the row that looks most like the header."""
        names = [_plain(cell) for cell in row.cells]
        filled = sum(map(bool, row.cells))
        labelled = filled > 1 and any(name in _LABEL_HEADINGS for name in names)
        return labelled, filled, bool(_FILE_HEADING.search(_plain(row.cell(self.file_column))))

    def picture(self, row: Row, split: str | None = None) -> Path:
        """Return the path of the image that `row` names, or raise if several files match.

        If none does, the path is returned anyway, and is later reported as an unreadable image.
        """
        cell = row.cell(self.file_column)
        found = self._index.find(cell, split)
        if len(found) > 1:
            raise InputError(
                f"{self.path}:{row.line}: {cell!r} could be {found[0]} or {found[1]}. "
                "Write its folder and its extension too."
            )
        return found[0] if found else self._index.root / cell.replace("\\", "/")

    def other_columns(self) -> list[int]:
        """Return the indices of the non-empty columns other than the image and split columns."""
        used = {column for row in self.rows for column, cell in enumerate(row.cells) if cell}
        return sorted(used - {self.file_column, self._split_column()})

    def _column(self, *names: str) -> int | None:
        """Return the index of the column with the first of the headings `names` that exists."""
        headings = [_plain(heading) for heading in self.headings]
        columns = (headings.index(name) for name in names if name in headings)
        return next((column for column in columns if column != self.file_column), None)

    def _split_column(self) -> int | None:
        column = self._column(*_SPLIT_HEADINGS)
        cells = {row.cell(column) for row in self.rows} if column is not None else set()
        return column if any(self._split_in(cell) for cell in cells) else None

    def _split_in(self, cell: str) -> str | None:
        if self._column("isvalid") is not None and cell.casefold() in _FLAGS:  # as fastai writes it
            return "val" if _FLAGS[cell.casefold()] else "train"
        return split_in(cell)

    def read(
        self, split: str, settings: ClassifySettings
    ) -> dict[str, list[tuple[Row, Path, list[str]]]]:
        """Return (row, image file, labels) for every row, grouped by split.

        A row belongs to `split` unless the table has a column that gives its split.
        """
        labels, split_column = self._labels(settings), self._split_column()
        entries = defaultdict(list)
        for row, row_labels in zip(self.rows, labels, strict=True):
            where = split if split_column is None else self._split_in(row.cell(split_column))
            if where is None or not all(map(is_printable, row_labels)):
                fault = (
                    "a label has a line break, a tab or another control character"
                    if where
                    else "its split is not train, val or test"
                )
                raise InputError(f"{self.path}:{row.line}: {fault}. Correct the row.")
            entries[where].append((row, self.picture(row, where), row_labels))
        return entries

    def _labels(self, settings: ClassifySettings) -> list[list[str]]:
        columns = self._label_columns(settings.label_column)
        if len(columns) > 1:
            for row in self.rows:
                if any(
                    _without_zero_decimals(row.cell(column)).casefold() not in _FLAGS
                    for column in columns
                ):
                    raise InputError(
                        f"{self.path}:{row.line}: the columns of several labels must hold 0 or 1."
                    )
            return [
                [
                    self.headings[c]
                    for c in columns
                    if _FLAGS[_without_zero_decimals(row.cell(c)).casefold()]
                ]
                for row in self.rows
            ]
        (column,) = columns
        width = len(self.headings) or min(len(row.cells) for row in self.rows)
        if wide := next((row for row in self.rows if any(row.cells[width:])), None):
            raise InputError(
                f"{self.path}:{wide.line}: the row has more cells than the table has columns. "
                'Put several labels in one cell, as in "cat;dog", with the quotes.'
            )
        cells = [_NO_VALUE.sub("", row.cell(column)) for row in self.rows]
        separator = self._separator(set(cells), column, settings)
        parts = (cell.split(separator) if separator else [cell] for cell in cells)
        return [
            [_without_zero_decimals(part.strip()) for part in names if part.strip()]
            for names in parts
        ]

    def _label_columns(self, chosen: str | list[str] | None) -> list[int]:
        if chosen:
            columns = []
            for name in [chosen] if isinstance(chosen, str) else chosen:
                if (column := self._column(_plain(name))) is None:
                    raise InputError(
                        f"label_column: {self.path} has no column {name!r}."
                        f"{did_you_mean(name, self.headings)} It has: {some(self.headings)}."
                    )
                columns.append(column)
            return columns
        others = self.other_columns()
        if (column := self._column(*_LABEL_HEADINGS)) is not None:
            return [column]
        named = [c for c in others if c < len(self.headings) and self.headings[c]]
        flags = [
            column
            for column in named
            if all(
                _without_zero_decimals(row.cell(column)).casefold() in _FLAGS for row in self.rows
            )
        ]
        if len(named or others) == 1 or (flags and flags == named):
            return named or others
        raise InputError(
            f"which column of {self.path} holds the labels? Give it the heading 'label', or name "
            "it with label_column=NAME. Columns of only 0 and 1 are named as label_column=[A,B]. "
            f"The headings are: {some(self.headings) or 'none'}."
        )

    def _separator(self, cells: set[str], column: int, settings: ClassifySettings) -> str | None:
        """Return the separator between labels in a cell, or None if no cell has several."""
        if settings.multi_label is False or settings.label_separator:
            return settings.label_separator
        is_plural = column == self._column(*_PLURAL_HEADINGS)
        is_tags = column == self._column("tags", "genres")
        for separator in "|;, ":
            parts = [{part.strip() for part in c.split(separator)} for c in cells if separator in c]
            # "tench, Tinca tinca" and "ankle boot" are one label each: their parts never recur.
            recurring = [pieces for pieces in parts if pieces <= cells]
            shared = any(
                n > 1 for n in Counter(part for pieces in parts for part in pieces).values()
            )
            is_headed_so = is_plural if separator == "," else is_tags
            if parts and (separator in "|;" or recurring or (shared and is_headed_so)):
                return separator
            if parts and settings.multi_label and (separator == "," or shared):
                return separator
        return None


def _without_zero_decimals(cell: str) -> str:
    """Turn "3.0" into "3", since some programs save a column of integers as floats."""
    return re.sub(r"^(\d+)[.,]0+$", r"\1", cell)


def read_tables(
    tables: Sequence[tuple[LabelTable, str]], settings: ClassifySettings
) -> tuple[dict[str, Labelled], bool]:
    """Return each split's labelled images, and whether the data is multi-label.

    Each table comes with the split to which its rows belong by default.
    """
    entries = [
        (table.path, split, *entry)
        for table, default_split in tables
        for split, rows in table.read(default_split, settings).items()
        for entry in rows
    ]
    spellings = Counter(label for *_, labels in entries for label in labels)
    usual = {label.casefold(): label for label, _ in reversed(spellings.most_common())}
    if respelt := [label for label in spellings if usual[label.casefold()] != label]:
        logger.warning(
            "These labels count as their usual spelling, in another case: %s.", some(respelt)
        )

    splits: dict[str, Labelled] = defaultdict(dict)
    repeats = []
    for table, split, row, picture, labels in entries:
        known = splits[split].get(picture, ())
        both = tuple(dict.fromkeys([*known, *(usual[label.casefold()] for label in labels)]))
        if known and both != known:
            repeats.append(f"{table}:{row.line}: {picture.name} already has the label {known[0]!r}")
        splits[split][picture] = both
    several = [
        names for labelled in splits.values() for names in labelled.values() if len(names) > 1
    ]
    if settings.multi_label is False and several:
        raise InputError(f"multi_label is false, but a picture has the labels {some(several[0])}.")
    if settings.multi_label is None and 0 < len(repeats) < max(0.1 * len(entries), 2):
        raise InputError(
            f"{repeats[0]}. Correct the row or, if pictures have several, set multi_label=true."
        )
    multi_label = bool(settings.multi_label or several)

    for split, labelled in list(splits.items()):
        blank = [picture for picture, labels in labelled.items() if not labels]
        if len(blank) == len(labelled):
            del splits[split]
        elif blank and not multi_label:
            logger.warning(
                "%d pictures have no label and are left out, such as %s.", len(blank), blank[0]
            )
            splits[split] = {picture: labels for picture, labels in labelled.items() if labels}
    return dict(splits), multi_label


def labels_of_flat_folder(
    pictures: Sequence[Path], candidates: Iterable[Path], classes: Sequence[str], root: Path
) -> Labelled:
    """Label images that have no class folders, from the first of `candidates` that can.

    This reads ImageNet's `LOC_val_solution.csv`, Caffe's `val.txt`, Tiny ImageNet's
    `val_annotations.txt`, and a list with one class per line in the order of the images.
    """
    index, known = PictureIndex(root, pictures), {name.casefold(): name for name in classes}
    for path in candidates:
        lines = [
            tidy(line).casefold() for line in read_raw_lines(path, most=MAX_ROWS) if tidy(line)
        ]
        if len(lines) == len(pictures) and set(lines) <= known.keys() and split_in(path.stem):
            logger.info("%s gives the labels of the pictures in %s, in order.", path, root)
            return {picture: (known[line],) for picture, line in zip(pictures, lines, strict=True)}
        table = LabelTable(path, index, DELIMITERS + " ")
        rows = [row for row in table.rows if index.find(row.cell(table.file_column))]
        for column in table.other_columns():
            cells = [row.cell(column).casefold() for row in rows]
            names = [known.get(cell) or known.get((cell.split() or [""])[0]) for cell in cells]
            numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9]
            if not all(names) and len(numbers) == len(cells) and max(numbers) < len(classes):
                logger.info("The numbers in %s count the sorted classes, from 0.", path)
                names = [classes[number] for number in numbers]
            if all(names):
                logger.info("%s gives the labels of %d pictures in %s.", path, len(rows), root)
                return {
                    table.picture(row): (str(name),) for row, name in zip(rows, names, strict=True)
                }
            if any(names):
                row = rows[names.index(None)]
                raise InputError(
                    f"{path}:{row.line}: {row.cell(column)!r} is no class of the training pictures."
                )
    return {}
