"""Reading data that has a folder for each class, and perhaps a folder for each split."""

import shlex
from collections.abc import Sequence
from itertools import islice
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.flat_splits import read_flat_split
from truestep.recipes.classify.packed import packed_files
from truestep.recipes.classify.source import PICTURE_FOLDERS, ClassifySource, Labelled, Listing
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.folders import class_folders, find_splits, list_images, split_in
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.picture_index import MASK_FOLDERS
from truestep.recipes.common.text import plain_spaces, some, tidy


def has_class_folders(source: ClassifySource, tables: Sequence[Path]) -> bool:
    """Return whether the training pictures lie in two or more folders that may be classes."""
    tree = source.tree
    root = tree.root if any(path.parent == tree.root for path in tables) else source.root
    train = find_splits(root, loosely=True, tree=tree).get("train")
    folders = tree.folders(_skip_repeated_name(tree, train) if train else root)
    if any(folder.name.lower() in PICTURE_FOLDERS for folder in folders):
        return False
    classes = (path for path in folders if not split_in(path.name) and source.pictures(path))
    return len(list(islice(classes, 2))) == 2


def split_folders(source: ClassifySource) -> dict[str, Path]:
    """Return the folder of each split. Data without splits is all "train"."""
    root, tree, settings = source.root, source.tree, source.settings
    chosen = {split: path for split in ("train", "val") if (path := source.named_folder(split))}
    usual = find_splits(root, loosely=False, tree=tree)
    # "bullet train" or "test tube" is a class, unless it holds classes or stands beside splits.
    loose = find_splits(root, loosely=True, tree=tree)
    is_split = "train" in loose and not _is_flat(tree, loose["train"])
    found = loose if is_split and (len(loose) > 1 or "train" in usual) else dict(usual)
    is_alone = not settings.train_split and len(usual) == 1 < len(tree.folders(root))
    if is_alone and _is_flat(tree, *usual.values()):
        found = {}  # "train" or "test" is the name of a class here
    found |= chosen
    if settings.val_split is False and source.training and "train" in found:
        found = {"train": found["train"]}

    if found and "train" not in found:
        held = found.get("val") or found["test"]
        if not source.training:
            return {"train": held}
        raise InputError(
            f"{root} has a folder {held.name!r} but none called 'train'. Rename the folder of "
            "training pictures, or name it with train_split=NAME."
        )
    if not found or found["train"] == root:
        return {"train": root}
    return {split: _skip_repeated_name(tree, folder) for split, folder in found.items()}


def _is_flat(tree: FileTree, folder: Path) -> bool:
    """Return whether `folder` has neither subfolders nor packed data files."""
    return not tree.folders(folder) and not packed_files(tree.files(folder))


def _skip_repeated_name(tree: FileTree, folder: Path) -> Path:
    """Return `x/x` if that is the only subfolder of `x`, as an unpacked archive often leaves.

    Otherwise return `folder`.
    """
    inner = tree.folders(folder)
    return inner[0] if [sub.name for sub in inner] == [folder.name] else folder


def read_class_folders(
    source: ClassifySource, tables: Sequence[Path]
) -> tuple[Listing, list[Path]]:
    """Return the listing of class folders, and those of `tables` that labelled a flat split.

    The test split is read only if it will be scored, or must serve for validation.
    """
    folders, tree = split_folders(source), source.tree
    _refuse_other_meanings(source, folders["train"])
    train = _read_classes(source, folders["train"])
    names = source.class_names(train)
    listing = Listing(list(dict.fromkeys(names[name] for name in train)), {})
    if len(listing.classes) < 2:
        raise InputError(
            f"{folders['train']} has only the class {listing.classes[0]!r}. Add at least one more "
            f"or, if the classes are inside that folder, give it as --data."
            f"{unread_format(tree, tree.root)}"
        )
    listing.splits["train"] = {path: (names[name],) for name in train for path in train[name]}
    used = []
    for split in ("val", "test"):
        if not (folder := folders.get(split)):
            continue
        if split == "test" and "val" in listing.splits and source.settings.score_on != "test":
            tree.pass_over(tree.below(folder), "read with score_on=test")
            continue
        labelled = _read_held(source, folder, listing.classes, folders["train"])
        if labelled is None:
            labelled, table = read_flat_split(source, folder, split, listing, tables)
            used += [table] if table else []
        if labelled:
            listing.splits[split] = labelled
    _check_other_splits(source, folders, listing)
    return listing, used


def _read_classes(source: ClassifySource, folder: Path) -> dict[str, list[Path]]:
    """Return the pictures of each class folder, or refuse pictures that nothing labels."""
    tree = source.tree
    if not any(map(source.pictures, tree.folders(folder))) and source.pictures(folder):
        raise InputError(
            f"{folder} holds pictures, but no class folders, and no table names them. Put each "
            "class's pictures in a folder of its name, or add a labels.csv of files and labels."
            f"{unread_format(tree, tree.root)}"
        )
    return class_folders(folder, removed=source.removed, tree=tree)


def _read_held(
    source: ClassifySource, folder: Path, classes: list[str], train: Path
) -> Labelled | None:
    """Return the labels of a scored split's class folders, or None if it is flat."""
    spelling = {plain_spaces(name).casefold(): name for name in classes}

    def class_of(name: str) -> str | None:
        exact = (own for own in (name, plain_spaces(name)) if own in known)
        return next(exact, None) or spelling.get(plain_spaces(name).casefold())

    known, inside = set(classes), source.tree.folders(folder)
    if len(inside) < 2 and not any(class_of(tidy(inner.name)) for inner in inside):
        return None
    found = class_folders(folder, removed=source.removed, tree=source.tree)
    names = {name: class_of(name) for name in found}
    if extra := [name for name in found if names[name] is None]:
        raise InputError(
            f"some classes have no training pictures. Only in {folder}: {some(extra)}. "
            f"Give them folders in {train}, or name them in ignore_files."
        )
    return {path: (str(names[name]),) for name in found for path in found[name]}


def _refuse_other_meanings(source: ClassifySource, root: Path) -> None:
    """Refuse folders that look like splits, or like pictures and masks, and not like classes."""
    tree = source.tree
    folders = tree.folders(root)
    names = [tidy(folder.name) for folder in folders]
    if source.settings.train_split or len(folders) < 2 or source.known.issuperset(names):
        return
    key = shlex.quote(f"train_split={root.relative_to(source.root)}")
    lower = {name.lower() for name in names}
    if lower.intersection(PICTURE_FOLDERS) and lower & {*MASK_FOLDERS, "labels"}:
        raise InputError(
            f"the folders in {root} look like pictures and their annotations, not like classes: "
            f"{some(names)}. Train `segment` on masks, or add a table of labels. If they are "
            f"classes, set {key}"
        )
    inside = [{inner.name.casefold() for inner in tree.folders(folder)} for folder in folders]
    shared = set.intersection(*inside)
    if len(shared) > 1 and all(map(split_in, shared)):
        raise InputError(
            f"each folder in {root} holds splits, such as {min(shared)!r}. Put the classes inside "
            f"the splits, as train/CLASS. To pool the splits, set {key}"
        )
    if root == source.root and (len(shared) > 1 or all(map(split_in, names))):
        raise InputError(
            f"the folders in {root} look like splits, not classes: {some(names)}. Name them with "
            "train_split=NAME and val_split=NAME, or add a table of labels. If they are classes, "
            f"set {key}"
        )


def _check_other_splits(source: ClassifySource, folders: dict[str, Path], listing: Listing) -> None:
    """Stop at a folder of classes that is named as a split, but was not read as one."""
    tree, settings = source.tree, source.settings
    for folder in tree.folders(source.root) if folders["train"] != source.root else ():
        split = split_in(folder.name)
        if not split or any(own.is_relative_to(folder) for own in folders.values()):
            continue
        key = "train_split" if split == "train" else "val_split"
        is_spare = split == "test" and len(listing.splits) > 1
        if getattr(settings, key) is not None or is_spare or not source.training:
            tree.pass_over(tree.below(folder), "another split is read")
        elif tree.folders(folder) and list_images(folder, tree=tree):
            tree.conflict(
                [folder],
                f"is named as a {split} split, but would not be read",
                f"To read it, set {shlex.quote(f'{key}={folder.name}')}.",
            )
