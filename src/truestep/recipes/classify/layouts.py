"""The layouts of classification data, in the order in which they are tried."""

import re
import shlex
from pathlib import Path

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.folder_layout import (
    has_class_folders,
    read_class_folders,
    split_folders,
)
from truestep.recipes.classify.packed import by_split, packed_files, read_packed_splits
from truestep.recipes.classify.shards import read_shards
from truestep.recipes.classify.source import ClassifySource, Listing, Loaded
from truestep.recipes.classify.table_checks import checked_against_tables
from truestep.recipes.classify.table_layout import read_tables
from truestep.recipes.classify.table_search import (
    TABLE_SUFFIXES,
    TABLES,
    names_no_pictures,
    open_tables,
    table_files,
)
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.layouts import Layout
from truestep.recipes.common.picture_tables import split_in_name


def named_tables(source: ClassifySource) -> Listing | None:
    """Read the tables that `--data` or `labels` names. If those give no splits, lists may."""
    named = _named_files(source)
    if not named:
        return None
    tables = open_tables(source, named, named=True)
    others = sorted({*table_files(source)} - {*named})
    if any(table.gives_splits for table in tables):
        source.tree.pass_over(others, "other tables are named")
    else:
        lists = open_tables(source, [path for path in others if split_in_name(path)])
        tables += [table for table in lists if table.gives_splits and not table.other_columns]
    return _reported(source, read_tables(source, tables))


def _named_files(source: ClassifySource) -> list[Path]:
    """Return the named tables. A name that the top folder lacks means each table of that name."""
    if source.path.is_file() and source.path.suffix.lower() in TABLE_SUFFIXES:
        return [source.path]
    chosen, paths = source.settings.labels or [], []
    for name in [chosen] if isinstance(chosen, str) else chosen:
        places = (source.tree.root / name, source.root / name)
        at_top = [place for place in places if place.is_file()]
        found = at_top[:1] or [path for path in table_files(source) if path.name == name]
        if not found:
            hint = did_you_mean(name, map(source.tree.name_of, table_files(source)))
            raise InputError(f"labels={name}: {source.path} has no such file.{hint}")
        paths += found
    return paths


def packed_together(source: ClassifySource) -> Loaded | None:
    """Read IDX, CIFAR-10 or MindRecord files that lie side by side, with splits in their names."""
    if not (files := _packed_in(source, source.root)):
        return None
    train, val = by_split(files)
    if not (train or source.training):
        train = val
    if not train:
        raise InputError(f"{source.root} holds no training file, only {val[0].name}. Add it.")
    return _read_packed(source, train, val)


def found_tables(source: ClassifySource) -> Listing | None:
    """Read the tables and lists that name the pictures, unless folders give the classes."""
    paths, settings = table_files(source), source.settings
    is_asked = settings.label_column or settings.file_column
    if not paths or (has_class_folders(source, paths) and not is_asked):
        return None
    tables = [t for t in open_tables(source, paths) if t.other_columns or t.gives_splits]
    return _reported(source, read_tables(source, tables)) if tables else None


def packed_by_split(source: ClassifySource) -> Loaded | None:
    """Read IDX, CIFAR-10 or MindRecord files that lie in a folder for each split."""
    folders = split_folders(source)
    if not (train := _packed_in(source, folders["train"])):
        return None
    held = folders.get("val") or folders.get("test")
    if held and not _packed_in(source, held):
        raise InputError(f"{held} holds no file like {train[0]}. Add it.")
    return _read_packed(source, train, _packed_in(source, held) if held else [])


def class_folders(source: ClassifySource) -> Listing:
    """Read a folder for each class, with the splits that folders or lists give."""
    paths, tree = table_files(source), source.tree
    near = [p for p in paths if p.parent in (tree.root, source.root) and p.suffix.lower() in TABLES]
    if near and len(tree.folders(source.root)) < 2:
        raise InputError(
            f"{names_no_pictures(near[0], source.root)}{unread_format(tree, tree.root)}"
        )
    listing, used = read_class_folders(source, paths)
    listing = checked_against_tables(source, listing, [path for path in paths if path not in used])
    if source.settings.train_split is None and source.training:
        train = split_folders(source)["train"]
        key = shlex.quote(f"train_split={train.relative_to(source.root)}")
        repair = f"With {key} it is trained on all the same."
        tree.check_training(listing.splits["train"], train, repair)
    return _reported(source, listing)


def _packed_in(source: ClassifySource, folder: Path) -> list[Path]:
    if folder.is_file():
        repair = unread_format(source.tree, folder) or " Give the folder of the data as --data."
        raise InputError(f"{folder} is a file, not a folder.{repair}")
    return packed_files(source.tree.files(folder))


def _read_packed(source: ClassifySource, train: list[Path], val: list[Path]) -> Loaded:
    root, tree = source.root, source.tree
    classes, pictures, held = read_packed_splits(root, train, val, source.settings.num_classes)
    files = list(tree.below(root))
    for split, own in (("train", {*train} - {*val}), ("val", {*val})):
        tree.read(split, [path for path in files if _images_of(path) & own])
    lists = (tree.child(root, name) for name in ("classes.txt", "batches.meta.txt"))
    tree.read("class names", [path for path in lists if path][:1])
    tree.pass_over(sorted({*packed_files(files)} - {*train, *val}), "only one split is scored")
    return Loaded(classes, {"train": pictures} | ({"val": held} if held else {}))


def _images_of(path: Path) -> set[Path]:
    """Return `path`, and the names of the file of images whose labels or index it may be."""
    name = re.sub(r"labels([-.])idx1", r"images\1idx3", path.name).removesuffix(".db")
    return {path, path.with_name(name), path.with_name(f"{name}.gz")}


def _reported(source: ClassifySource, listing: Listing) -> Listing:
    is_whole = not source.training and len(listing.splits) == 1
    for split, pictures in listing.splits.items():
        source.tree.read("the only split" if is_whole else split, pictures)
    return listing


LAYOUTS: tuple[Layout[ClassifySource, Listing | Loaded], ...] = (
    read_shards,
    named_tables,
    packed_together,
    found_tables,
    packed_by_split,
    class_folders,
)
