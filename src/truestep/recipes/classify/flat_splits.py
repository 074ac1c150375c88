"""Labelling a validation or test folder that has no class folders, as ImageNet's has none."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable, one_to_one
from truestep.recipes.classify.source import ClassifySource, Labelled, Listing
from truestep.recipes.classify.table_search import open_tables
from truestep.recipes.common.folders import list_images, split_in
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.tables import MAX_ROWS
from truestep.recipes.common.text import plain_spaces, read_lines, read_names

logger = logging.getLogger("truestep")


def read_flat_split(
    source: ClassifySource, folder: Path, split: str, listing: Listing, tables: Sequence[Path]
) -> tuple[Labelled, Path | None]:
    """Label the pictures in `folder` by the first of `tables` that can, and return that table too.

    This reads ImageNet's `LOC_val_solution.csv`, Caffe's `val.txt`, Tiny ImageNet's
    `val_annotations.txt`, and a list with one class per line in the order of the pictures.
    """
    tree, pictures = source.tree, list_images(folder, tree=source.tree)
    index, classes = PictureIndex(folder, pictures), listing.classes
    numbering = cache(partial(_numbering, source, listing, tables))

    def is_for_split(path: Path) -> bool:
        named = split_in(path.stem)
        return named == split or (not named and "label" in path.stem.lower())

    near = [p for place in (folder, source.root) for p in tables if p.parent == place]
    labelled, table = Labelled(), None
    for path in [*filter(is_for_split, near), *(p for p in near if p.parent == folder)]:
        if labelled := _in_order(path, pictures, classes) or _by_name(
            LabelTable(path, index, source.settings.file_column), classes, numbering
        ):
            tree.read("labels", [table := path])
            break
    tree.pass_over((path for path in pictures if path not in labelled), "no labels")
    if labelled:
        source.leave_out([path for path in pictures if path not in labelled], len(pictures))
    else:
        source.leave_out_split(split)
    return labelled, table


def _folded(name: str) -> str:
    return plain_spaces(name).casefold()


def _in_order(path: Path, pictures: Sequence[Path], classes: Sequence[str]) -> Labelled:
    """Read a file that has only a class on each line, in the order of the pictures' names."""
    if path.suffix.lower() in (".json", ".parquet"):
        return {}
    known = {_folded(name): name for name in classes}
    lines = [_folded(line) for line in read_lines(path, most=MAX_ROWS) if line]
    if len(lines) != len(pictures) or not known.keys() >= set(lines) or not split_in(path.stem):
        return {}
    return {picture: (known[line],) for picture, line in zip(pictures, lines, strict=True)}


def _numbering(source: ClassifySource, listing: Listing, tables: Sequence[Path]) -> dict[int, str]:
    """Return each number's class, by a training list, a `classes.txt` or the sorted classes."""
    train = listing.splits["train"]
    lists = [
        path for path in tables if path.parent == source.root and split_in(path.stem) == "train"
    ]
    for table in open_tables(source, lists):
        for column in table.label_columns()[:1]:
            entries = (entry for entry in table.entries if entry.picture in train)
            names = one_to_one((e.row.cell(column), train[e.picture][0]) for e in entries)
            if names and all(map(_is_number, names)):
                logger.info("The classes are numbered as in %s.", table.path)
                return {int(number): name for number, name in names.items()}
    file = source.tree.child(source.root, "classes.txt")
    if file and sorted(classes := read_names(file)) == sorted(listing.classes):
        source.tree.read("class names", [file])
        return dict(enumerate(classes))
    logger.info("The labels that are numbers count the sorted classes, from 0.")
    return dict(enumerate(listing.classes))


def _is_number(cell: str) -> bool:
    return cell.isdecimal() and len(cell) < 9


def _by_name(
    table: LabelTable, classes: Sequence[str], numbering: Callable[[], dict[int, str]]
) -> Labelled:
    """Read a table's first column of classes, which are given by name or by number."""
    known = {_folded(name): name for name in classes}
    entries = [entry for entry in table.entries if entry.exists]
    for column in table.other_columns if entries else ():
        cells = [_folded(entry.row.cell(column)) for entry in entries]
        names = [known.get(cell) or known.get(cell.partition(" ")[0]) for cell in cells]
        if not all(names) and all(map(_is_number, cells)):
            numbered = list(map(numbering().get, map(int, cells)))
            names = numbered if all(numbered) else names
        if all(names):
            return {entry.picture: (str(name),) for entry, name in zip(entries, names, strict=True)}
        if any(names):
            row = entries[names.index(None)].row
            raise InputError(
                f"{table.path}:{row.line}: {row.cell(column)!r} is no class of the training "
                "pictures."
            )
    return {}
