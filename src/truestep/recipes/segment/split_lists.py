"""Splitting images by the lists or the table that the setting `splits_from` names."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.folders import SPLITS, has_suffix, split_in, split_named
from truestep.recipes.common.tables import (
    DELIMITERS,
    MAX_ROWS,
    SPLIT_HEADINGS,
    Row,
    parse_rows,
    plain_heading,
    read_json_rows,
    splits_of_cells,
)
from truestep.recipes.common.text import read_lines, read_raw_lines
from truestep.recipes.segment.pairing import SATELLITE_ENDING, PathEndings
from truestep.recipes.segment.source import Pairs, SegmentSource

_LISTS = (".txt", ".csv", ".tsv", ".json", ".jsonl")

Entry = tuple[str, int, str]
"""A split, the number of a line, and the name of the picture that the line puts in the split."""


def lists_in(tree: FileTree, folder: Path) -> dict[Path, str]:
    """Return the lists in `folder` with their splits: `val.txt`, or else such as `val_list.txt`."""
    paths = [path for path in tree.files(folder) if path.suffix.lower() in _LISTS]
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
    names = PathEndings(source.tree.root, pairs, _other_names)
    unpaired = {*source.pictures(source.tree.root), *source.ignored_pictures()}.difference(pairs)
    others = PathEndings(source.tree.root, unpaired, _other_names)
    listed: dict[str, set[Path]] = {split: set() for split in SPLITS}
    for path, of_file in files.items():
        source.tree.read("splits", [path])
        is_list = of_file and path.suffix.lower() == ".txt"
        rows = _lines(path, of_file) if is_list else _rows(source, path, of_file, names)
        if not (entries := list(rows)):
            raise InputError(f"{path} is empty. Fill it, or leave it out with ignore_files.")
        for split, line, name in entries:
            if image := names.find(name):
                listed[split].add(image)
            elif not others.has(name):  # A picture that is ignored or has no mask is left out.
                raise InputError(f"{path}:{line}: {name!r:.80} names no picture.")
    listed["train"] = listed["train"] or set(pairs).difference(*listed.values())
    source.tree.pass_over(set(pairs).difference(*listed.values()), "in no list")
    return {
        split: {image: mask for image, mask in pairs.items() if image in images}
        for split, images in listed.items()
        if images or split == "train"
    }


def _other_names(name: str) -> list[str]:
    stem = name.rpartition(".")[0]
    return [stem, stem.removesuffix(SATELLITE_ENDING)]


def _lines(path: Path, split: str) -> Iterator[Entry]:
    """Yield a list's lines. Each is a name, or an image's path followed by its mask's."""
    for number, line in enumerate(read_lines(path, most=MAX_ROWS), 1):
        if line:
            first = line.split()[0]
            yield split, number, first if has_suffix(first) else line


def _rows(source: SegmentSource, path: Path, of_file: str, names: PathEndings) -> Iterator[Entry]:
    """Yield a table's rows. Their split is in a column such as `split`, or else is `of_file`."""
    if path.suffix.lower() in (".json", ".jsonl"):
        rows = read_json_rows(path)
    else:
        lines = read_raw_lines(path, most=MAX_ROWS)
        rows = parse_rows(path, lines, max(DELIMITERS, key="".join(lines[:100]).count))
    chosen = source.settings.split_column
    if found := _split_column(rows, chosen, needed=not of_file):
        header, of_splits = found
        rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
        splits = splits_of_cells(header.cell(of_splits), [row.cell(of_splits) for row in rows])
    elif chosen or not of_file:
        raise InputError(
            f"{path} needs a header with a column named {chosen or 'split'}. If that column has "
            "another heading, set split_column=NAME."
        )
    column = _picture_column(path, rows, names)
    if not found:
        rows = list(dropwhile(lambda row: not _is_name(row.cell(column), names), rows))
    for row in rows:
        if not (split := splits[row.cell(of_splits)] if found else of_file):
            raise InputError(
                f"{path}:{row.line}: the split is {row.cell(of_splits)!r:.40}, and not train, val "
                "or test."
            )
        yield split, row.line, row.cell(column)


def _split_column(
    rows: list[Row], chosen: str | int | None, *, needed: bool
) -> tuple[Row, int] | None:
    """Return the header and the column of splits, or None if the table has no such column."""
    usual = SPLIT_HEADINGS if needed else ["split"]
    for heading in usual if chosen is None else [plain_heading(str(chosen))]:
        for row in rows[:10]:
            if heading in (headings := list(map(plain_heading, row.cells))):
                return row, headings.index(heading)
    return None


def _picture_column(path: Path, rows: list[Row], names: PathEndings) -> int:
    """Return the column that names the most pictures. File names go before numbers and ids."""
    found = defaultdict[int, dict[int, Path]](dict)
    with_suffix = set()
    for row in rows:
        for column, cell in enumerate(row.cells):
            if image := names.find(cell):
                found[column][row.line] = image
                with_suffix |= {column} if has_suffix(cell) else set()
    ranked = sorted(with_suffix or found, key=lambda column: (-len(found[column]), column))
    if not ranked:
        raise InputError(f"no column of {path} names a picture that has a mask.")
    best = found[ranked[0]]
    if rival := [c for c in ranked if len(found[c]) == len(best) and found[c] != best]:
        raise InputError(
            f"the columns {ranked[0] + 1} and {rival[0] + 1} of {path} both name pictures. Give "
            "the pictures' column their whole file names."
        )
    return ranked[0]


def _is_name(cell: str, names: PathEndings) -> bool:
    return has_suffix(cell) or names.find(cell) is not None
