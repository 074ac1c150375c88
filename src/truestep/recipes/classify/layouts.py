"""Recognising how a folder of classification data is laid out."""

import logging
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.label_tables import (
    Labelled,
    LabelTable,
    PictureIndex,
    labels_of_flat_folder,
    read_tables,
)
from truestep.recipes.classify.packed import packed_files
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.folders import (
    child,
    class_folders,
    find_splits,
    list_images,
    split_in,
    subfolders,
    visible_entries,
)
from truestep.recipes.common.text import read_names, some

logger = logging.getLogger("truestep")

_TABLE_SUFFIXES = (".csv", ".tsv")


@dataclass
class Listing:
    """A data set's classes, and each split's labelled image files. Only "train" always exists."""

    classes: list[str]
    splits: dict[str, Labelled]
    multi_label: bool = False


def unwrapped(root: Path) -> Path:
    """Return the only subfolder of `root` if that holds the data, and otherwise `root`.

    Unpacking an archive often adds such a folder.
    """
    folders = subfolders(root)
    is_held = find_splits(root, loosely=False).keys() - {"train"}
    if len(folders) == 1 and not packed_files(root) and not is_held:
        inner = folders[0]
        if packed_files(inner) or subfolders(inner) or _tables_in(inner):
            return inner
    return root


def split_folders(root: Path, settings: ClassifySettings, *, training: bool) -> dict[str, Path]:
    """Return the folder of each split. Data without splits is all "train"."""
    names = [folder.name for folder in subfolders(root)]
    chosen = {"train": settings.train_split, "val": settings.val_split}
    for split, name in chosen.items():
        if isinstance(name, str) and not (root / name).is_dir():
            hint = did_you_mean(name, names)
            raise InputError(f"{split}_split={name}: {root} has no such folder.{hint}")
    usual = find_splits(root, loosely=False)
    # "bullet train" or "test tube" is a class, unless it holds classes or stands beside splits.
    loose = find_splits(root, loosely=True)
    is_split = "train" in loose and not _is_flat(loose["train"])
    found = loose if is_split and (len(loose) > 1 or "train" in usual) else dict(usual)
    if not settings.train_split and len(usual) == 1 < len(names) and _is_flat(*usual.values()):
        found = {}  # "train" or "test" is the name of a class here
    found |= {split: root / name for split, name in chosen.items() if isinstance(name, str)}
    if settings.val_split is False and training and "train" in found:
        found = {"train": found["train"]}

    if found and "train" not in found:
        held = found.get("val") or found["test"]
        if not training:
            return {"train": held}
        raise InputError(
            f"{root} has a folder {held.name!r} but none called 'train'. Rename the folder of "
            "training pictures, or name it with train_split=NAME."
        )
    if not found:
        _refuse_splits_as_classes(root)
    if found.get("train") == root:
        return {"train": root}
    return {split: _skip_repeated_name(folder) for split, folder in found.items()} or {
        "train": root
    }


def _is_flat(folder: Path) -> bool:
    """Return whether `folder` has neither subfolders nor packed data files."""
    return not subfolders(folder) and not packed_files(folder)


def _skip_repeated_name(folder: Path) -> Path:
    """Return `x/x` if that is the only subfolder of `x`, as an unpacked archive often leaves.

    Otherwise return `folder`.
    """
    inner = subfolders(folder)
    return inner[0] if [sub.name for sub in inner] == [folder.name] else folder


def _refuse_splits_as_classes(root: Path) -> None:
    folders = subfolders(root)
    inside = [{inner.name.casefold() for inner in subfolders(folder)} for folder in folders]
    have_same_classes = len(folders) > 1 and len(set.intersection(*inside)) > 1
    are_named_so = len(folders) > 1 and all(split_in(folder.name) for folder in folders)
    if have_same_classes or are_named_so:
        raise InputError(
            f"the folders in {root} look like splits, not classes: "
            f"{some([folder.name for folder in folders])}. Name them with train_split=NAME and "
            "val_split=NAME, or add a table of labels. If they are classes, set train_split=."
        )


def read_folders(
    root: Path, folders: dict[str, Path], settings: ClassifySettings, removed: Sequence[Path]
) -> Listing:
    """List the images in data with one folder per class. `folders` has each split's folder.

    The test split is read only if it will be scored, or must serve for validation.
    """
    train = class_folders(folders["train"], removed=removed)
    listing = Listing(list(train), {"train": _by_picture(train)})
    for split in ("val", "test"):
        needed = split == "val" or "val" not in listing.splits or settings.score_on == "test"
        if not (needed and (folder := folders.get(split))):
            continue
        spelling = {name.casefold(): name for name in train} | {name: name for name in train}
        names = [inner.name.casefold() for inner in subfolders(folder)]
        if len(names) < 2 and not spelling.keys() & names:
            labelled = _read_flat(root, folder, split, listing.classes)
        else:
            found = class_folders(folder, removed=removed)
            class_of = {name: spelling.get(name) or spelling.get(name.casefold()) for name in found}
            if extra := [name for name in found if class_of[name] is None]:
                raise InputError(
                    f"some classes have no training pictures. Only in {folder}: {some(extra)}. "
                    f"Give them folders in {folders['train']}, or remove them."
                )
            labelled = {path: (str(class_of[name]),) for name in found for path in found[name]}
        if labelled:
            listing.splits[split] = labelled
    return listing


def _by_picture(classes: dict[str, list[Path]]) -> Labelled:
    return {path: (name,) for name, paths in classes.items() for path in paths}


def _read_flat(root: Path, folder: Path, split: str, classes: list[str]) -> Labelled:
    """Label the images of a split that has no class folders, from a table in it or in `root`."""
    pictures = list_images(folder)
    suffixes = (*_TABLE_SUFFIXES, ".txt")
    candidates = [
        path
        for place in (folder, root)
        for path in _tables_in(place, suffixes)
        if split_in(path.stem) == split
        or (split_in(path.stem) is None and "label" in path.stem.lower())
    ]
    labelled = labels_of_flat_folder(pictures, candidates, classes, folder)
    if not labelled:
        logger.log(
            logging.WARNING if split == "val" else logging.INFO,
            "%s has no class folders, nor a %s.csv of files and labels, so it is left out.",
            *(folder, split),
        )
    elif unlabelled := len(pictures) - len(labelled):
        logger.warning("%d pictures in %s have no label and are left out.", unlabelled, folder)
    return labelled


def _tables_in(folder: Path, suffixes: Sequence[str] = _TABLE_SUFFIXES) -> list[Path]:
    paths = (Path(entry) for entry in visible_entries(folder) if entry.is_file())
    return [
        path
        for path in paths
        if path.suffix.lower() in suffixes
        and not re.search(r"submission|^~\$|^classes\.txt$", path.name, re.IGNORECASE)
    ]


def find_tables(root: Path, settings: ClassifySettings) -> list[Path]:
    """Return the table files that give the labels, or [] if folders or packed files give them."""
    if settings.labels is not None:
        if not (root / settings.labels).is_file():
            raise InputError(f"labels={settings.labels}: {root} has no such file.")
        return [root / settings.labels]
    tables = _tables_in(root)
    if not tables or packed_files(root):
        return []
    train = find_splits(root, loosely=True).get("train")
    folders = subfolders(_skip_repeated_name(train) if train else root)
    classes = (folder for folder in folders if not split_in(folder.name) and list_images(folder))
    if len(list(islice(classes, 2))) == 2:
        if unused := [table.name for table in tables if split_in(table.stem) in (None, "train")]:
            logger.info("Folders give the classes. To use a table, set labels=%s.", unused[0])
        return []
    return tables


def read_labelled(root: Path, paths: Sequence[Path], settings: ClassifySettings) -> Listing | None:
    """List the images under `root` with their labels from the tables `paths`.

    Return None if no table both names images and has labels.
    """
    pictures = list_images(root)
    index = PictureIndex(root, pictures)
    by_split: dict[str | None, list[LabelTable]] = defaultdict(list)
    for table in (LabelTable(path, index) for path in paths):
        if table.rows and table.other_columns():
            by_split[split_in(table.path.stem)].append(table)
        elif table.rows:
            logger.info("%s has no labels, so it is left out.", table.path)
    if not by_split:
        return None
    if len(by_split) == 1 or "train" not in by_split:
        by_split["train"] = by_split.pop(None if None in by_split else next(iter(by_split)))
    for tables in (tables for split, tables in by_split.items() if split and len(tables) > 1):
        names = [table.path.name for table in tables]
        raise InputError(f"{root} has several tables: {some(names)}. Choose one: labels={names[0]}")
    chosen = [(tables[0], split) for split, tables in by_split.items() if split]
    logger.info("The labels are from %s.", " and ".join(str(table.path) for table, _ in chosen))
    splits, multi_label = read_tables(chosen, settings)
    if not splits:
        raise InputError(f"no row of {chosen[0][0].path} has a label. Check label_column.")
    if "train" not in splits:
        splits = {"train": splits.get("val") or splits["test"]}
    if twice := splits["train"].keys() & {*splits.get("val", ()), *splits.get("test", ())}:
        logger.warning("%d training pictures are scored too, such as %s.", len(twice), min(twice))
    if unnamed := set(pictures).difference(*splits.values()):
        logger.info("%d pictures have no label in a table, such as %s.", len(unnamed), min(unnamed))
    return _with_class_names(root, splits, multi_label)


def _with_class_names(root: Path, splits: dict[str, Labelled], multi_label: bool) -> Listing:
    """Return the listing of `splits` with its sorted classes.

    If all labels are numbers, they are sorted numerically, or named by a `classes.txt` in `root`.
    """
    found = {
        label for labelled in splits.values() for labels in labelled.values() for label in labels
    }
    if not all(label.isdecimal() and len(label) < 10 for label in found):
        return Listing(sorted(found), splits, multi_label)
    if (listing := child(root, "classes.txt")) is None:
        return Listing(sorted(sorted(found), key=int), splits, multi_label)
    names = read_names(listing)
    if (highest := max(map(int, found))) >= len(names):
        raise InputError(
            f"the labels go up to {highest}, but {listing} names {len(names)} classes, "
            "which count from 0. Add the missing names."
        )
    for labelled in splits.values():
        labelled |= {
            path: tuple(names[int(n)] for n in labels) for path, labels in labelled.items()
        }
    return Listing(names, splits, multi_label)
