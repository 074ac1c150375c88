"""Labelling a validation or test folder that has no class folders, as ImageNet's has none."""

import logging
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.classify.label_tables import LabelTable
from truestep.recipes.classify.picture_index import PictureIndex
from truestep.recipes.classify.source import ClassifySource, Labelled
from truestep.recipes.common.folders import list_images, split_in
from truestep.recipes.common.tables import MAX_ROWS
from truestep.recipes.common.text import plain_spaces, read_lines

logger = logging.getLogger("truestep")


def read_flat_split(
    source: ClassifySource, folder: Path, split: str, classes: list[str], tables: Sequence[Path]
) -> tuple[Labelled, Path | None]:
    """Label the pictures in `folder` by the first of `tables` that can, and return that table too.

    This reads ImageNet's `LOC_val_solution.csv`, Caffe's `val.txt`, Tiny ImageNet's
    `val_annotations.txt`, and a list with one class per line in the order of the pictures.
    """
    tree, pictures = source.tree, list_images(folder, tree=source.tree)
    index = PictureIndex(folder, pictures)

    def is_for_split(path: Path) -> bool:
        named = split_in(path.stem)
        return named == split or (not named and "label" in path.stem.lower())

    near = [p for place in (folder, source.root) for p in tables if p.parent == place]
    labelled, table = Labelled(), None
    for path in [*filter(is_for_split, near), *(p for p in near if p.parent == folder)]:
        if labelled := _in_order(path, pictures, classes) or _by_name(path, index, classes):
            logger.info("%s gives the labels of %d pictures in %s.", path, len(labelled), folder)
            tree.read("labels", [table := path])
            break
    tree.pass_over((path for path in pictures if path not in labelled), "no labels")
    if not labelled:
        logger.log(
            logging.WARNING if split == "val" else logging.INFO,
            "%s has no class folders, nor a %s.csv of files and labels, so it is left out.",
            *(folder, split),
        )
    elif unlabelled := len(pictures) - len(labelled):
        logger.warning("%d pictures in %s have no label and are left out.", unlabelled, folder)
    return labelled, table


def _folded(name: str) -> str:
    return plain_spaces(name).casefold()


def _in_order(path: Path, pictures: Sequence[Path], classes: Sequence[str]) -> Labelled:
    """Read a file that has only a class on each line, in the order of the pictures' names."""
    known = {_folded(name): name for name in classes}
    lines = [_folded(line) for line in read_lines(path, most=MAX_ROWS) if line]
    if len(lines) != len(pictures) or not known.keys() >= set(lines) or not split_in(path.stem):
        return {}
    return {picture: (known[line],) for picture, line in zip(pictures, lines, strict=True)}


def _by_name(path: Path, index: PictureIndex, classes: Sequence[str]) -> Labelled:
    """Read a table's first column of classes, which are names or indices into `classes`."""
    known, table = {_folded(name): name for name in classes}, LabelTable(path, index)
    entries = [entry for entry in table.entries if entry.exists]
    for column in table.other_columns if entries else ():
        cells = [_folded(entry.row.cell(column)) for entry in entries]
        names = [known.get(cell) or known.get(cell.partition(" ")[0]) for cell in cells]
        numbers = [int(cell) for cell in cells if cell.isdecimal() and len(cell) < 9]
        if not all(names) and len(numbers) == len(cells) and max(numbers) < len(classes):
            logger.info("The numbers in %s count the sorted classes, from 0.", path)
            names = [classes[number] for number in numbers]
        if all(names):
            return {entry.picture: (str(name),) for entry, name in zip(entries, names, strict=True)}
        if any(names):
            row = entries[names.index(None)].row
            raise InputError(
                f"{path}:{row.line}: {row.cell(column)!r} is no class of the training pictures."
            )
    return {}
