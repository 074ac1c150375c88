"""Splitting images by the lists or the table that the setting `splits_from` names."""

from collections.abc import Iterable, Iterator
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.folders import SPLITS, has_suffix, split_in, split_named
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.picture_tables import PictureTable
from truestep.recipes.common.tables import MAX_ROWS
from truestep.recipes.common.text import read_lines
from truestep.recipes.segment.pairing import SATELLITE_ENDING
from truestep.recipes.segment.source import Pairs, SegmentSource

LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".json", ".jsonl")

Entry = tuple[str, int, str]
"""A split, the number of a line, and the name of the picture that the line puts in the split."""


def lists_in(tree: FileTree, folder: Path) -> dict[Path, str]:
    """Return the lists in `folder` with their splits: `val.txt`, or else such as `val_list.txt`."""
    paths = [path for path in tree.files(folder) if path.suffix.lower() in LIST_SUFFIXES]
    exact = {path: split for path in paths if (split := split_named(path.stem))}
    loose = {path: split for path in paths if (split := split_in(path.stem))}
    return exact | {path: split for path, split in loose.items() if split not in exact.values()}


def split_by_lists(source: SegmentSource, place: Path, pairs: Pairs) -> dict[str, Pairs]:
    """Divide `pairs` by a folder's lists, such as `val.txt`, or by a table's column of splits.

    Images that no row names are for training, unless some row names the training split.
    """
    if place.is_dir():
        files = lists_in(source.tree, place)
    else:
        files = {place: split_in(place.stem) or ""} if place.is_file() else {}
    if not files:
        raise InputError(
            f"splits_from: {place} is neither a table nor a folder with train.txt or val.txt."
        )
    root, by_name = source.tree.root, _by_name(pairs)
    unpaired = {*source.pictures(root), *source.ignored_pictures()}.difference(pairs)
    index, others = PictureIndex(root, list(by_name)), PictureIndex(root, list(_by_name(unpaired)))
    listed: dict[str, set[Path]] = {split: set() for split in SPLITS}
    for path, of_file in files.items():
        source.tree.read("splits", [path])
        is_list = of_file and path.suffix.lower() == ".txt"
        rows = _lines(path, of_file) if is_list else _rows(source, path, of_file, index)
        if not (entries := list(rows)):
            raise InputError(f"{path} is empty. Fill it, or leave it out with ignore_files.")
        for split, line, name in entries:
            found = index.best(index.matches(name), name, split)
            if len(found) > 1:
                raise InputError(
                    f"{path}:{line}: {name!r} could be {found[0]} or {found[1]}. Give its folder."
                )
            if found:
                listed[split].add(by_name[found[0]])
            elif not others.matches(name):  # A picture that is ignored or has no mask is left out.
                raise InputError(f"{path}:{line}: {name!r:.80} names no picture.")
    listed["train"] = listed["train"] or set(pairs).difference(*listed.values())
    source.tree.pass_over(set(pairs).difference(*listed.values()), "in no list")
    return {
        split: {image: mask for image, mask in pairs.items() if image in images}
        for split, images in listed.items()
        if images or split == "train"
    }


def _by_name(pictures: Iterable[Path]) -> dict[Path, Path]:
    """Return the pictures by the paths that a list may give, such as DeepGlobe's bare numbers."""
    stems = ((path, path.stem.removesuffix(SATELLITE_ENDING) or path.stem) for path in pictures)
    return {name: path for path, stem in stems for name in (path, path.with_stem(stem))}


def _lines(path: Path, split: str) -> Iterator[Entry]:
    """Yield a list's lines. Each is a name, or an image's path followed by its mask's."""
    for number, line in enumerate(read_lines(path, most=MAX_ROWS), 1):
        if line:
            first = line.split()[0]
            yield split, number, first if has_suffix(first) else line


def _rows(source: SegmentSource, path: Path, of_file: str, index: PictureIndex) -> list[Entry]:
    """Return a table's rows. Their split is in a column such as `split`, or else is `of_file`."""
    chosen = source.settings.split_column
    table = PictureTable(path, index, split_column=chosen)
    if not table.rows:
        raise InputError(f"no column of {path} names a picture that has a mask.")
    if table.split_column is None and (chosen or not of_file):
        raise InputError(
            f"{path} needs a header with a column named {chosen or 'split'}. If that column has "
            "another heading, set split_column=NAME."
        )
    if (rival := table.rival_column()) is not None:
        raise InputError(
            f"the columns {table.file_column + 1} and {rival + 1} of {path} both name pictures. "
            "Give the pictures' column their whole file names."
        )
    return [(e.split or of_file, e.row.line, e.row.cell(table.file_column)) for e in table.entries]
