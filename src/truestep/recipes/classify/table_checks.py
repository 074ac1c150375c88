"""Comparing class folders and shards with the tables and lists beside them."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from truestep.recipes.classify.label_tables import LabelTable, one_to_one
from truestep.recipes.classify.source import ClassifySource, Labelled, Listing
from truestep.recipes.classify.table_search import labels_key, open_tables
from truestep.recipes.classify.table_splits import (
    check_folders,
    check_split_columns,
    listed_members,
    with_training,
    without_scored,
)
from truestep.recipes.common.picture_tables import Entry
from truestep.recipes.common.tables import as_integer, flag

_NO_LABELS = re.compile(
    "width|height|size|channels|licen[cs]e|caption|^(text|prompt|source|author|date|fold)$",
    re.IGNORECASE,
)
"""The headings of columns whose cells may recur as labels do, but that describe something else."""


def checked_against_tables(
    source: ClassifySource, listing: Listing, paths: Sequence[Path]
) -> Listing:
    """Return the listing of class folders, unless one of the tables `paths` contradicts it.

    If the folders give no splits, the tables may give them.
    """
    tables = open_tables(source, paths)
    check_split_columns(source, tables, listing.splits["train"])
    if not tables:
        return listing
    classes = {path: names for own in listing.splits.values() for path, names in own.items()}
    lists = [table for table in tables if table.gives_splits]
    for table in tables:
        if entry := other_label(table, classes):
            alike = [other for other in tables if other.path.name == table.path.name]
            repair = labels_key(source, lists if table.gives_splits else alike)
            unclear = "" if table.label_columns() else " and label_column=NAME"
            source.tree.conflict(
                [table.path, *(other.path for other in alike if other is not table)],
                f"does not give {source.tree.name_of(entry.picture)} the class of its folder, "
                f"{classes[entry.picture][0]!r} (line {entry.row.line})",
                f"To take the classes from the table, set {repair}{unclear}.",
            )

    lists = [table for table in lists if any(entry.picture in classes for entry in table.entries)]
    gives_held = any(entry.split != "train" for table in lists for entry in table.entries)
    if gives_held and len(listing.splits) == 1:
        listing = _split_by(source, listing, lists)
        source.tree.read("lists", [table.path for table in lists])
        tables = sorted({*tables} - {*lists}, key=lambda table: table.path)
    else:
        _check_splits(source, listing, lists)
    source.tree.pass_over([table.path for table in tables], "folders give the classes")
    return listing


def other_label(
    table: LabelTable, classes: Labelled, numbers: Mapping[str, str] | None = None
) -> Entry | None:
    """Return a row whose label is not its picture's in `classes`, or None if the table agrees.

    If no heading says which column has the labels, the table agrees if any column does, or if none
    could hold labels. `numbers` has the class of each number, if the data numbers its classes.
    """
    entries = [entry for entry in table.entries if entry.picture in classes]
    columns = table.label_columns()
    if len(columns) > 1:  # a column of flags for each class
        cells = [
            " ".join(table.heading(c) for c in columns if flag(e.row.cell(c))) for e in entries
        ]
        return _first_differing(entries, cells, classes, numbers or {})
    if not table.headed_labels:
        columns = [column for column in table.other_columns if not table.holds_splits(column)]
    found = None
    for column in columns:
        cells = [as_integer(entry.row.cell(column)) for entry in entries]
        if (differing := _first_differing(entries, cells, classes, numbers or {})) is None and any(
            cells
        ):
            return None
        recurs = 1 < len(set(cells)) <= len(cells) * 0.75
        if table.headed_labels or (recurs and not _NO_LABELS.search(table.heading(column))):
            found = found or differing
    return found


def _first_differing(
    entries: Sequence[Entry], cells: Sequence[str], classes: Labelled, numbers: Mapping[str, str]
) -> Entry | None:
    """Return the first row whose cell has neither its classes' names nor their numbers."""
    pairs = [(c, " ".join(classes[entry.picture])) for entry, c in zip(entries, cells, strict=True)]
    filled = {pair for pair in pairs if pair[0]}
    numeric = {all(map(str.isdecimal, side)) for side in zip(*filled, strict=True)}
    if len(numeric) == 2 and not numbers and one_to_one(filled):
        return None  # One side has names, and nothing says which numbers those have.
    wrong = {(cell, names) for cell, names in filled if not _means(cell, names, numbers)}
    return next((entry for entry, pair in zip(entries, pairs, strict=True) if pair in wrong), None)


def _means(cell: str, names: str, numbers: Mapping[str, str]) -> bool:
    """Return whether `cell` has the classes `names`, perhaps followed by boxes as in ImageNet's."""
    named = re.sub(r"\d+", lambda number: numbers.get(number[0], number[0]), cell)
    words, by_number, wanted = (re.findall(r"[^\W_]+", t.casefold()) for t in (cell, named, names))
    is_box = len(words) > len(wanted) + 3 and words[len(wanted)].isdecimal()
    return sorted(wanted) in (sorted(words[: len(wanted) if is_box else None]), sorted(by_number))


def _split_by(source: ClassifySource, listing: Listing, lists: Sequence[LabelTable]) -> Listing:
    """Divide class folders as `lists` do. Without a list for training, the rest is for that."""
    labels, members = listing.splits["train"], listed_members(source, lists)
    listed = set[Path]().union(*members.values())
    members.setdefault("train", {path: None for path in labels if path not in listed})
    splits = {}
    for split, pictures in without_scored(source, members).items():
        source.leave_out([path for path in pictures if path not in labels], len(pictures))
        if labelled := {path: names for path, names in labels.items() if path in pictures}:
            splits[split] = labelled
    splits = with_training(source, splits)
    unread = labels.keys() - set[Path]().union(*splits.values())
    source.tree.pass_over(sorted(unread), "in no list that is read")
    return Listing(listing.classes, splits)


def _check_splits(source: ClassifySource, listing: Listing, lists: Sequence[LabelTable]) -> None:
    """Stop if `lists` have other training pictures than the folders."""
    train, tree = listing.splits["train"], source.tree
    are_whole = {e.split == "train" for table in lists for e in table.entries} == {True, False}
    repair = f"To go by the lists, set {labels_key(source, lists)}." if are_whole else ""
    by_folder = {path: split for split, own in listing.splits.items() for path in own}
    check_folders(source, [table for table in lists if not table.is_trainval], by_folder, repair)
    listed = {e.picture: table for table in lists for e in table.entries if e.split == "train"}
    if listed and (unlisted := [path for path in train if path not in listed]):
        says = (
            f"leaves {len(unlisted):,} pictures out of train, such as {tree.name_of(unlisted[0])}"
        )
        tree.conflict([next(iter(listed.values())).path], says, repair)
