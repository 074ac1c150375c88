"""Labelled pictures in Parquet files, in tar shards, or in a data set on the Hub."""

from collections import Counter
from pathlib import Path
from typing import Any

from truestep.errors import InputError
from truestep.recipes.classify.packed import packed_files
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.classify.source import ClassifySource, Labelled, Listing
from truestep.recipes.classify.table_checks import other_label
from truestep.recipes.classify.table_search import (
    TABLES,
    open_tables,
    table_files,
)
from truestep.recipes.common.folders import is_printable
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.picture_tables import mentions_pictures
from truestep.recipes.common.shards.data import PICTURE_COLUMNS, ShardedData, find_shards, named
from truestep.recipes.common.tables import LABEL_HEADINGS
from truestep.recipes.common.text import MAX_NAMES, plain_spaces, read_names, some, tidy

_LABEL_COLUMNS = ("label", "labels", "cls", "class", "category", "target")
_NO_LABEL = -1
_MANY_CLASSES = 100

Labels = tuple[int | str, ...] | None
"""A row's labels as they are stored, or None if the row is unlabelled."""


def read_shards(source: ClassifySource) -> Listing | None:
    """Read a column of pictures and a column of labels from shards."""
    settings, tree = source.settings, source.tree
    if not settings.hub_name and (settings.labels or source.path != tree.root):
        return None  # A table is named.
    data = find_shards(source, is_other_data=lambda files: bool(packed_files(files)))
    if data is None:
        return None
    image = data.choose(
        "image_column", settings.image_column, data.columns.pictures, PICTURE_COLUMNS
    )
    names, stored = _read_labels(data, settings)
    are_numbers = all(isinstance(label, int) for row in set(stored["train"]) for label in row or ())
    may_list = are_numbers and not (names and settings.hub_name)
    if may_list and (listed := data.class_file("classes.txt")):
        if names and read_names(listed) != list(map(tidy, names)):
            tree.conflict([listed], f"names other classes than the shards' {some(names)}")
        names = names or read_names(listed)
    classes, name_of = _name_classes(source, data, names, stored)

    spellings = {}
    for split, rows in stored.items():
        labelled = (row for row in set(rows) if row is not None and name_of.keys() >= set(row))
        spellings[split] = {row: tuple(name_of[label] for label in row) for row in labelled}
        if not any(spellings[split].values()):
            if split == "train":
                raise InputError(f"no row of {data.shards(split)[0].path} has a label.")
            source.leave_out_split(split)
            data.leave_out(split, "no labels")

    data.plan_copy([image])
    splits = {}
    for split in data.splits:
        rows, spelt = stored[split], spellings[split]
        pairs = list(zip(data.pictures(split, image), rows, strict=True))
        splits[split] = {path: spelt[row] for path, row in pairs if row in spelt}
        source.leave_out([path for path, row in pairs if row not in spelt], len(rows))
    data.report()
    if paths := [] if settings.hub_name else tree.unmentioned(table_files(source)):
        places = data.rows_by_name(image).items()
        labels = {name: spellings[own].get(stored[own][n] or ()) for name, (own, n) in places}
        numbers = {str(number): name for number, name in name_of.items()} if names else None
        _check_tables(source, paths, {p: own for p, own in labels.items() if own}, numbers)
    several = any(len(labels) != 1 for split in splits.values() for labels in split.values())
    if several and settings.multi_label is False:
        raise InputError(
            f"multi_label=false, but some rows of {data.origin} have several labels or none."
        )
    return Listing(classes, splits, several)


def _check_tables(
    source: ClassifySource, paths: list[Path], labels: Labelled, numbers: dict[str, str] | None
) -> None:
    """Stop at a table beside the shards that gives a row other labels, or that can't be compared.

    `labels` has the labels by the rows' names, and `numbers` is as in `other_label`.
    """
    index, tree = PictureIndex(source.path, list(labels)), source.tree
    tables = {table.path: table for table in open_tables(source, paths, index=index)}
    for path in paths:
        if path not in tables:
            if path.suffix.lower() in TABLES and mentions_pictures(path, index):
                tree.conflict([path], "may hold labels, but its names are not those of the shards")
        elif entry := other_label(tables[path], labels, numbers):
            name = entry.row.cell(tables[path].file_column)
            tree.conflict(
                [path],
                f"does not give {name!r} the label that the shards give it, "
                f"{some(labels[entry.picture])} (line {entry.row.line})",
                "To train on the table's labels, save them in the shards.",
            )


def _read_labels(
    data: ShardedData, settings: ClassifySettings
) -> tuple[list[str] | None, dict[str, list[Labels]]]:
    """Return the class names, if the data gives them, and the labels of each split's rows."""
    columns, given = data.columns, settings.label_column
    if isinstance(given, list) and len(given) > 1:
        flags = [data.choose("label_column", name, columns.values, ()) for name in given]
        cells = {
            split: list(map(list, zip(*(data.values(split, f) for f in flags), strict=True)))
            for split in data.splits
        }
        if not _are_flags([cell for cell in cells["train"] if None not in cell]):
            raise InputError(f"the columns {', '.join(flags)} of {data.origin} must hold 0 or 1.")
        return flags, {split: list(map(_flagged, rows)) for split, rows in cells.items()}

    rarer = [*LABEL_HEADINGS, *(f"json.{name}" for name in _LABEL_COLUMNS)]
    usual = named(columns.values, _LABEL_COLUMNS) or list(columns.class_names) or rarer
    column = data.choose(
        "label_column",
        str(given[0] if isinstance(given, list) else given) if given else None,
        columns.values,
        [name.casefold() for name in usual],
    )
    names = columns.class_names.get(column)
    for split in data.splits:
        for shard in data.shards(split) if names else ():
            if shard.columns().class_names.get(column, names) != names:
                first = data.shards("train")[0].path
                raise InputError(
                    f"{shard.path} numbers the classes in {column!r} differently from {first}. "
                    "Save all files with the same ClassLabel."
                )
    cells = {split: data.values(split, column) for split in data.splits}
    if not names and _are_flags(cells["train"]):
        return None, {split: list(map(_flagged, rows)) for split, rows in cells.items()}
    where = f"the column {column!r} of {data.origin}"
    return names, {
        split: [_labels(cell, settings.label_separator, where) for cell in rows]
        for split, rows in cells.items()
    }


def _are_flags(cells: list[Any]) -> bool:
    """Return whether the cells are lists with a 0 or 1 for each class, rather than of classes."""
    lengths = {len(cell) if isinstance(cell, list) else 0 for cell in cells}
    is_even = len(lengths) == 1 and min(lengths) > 1
    return is_even and all(flag in (0, 1) for cell in cells for flag in cell)


def _flagged(cell: Any) -> Labels:
    if not isinstance(cell, list) or any(flag not in (0, 1) for flag in cell):
        return None
    return tuple(index for index, flag in enumerate(cell) if flag)


def _labels(cell: Any, separator: str | None, where: str) -> Labels:
    """Return the labels in a cell, which holds a label, a list of them, or nothing."""
    if isinstance(cell, str) and separator:
        cell = cell.split(separator)
    labels: list[int | str] = []
    for value in cell if isinstance(cell, list) else [cell]:
        if value is None or value != value or (isinstance(value, str) and not value.strip()):
            continue  # pandas writes a missing number as NaN, and the other numbers as floats.
        if isinstance(value, float) and not value.is_integer():
            raise InputError(f"{where} holds {value}, which is no class. Set label_column.")
        labels.append(tidy(str(value)) if isinstance(value, str | bool) else int(value))
    return tuple(dict.fromkeys(labels)) if labels or isinstance(cell, list) else None


def _name_classes(
    source: ClassifySource,
    data: ShardedData,
    names: list[str] | None,
    stored: dict[str, list[Labels]],
) -> tuple[list[str], dict[int | str, str]]:
    """Return the classes in order, and the class that each stored label stands for.

    -1 marks a row without a label, except in data whose two classes are -1 and 1.
    """
    uses = Counter(label for rows in stored.values() for row in rows for label in row or ())
    in_training = {label for row in set(stored["train"]) for label in row or ()}
    if names or in_training != {_NO_LABEL, 1}:
        del uses[_NO_LABEL]
    numbers = sorted(label for label in uses if isinstance(label, int))
    count = source.settings.num_classes
    name_of: dict[int | str, str]
    if names:
        if unknown := [label for label in uses if label not in range(len(names))]:
            raise InputError(
                f"{data.origin} has the label {unknown[0]!r}, but names only the classes 0 to "
                f"{len(names) - 1}."
            )
        spelt = [plain_spaces(tidy(name)) for name in names]
        repeats = Counter(spelt)  # ImageNet has a bird and a machine that are both called crane.
        name_of = {
            n: f"{name} ({n})" if repeats[name] > 1 else name for n, name in enumerate(spelt)
        }
        classes = list(name_of.values())
    elif len(numbers) == len(uses):
        fits = count and numbers and numbers[0] >= 0 and numbers[-1] < count
        name_of = {number: str(number) for number in (range(count) if count and fits else numbers)}
        classes = list(name_of.values())
    else:
        merged = source.class_names(map(str, uses.elements()))
        name_of = {label: merged[str(label)] for label in uses}
        classes = sorted(set(name_of.values()))
    is_guessed = not (names or count or source.settings.label_column) and source.training
    if len(classes) > (max(uses.total() // 2, _MANY_CLASSES) if is_guessed else MAX_NAMES):
        raise InputError(
            f"the labels of {data.origin} make {len(classes):,} classes, so they look like "
            "captions or ids. Set label_column."
        )
    if odd := [name for name in classes if not is_printable(name)]:
        raise InputError(f"{data.origin} has the class {odd[0]!r}, which is not a printable name.")
    return classes, name_of
