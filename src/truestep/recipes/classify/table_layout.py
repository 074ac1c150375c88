"""Reading data whose labels and splits come from tables or lists."""

from collections.abc import Callable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import Columns, LabelTable, one_to_one, read_labels
from truestep.recipes.classify.source import ClassifySource, Labelled, Listing
from truestep.recipes.classify.table_search import labels_key
from truestep.recipes.classify.table_splits import (
    Members,
    check_split_columns,
    read_folder_names,
    read_members,
    with_training,
)
from truestep.recipes.common.folders import is_printable, split_in, split_named
from truestep.recipes.common.tables import flag
from truestep.recipes.common.text import read_names, some

_BINARY = frozenset({"0", "1"})
_HIDDEN = ("-1",)


def read_tables(source: ClassifySource, tables: Sequence[LabelTable]) -> Listing:
    """Read the labels and splits from `tables`. The pictures' folders give what those don't."""
    tables = sorted(tables, key=lambda table: not _is_for_training(source, table))
    columns = _label_columns(source, tables)
    lists = [table for table in tables if table not in columns and table.gives_splits]
    used = [*columns, *lists] or tables
    _check_file_column(source, used)
    folders = read_folder_names(source, used)
    members = read_members(source, used, folders.splits)
    check_split_columns(source, tables, members.get("train", ()))
    if columns:
        labels = _joined(source, read_labels(source, columns))
    else:
        labels = _folder_labels(source, tables, folders.classes)
    for table in lists:
        if table.split != "test" and not any(entry.picture in labels for entry in table.entries):
            if table.other_columns:
                source.tree.disagree(str(table.unclear_labels(source.settings.label_column)), "")
            elif table.split == "train" and source.training:
                source.tree.disagree(f"no table has labels for {table.path}.", "Add them to it.")

    multi_label = _is_multi_label(source, labels)
    if not (splits := _labelled(source, members, labels, multi_label)):
        raise InputError(f"no row of {used[0].path} has a label. Check label_column.")
    splits = with_training(source, splits)
    tree, read = source.tree, set[Path]().union(*splits.values())
    unread = [path for path in source.all_pictures if path not in read]
    folders_of = (tree.name_of(path).split("/")[:-1] for path in unread)
    if "val" not in members and any("val" in map(split_named, own) for own in folders_of):
        source.leave_out_split("val")
    tree.read("labels", [table.path for table in columns])
    tree.read("lists", [table.path for table in used if table not in columns])
    tree.pass_over(sorted(table.path for table in {*tables} - {*used}), "no labels")
    tree.pass_over(unread, "in no split with labels")
    classes = _name_classes(source, used[0], splits, folders.classes)
    return Listing(classes, splits, multi_label)


def _is_for_training(source: ClassifySource, table: LabelTable) -> bool:
    """Return whether the name of `table` or of its folder mentions the training split."""
    return (table.split or split_in(source.tree.name_of(table.path.parent))) == "train"


def _check_file_column(source: ClassifySource, tables: Sequence[LabelTable]) -> None:
    chosen = source.settings.file_column
    if chosen and not any(table.heading(table.file_column) == chosen for table in tables):
        raise InputError(
            f"file_column: {tables[0].path} has no column {chosen!r} that names pictures. It has: "
            f"{some(tables[0].headings) or 'no header'}."
        )
    for table in tables:
        if (rival := table.rival_column()) is not None:
            source.tree.disagree(
                f"the columns {table.file_column + 1} and {rival + 1} of {table.path} both name "
                "pictures.",
                "Give the heading of those to train on, as file_column=NAME.",
            )


def _label_columns(source: ClassifySource, tables: Sequence[LabelTable]) -> Columns:
    """Return the columns of labels of those `tables` that have some.

    Unless the setting `labels` names the tables, the first table sets the pattern for the others.
    """
    chosen, found = source.settings.label_column, dict[LabelTable, list[int]]()
    for table in tables:
        columns = [1] if _is_oxford_pets(table) and not chosen else table.label_columns(chosen)
        if len(columns) > 1 and not chosen and source.known and source.known <= _BINARY:
            columns = table.headed_labels or columns  # The run began with one of the columns.
        if found and table.headings and not source.settings.labels:
            columns = _as_in(*next(iter(found.items())), table, columns)
        if columns:
            found[table] = columns
    return found


def _as_in(
    first: LabelTable, first_columns: list[int], table: LabelTable, columns: list[int]
) -> list[int]:
    """Return the label `columns` of `table`, corrected by what the `first` table's are called."""
    same = table.label_columns([first.heading(column) for column in first_columns])
    if len(first_columns) > 1:  # ISIC's test table adds two columns of weights to the flags.
        covers = all(any(flag(row.cell(column)) for column in same) for row in table.rows)
        return same if covers else columns
    # Kaggle's test table keeps the training table's features, and lacks its labels.
    has_features = any(first.column(table.heading(column)) is not None for column in columns)
    return [] if has_features and not same else columns


def _is_oxford_pets(table: LabelTable) -> bool:
    """Return whether a list has the numbers of the class, species and breed after each name."""
    is_placed = table.path.parent.name == "annotations" and table.path.suffix == ".txt"
    return is_placed and table.other_columns == [1, 2, 3]


def _joined(source: ClassifySource, by_table: dict[LabelTable, Labelled]) -> Labelled:
    """Return the labels from all tables, which must agree."""
    labels: Labelled = {}
    for table, own in by_table.items():
        again = (path for path, names in own.items() if names and labels.get(path))
        if picture := next((path for path in again if {*own[path]} != {*labels[path]}), None):
            other = next(other for other in by_table if by_table[other].get(picture))
            source.tree.conflict(
                [table.path],
                f"gives {picture.name} the label {some(own[picture])}, but {other.path.name} gives "
                f"it {some(labels[picture])}",
                f"To use it alone, set {labels_key(source, [table])}.",
            )
        labels |= {picture: names for picture, names in own.items() if not labels.get(picture)}
    return labels


def _folder_labels(
    source: ClassifySource, tables: Sequence[LabelTable], folders: dict[Path, str]
) -> Labelled:
    """Return the labels of pictures whose lists have none, as in Food-101: their folders' names."""
    if unclear := [table for table in tables if table.other_columns]:
        raise unclear[0].unclear_labels(source.settings.label_column)
    if not folders or not all(map(is_printable, set(folders.values()))):
        raise InputError(
            f"{tables[0].path} is a list of pictures without labels, and they are not in a folder "
            "for each class. Write each picture's label after its name."
        )
    names = source.class_names(folders.values())
    return {picture: (names[folder],) for picture, folder in folders.items()}


def _is_multi_label(source: ClassifySource, labels: Labelled) -> bool:
    several = next((names for names in labels.values() if len(names) > 1), None)
    if several and source.settings.multi_label is False:
        raise InputError(f"multi_label is false, but a picture has the labels {some(several)}.")
    return bool(several or source.settings.multi_label)


def _labelled(
    source: ClassifySource, members: Members, labels: Labelled, multi_label: bool
) -> dict[str, Labelled]:
    """Return each split's pictures that have labels. In multi-label data a blank row counts.

    A scored split in which every label is -1 has none, unless that is a class.
    """
    trained = {labels.get(picture) for picture in members.get("train", ())}
    hidden = () if _HIDDEN in trained or _HIDDEN[0] in source.known else _HIDDEN
    splits = {}
    for split, pictures in members.items():
        own = {p: labels[p] for p in pictures if p in labels and (labels[p] or multi_label)}
        if set(own.values()) <= {(), hidden}:
            source.leave_out_split(split)
            continue
        repair = "To train on them as none of the classes, set multi_label=true. "
        blank = [picture for picture in pictures if picture not in own]
        source.leave_out(blank, len(pictures), repair * any(p in labels for p in blank))
        splits[split] = own
    return splits


def _name_classes(
    source: ClassifySource, table: LabelTable, splits: dict[str, Labelled], folders: dict[Path, str]
) -> list[str]:
    """Return the sorted classes, and in `splits` replace numbers by names where those are known.

    Labels that are all numbers take their names from a `classes.txt`, or in a list from the
    pictures' folders. Otherwise they are sorted numerically.
    """
    tree = source.tree
    found = {label for own in splits.values() for labels in own.values() for label in labels}
    if not all(label.isdecimal() and len(label) < 10 for label in found):
        return sorted(found)

    def names_by(name_of: Callable[[Path], str]) -> dict[str, str] | None:
        pairs = (pair for own in splits.values() for pair in own.items())
        names = one_to_one((n, name_of(picture)) for picture, labels in pairs for n in labels)
        return names if names and all(map(is_printable, names.values())) else None

    places = (table.path.parent, source.root, tree.root)
    names = None
    if file := next(filter(None, (tree.child(place, "classes.txt") for place in places)), None):
        classes = read_names(file)
        if (highest := max(map(int, found))) >= len(classes):
            raise InputError(
                f"the labels go up to {highest}, but {file} names {len(classes)} classes, "
                "which count from 0. Add the missing names."
            )
        names = {number: classes[int(number)] for number in found}
        tree.read("class names", [file])
    else:
        if _is_oxford_pets(table):
            names = names_by(lambda picture: picture.stem.rpartition("_")[0])
        elif table.path.suffix.lower() == ".txt" and not found <= source.known:
            names = names_by(lambda picture: folders.get(picture, ""))
        classes = sorted(names.values()) if names else sorted(sorted(found), key=int)
    if names:
        for own in splits.values():
            own |= {path: tuple(names[n] for n in labels) for path, labels in own.items()}
    return classes
