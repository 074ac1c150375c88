"""Comparing class folders with the tables and lists beside them."""

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from truestep.recipes.classify.label_tables import Entry, LabelTable
from truestep.recipes.classify.source import ClassifySource, Listing
from truestep.recipes.classify.table_labels import one_to_one
from truestep.recipes.classify.table_search import check_split_columns, labels_key, open_tables
from truestep.recipes.classify.table_splits import listed_members, without_scored
from truestep.recipes.common.tables import as_integer, flag

logger = logging.getLogger("truestep")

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
    classes = {path: name for own in listing.splits.values() for path, (name,) in own.items()}
    lists = [table for table in tables if table.gives_splits]
    for table in tables:
        if entry := _other_class(table, classes):
            alike = [other for other in tables if other.path.name == table.path.name]
            repair = labels_key(source, lists if table.gives_splits else alike)
            unclear = "" if table.label_columns() else " and label_column=NAME"
            source.tree.conflict(
                [table.path, *(other.path for other in alike if other is not table)],
                f"does not give {source.tree.name_of(entry.picture)} the class of its folder, "
                f"{classes[entry.picture]!r} (line {entry.row.line})",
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


def _other_class(table: LabelTable, classes: dict[Path, str]) -> Entry | None:
    """Return a row whose label is not its picture's class, or None if the table agrees.

    If no heading says which column has the labels, the table agrees if any column does, or if none
    could hold labels.
    """
    entries = [entry for entry in table.entries if entry.picture in classes]
    columns = table.label_columns()
    if len(columns) > 1:  # a column of flags for each class
        cells = [
            " ".join(table.heading(c) for c in columns if flag(e.row.cell(c))) for e in entries
        ]
        return _first_differing(entries, cells, classes)
    if not table.headed_labels:
        columns = [column for column in table.other_columns if not table.holds_splits(column)]
    found = None
    for column in columns:
        cells = [as_integer(entry.row.cell(column)) for entry in entries]
        if (differing := _first_differing(entries, cells, classes)) is None and any(cells):
            return None
        recurs = 1 < len(set(cells)) <= len(cells) * 0.75
        if table.headed_labels or (recurs and not _NO_LABELS.search(table.heading(column))):
            found = found or differing
    return found


def _first_differing(
    entries: Sequence[Entry], cells: Sequence[str], classes: dict[Path, str]
) -> Entry | None:
    """Return the first row whose cell has neither its class's name nor a number for that class."""
    pairs = [(cell, classes[entry.picture]) for entry, cell in zip(entries, cells, strict=True)]
    filled = {pair for pair in pairs if pair[0]}
    if all(cell.isdecimal() for cell, _ in filled) and one_to_one(filled):
        return None
    wrong = {(cell, name) for cell, name in filled if not _means(cell, name)}
    return next((entry for entry, pair in zip(entries, pairs, strict=True) if pair in wrong), None)


def _means(cell: str, name: str) -> bool:
    """Return whether `cell` is the class `name`, perhaps followed by boxes as in ImageNet's."""
    words, wanted = (re.findall(r"[^\W_]+", text.casefold()) for text in (cell, name))
    is_box = len(words) > len(wanted) + 3 and words[len(wanted)].isdecimal()
    return words[: len(wanted) if is_box else None] == wanted


def _split_by(source: ClassifySource, listing: Listing, lists: Sequence[LabelTable]) -> Listing:
    """Divide class folders as `lists` do. Without a list for training, the rest is for that."""
    labels, members = listing.splits["train"], listed_members(source, lists)
    listed = set[Path]().union(*members.values())
    members.setdefault("train", {path: None for path in labels if path not in listed})
    if missing := listed - labels.keys():
        logger.warning(
            "%d listed pictures are in no class folder, such as %s.", len(missing), min(missing)
        )
    splits = {
        split: {path: names for path, names in labels.items() if path in pictures}
        for split, pictures in without_scored(source, members).items()
    }
    splits = {split: pictures for split, pictures in splits.items() if pictures}
    if "train" not in splits:  # The lists name one split, which holds all the pictures.
        splits = {"train": splits.get("val") or splits["test"]}
    if source.settings.val_split is False and source.training:
        splits = {"train": splits["train"]}
    unread = labels.keys() - set[Path]().union(*splits.values())
    source.tree.pass_over(sorted(unread), "in no list that is read")
    return Listing(listing.classes, splits)


def _check_splits(source: ClassifySource, listing: Listing, lists: Sequence[LabelTable]) -> None:
    """Stop if `lists` have other training pictures than the folders."""
    train, tree = listing.splits["train"], source.tree
    held = set[Path]().union(*(own for split, own in listing.splits.items() if split != "train"))
    are_whole = {e.split == "train" for table in lists for e in table.entries} == {True, False}
    repair = f"To go by the lists, set {labels_key(source, lists)}." if are_whole else ""
    for table in lists:
        wrong = (e for e in table.entries if e.picture in (held if e.split == "train" else train))
        if not table.is_trainval and (entry := next(wrong, None)):
            says = f"puts {tree.name_of(entry.picture)} in {entry.split}, unlike its folder's name"
            tree.conflict([table.path], says, repair)
    listed = {e.picture: table for table in lists for e in table.entries if e.split == "train"}
    if listed and (unlisted := [path for path in train if path not in listed]):
        says = (
            f"leaves {len(unlisted):,} pictures out of train, such as {tree.name_of(unlisted[0])}"
        )
        tree.conflict([next(iter(listed.values())).path], says, repair)
