"""The splits that tables and lists give the pictures, and those that their folders give."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Container, Sequence
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable
from truestep.recipes.classify.source import PICTURE_FOLDERS, ClassifySource, Labelled
from truestep.recipes.classify.table_search import labels_key
from truestep.recipes.common.folders import SPLITS, list_images, split_in
from truestep.recipes.common.text import tidy

logger = logging.getLogger("truestep")

_UNREAD = "unread"
"""The split of a folder in whose place `train_split` or `val_split` names another."""

Members = dict[str, dict[Path, None]]
"""The pictures of each split, in order."""


class Folders(NamedTuple):
    """The split and the class that the folders give each picture. Either may be empty."""

    splits: dict[Path, str]
    classes: dict[Path, str]


def read_folder_names(source: ClassifySource, tables: Sequence[LabelTable]) -> Folders:
    """Return what the folders say of the existing pictures that `tables` name.

    The first level at which these pictures' folders differ has the splits, if all its names mention
    a split. The first other such level has the classes.
    """
    depth = len(source.tree.root.parts)
    parts = {e.picture: e.picture.parts[depth:-1] for t in tables for e in t.entries if e.exists}
    folders, found = set(parts.values()), Folders({}, {})
    for level in range(max(map(len, folders), default=0)):
        names = {own: tidy("".join(own[level : level + 1])) for own in folders}
        splits = {
            own: "train" if name.lower() in ("", *PICTURE_FOLDERS) else split_in(name) or ""
            for own, name in names.items()
        }
        if not all(splits.values()) and len(set(names.values())) > 1:
            found.classes.update({path: names[own] for path, own in parts.items() if names[own]})
            break
        if len(set(splits.values())) > 1 and not found.splits:
            found.splits.update({path: splits[own] for path, own in parts.items()})
    if source.settings.train_split == ".":
        found.splits.clear()
    for split in ("train", "val"):
        if (folder := source.named_folder(split)) and folder != source.root:
            others = [path for path, own in found.splits.items() if own == split]
            found.splits.update(dict.fromkeys(others, _UNREAD))
            found.splits.update(dict.fromkeys(list_images(folder, tree=source.tree), split))
    return found


def read_members(
    source: ClassifySource, tables: Sequence[LabelTable], by_folder: dict[Path, str]
) -> Members:
    """Return each split's pictures. One that no table assigns goes by its folder, or to training.

    It is left out if a table has listed that split.
    """
    members = listed_members(source, tables)
    listed, claimed = set(members), set[Path]().union(*members.values())
    if not source.settings.labels:
        repair = "To go by the tables alone, set train_split=. (with the dot)."
        check_folders(source, tables, by_folder, repair, ("train",))
    for table in tables:
        for entry in table.entries:
            split = by_folder.get(entry.picture, "train")
            is_free = entry.picture not in claimed or source.settings.train_on_scored
            if entry.split is None and split not in listed and is_free:
                members.setdefault(split, {})[entry.picture] = None
    members.pop(_UNREAD, None)
    return without_scored(source, members)


def check_folders(
    source: ClassifySource,
    tables: Sequence[LabelTable],
    by_folder: dict[Path, str],
    repair: str,
    splits: Sequence[str] = SPLITS,
) -> None:
    """Stop at a row of one of `splits` that is for training if its folder is not, or vice versa."""
    for table in tables:
        for _, picture, split, _ in table.entries:
            if split in splits and (by_folder.get(picture, split) == "train") != (split == "train"):
                says = f"puts {source.tree.name_of(picture)} in {split}, unlike its folder's name"
                source.tree.conflict([table.path], says, repair)
                break


def check_split_columns(
    source: ClassifySource, tables: Sequence[LabelTable], train: Container[Path]
) -> None:
    """Stop at an unread column that puts one of the pictures `train` in val or test."""
    chosen = source.settings.split_column
    if chosen and all(table.split_column is None for table in tables):
        raise InputError(f"split_column: no table in {source.path} has the column {chosen!r}.")
    for table in tables if chosen is None else ():
        for column in filter(table.holds_splits, table.other_columns):
            splits = table.splits_in(column)
            scored = (e for e, split in zip(table.entries, splits, strict=True) if split != "train")
            if "train" in splits and any(entry.picture in train for entry in scored):
                key = shlex.quote(f"split_column={table.heading(column) or column + 1}")
                source.tree.disagree(
                    f"{table.path} has splits in its column {column + 1}, which would be pooled.",
                    f"To split by it, set {key}. To pool them, set split_column=false.",
                )


def listed_members(source: ClassifySource, tables: Sequence[LabelTable]) -> Members:
    """Return the pictures that `tables` put in each split.

    Two tables for one split must name the same pictures, or be for different folders.
    """
    members: dict[str | None, dict[Path, None]] = defaultdict(dict)
    firsts: dict[tuple[str | None, Path], LabelTable] = {}
    for table in sorted(tables, key=lambda table: table.is_trainval):
        parts: dict[str | None, dict[Path, None]] = defaultdict(dict)
        for entry in table.entries:
            parts[entry.split][entry.picture] = None
        for split, pictures in parts.items():
            earlier = members[split]
            first = firsts.setdefault((split, table.path.parent), table)
            if table.is_trainval and earlier:
                continue
            is_new = first is table and earlier.keys().isdisjoint(pictures)
            if is_new or earlier.keys() == pictures.keys():
                earlier.update(pictures)
            else:
                other = next(own for (of, _), own in firsts.items() if of == split)
                first_of_each = {own.split: own for own in reversed(tables)}
                example = [own for own in tables if own is first_of_each[own.split]]
                source.tree.conflict(
                    [table.path],
                    f"names other pictures than {other.path.name}, but the data can't have "
                    "several tables for one split",
                    f"Name the tables to use, as in {labels_key(source, example)}.",
                )
    return {split: pictures for split, pictures in members.items() if split}


def without_scored(source: ClassifySource, members: Members) -> Members:
    """Return `members` without the training pictures that are also in another split."""
    held = set[Path]().union(*(members.get(split, ()) for split in SPLITS[1:]))
    if not (twice := held.intersection(members.get("train", ()))):
        return members
    if source.settings.train_on_scored:
        logger.warning("%d training pictures are scored too, such as %s.", len(twice), min(twice))
        return members
    if len(twice) == len(members["train"]):
        raise InputError(
            "the tables list every training picture for validation or the test too. Correct them, "
            "or set train_on_scored=true."
        )
    logger.warning(
        "%d pictures are listed for training and also for scoring, such as %s. They are left out "
        "of training (see train_on_scored).",
        *(len(twice), min(twice)),
    )
    return members | {"train": {path: None for path in members["train"] if path not in twice}}


def with_training(source: ClassifySource, splits: dict[str, Labelled]) -> dict[str, Labelled]:
    """Return `splits` with a "train" split, which is the only split if the data has just one."""
    if "train" in splits:
        is_unwanted = source.settings.val_split is False and source.training
        return {"train": splits["train"]} if is_unwanted else splits
    if len(splits) == 1 or not source.training:
        return {"train": splits.get("val") or splits["test"]}
    source.tree.disagree(
        f"{source.root} has labels for a val and a test split, but none for training.",
        "Add them, or name the table to train on with labels=NAME.",
    )
    return {"train": splits["test"], "val": splits["val"]}
