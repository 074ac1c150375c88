"""Splitting images by the lists or the table that the setting `splits_from` names."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import dropwhile
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import SPLITS, SUFFIXES
from truestep.recipes.common.inventory import SPLIT_NAMES
from truestep.recipes.common.tables import DELIMITERS, MAX_ROWS, Row, parse_rows
from truestep.recipes.common.text import read_lines, read_raw_lines
from truestep.recipes.segment.pairing import SATELLITE_ENDING, PathEndings
from truestep.recipes.segment.source import Pairs, SegmentSource

_LISTS = (".txt", ".csv", ".tsv")

Entry = tuple[str, int, str]
"""A split, the number of a line, and the name of the picture that the line puts in the split."""


def split_by_lists(source: SegmentSource, place: Path, pairs: Pairs) -> dict[str, Pairs]:
    """Divide `pairs` by a folder's lists, such as `val.txt`, or by a table's column of splits.

    Images that no row names are for training, unless some row names the training split.
    """
    if place.is_dir():
        named = ((p, SPLIT_NAMES.get(p.stem.lower())) for p in source.tree.files(place))
        files = {path: split for path, split in named if split and path.suffix.lower() in _LISTS}
    else:
        files = {place: SPLIT_NAMES.get(place.stem.lower(), "")} if place.is_file() else {}
    if not files:
        raise InputError(
            f"splits_from: {place} is neither a table nor a folder with train.txt or val.txt."
        )
    names = PathEndings(source.tree.root, pairs, _other_names)
    unpaired = set(source.pictures(source.tree.root)).difference(pairs)
    others = PathEndings(source.tree.root, unpaired, _other_names)
    listed: dict[str, set[Path]] = {split: set() for split in SPLITS}
    for path, of_file in files.items():
        source.tree.read("splits", [path])
        is_list = of_file and path.suffix.lower() == ".txt"
        rows = _lines(path, of_file) if is_list else _rows(path, of_file, names)
        if not (entries := list(rows)):
            raise InputError(f"{path} is empty. Fill it, or leave it out with ignore_files.")
        for split, line, name in entries:
            if image := names.find(name):
                listed[split].add(image)
            elif not others.find(name):  # A picture without a mask is left out.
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
            yield split, number, first if _has_suffix(first) else line


def _rows(path: Path, of_file: str, names: PathEndings) -> Iterator[Entry]:
    """Yield a table's rows. Their split is in the column `split`, or else is `of_file`."""
    lines = read_raw_lines(path, most=MAX_ROWS)
    rows = parse_rows(path, lines, max(DELIMITERS, key="".join(lines[:100]).count))
    header = next((row for row in rows[:10] if "split" in map(str.casefold, row.cells)), None)
    if header is None and not of_file:
        raise InputError(f"{path} needs a header with a column named split.")
    if header:
        rows = [row for row in rows if row.line > header.line and row.cells != header.cells]
        of_splits = [cell.casefold() for cell in header.cells].index("split")
    column = _picture_column(path, rows, names)
    if header is None:
        rows = list(dropwhile(lambda row: not _is_name(row.cell(column), names), rows))
    for row in rows:
        text = row.cell(of_splits) if header else of_file
        if text.lower() not in SPLIT_NAMES:
            raise InputError(
                f"{path}:{row.line}: the split is {text!r:.40}, and not train, val or test."
            )
        yield SPLIT_NAMES[text.lower()], row.line, row.cell(column)


def _picture_column(path: Path, rows: list[Row], names: PathEndings) -> int:
    """Return the column that names the most pictures. File names go before numbers and ids."""
    found = defaultdict[int, dict[int, Path]](dict)
    with_suffix = set()
    for row in rows:
        for column, cell in enumerate(row.cells):
            if image := names.find(cell):
                found[column][row.line] = image
                with_suffix |= {column} if _has_suffix(cell) else set()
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
    return _has_suffix(cell) or names.find(cell) is not None


def _has_suffix(name: str) -> bool:
    return f".{name.rpartition('.')[2].lower()}" in SUFFIXES
