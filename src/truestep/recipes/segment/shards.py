"""Pictures with masks in Parquet files, in tar shards, or in a data set on the Hub."""

import json
from itertools import count
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import has_suffix, is_printable
from truestep.recipes.common.members import Member
from truestep.recipes.common.picture_index import PictureIndex
from truestep.recipes.common.picture_tables import PictureTable, mentions_pictures
from truestep.recipes.common.shards.data import PICTURE_COLUMNS, ShardedData, find_shards, named
from truestep.recipes.common.text import MAX_NAMES, read_lines, tidy
from truestep.recipes.segment.classes import ClassList, read_class_list
from truestep.recipes.segment.settings import SegmentSettings
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource
from truestep.recipes.segment.split_lists import LIST_SUFFIXES

_MASK_NAMES = ("mask", "masks", "label", "labels", "annotation", "segmentation", "seg", "gt")
_OUTLINE_HEADINGS = ("encodedpixels", "rle", "rlemask", "maskrle")
_MASK_COLUMNS = (*_MASK_NAMES, *(f"{name}.png" for name in _MASK_NAMES))


def shards(source: SegmentSource) -> FoundFiles | None:
    """Read a column of pictures and a column of masks from shards."""
    data = find_shards(source)
    if data is None:
        return None
    if source.settings.splits_from is not None:
        raise InputError("splits_from can't divide shards. Use train_split and val_split.")
    image, mask = _columns(data, source.settings)
    for split in data.splits:
        columns = data.shards(split)[0].columns().pictures
        if mask not in columns and len(columns) < 2:
            _leave_out(source, data, split)
    data.plan_copy([image, mask])
    splits: dict[str, Pairs] = {}
    for split in data.splits:
        masks = [location for _, location in data.located(split, mask)]
        pairs: Pairs = dict(zip(data.pictures(split, image), masks, strict=True))
        is_blank = all(isinstance(m, Member) and not m.size for m in masks)
        if split != "train" and is_blank and source.reader.can_open:
            _leave_out(source, data, split)
        else:
            splits[split] = pairs
    listed = data.class_file("id2label.json")
    classes = _read_id2label(listed) if listed else None
    data.report()
    if source.path.is_dir() and not source.settings.hub_name:
        _check_tables(source, data, image, mask)
        if listed and classes:
            _check_class_list(source, classes, listed.parent)
    return FoundFiles(source.path, splits, classes=classes, is_sharded=True)


def _leave_out(source: SegmentSource, data: ShardedData, split: str) -> None:
    if split == "val" and source.settings.val_split is not False:
        repair = "Add them or, to hold out training pictures, set val_split=false."
        source.tree.disagree(f"The val split of {data.origin} has no masks.", repair)
    data.leave_out(split, "no masks")


def _check_tables(source: SegmentSource, data: ShardedData, image: str, mask: str) -> None:
    """Stop at a table or list beside the shards that gives a picture another mask than its row."""
    tree = source.tree
    paths = tree.unmentioned(path for path in tree.paths() if path.lower().endswith(LIST_SUFFIXES))
    pictures, masks = (data.rows_by_name(column) if paths else {} for column in (image, mask))
    rows, of_pictures = masks | pictures, PictureIndex(source.path, list(pictures))
    of_rows = PictureIndex(source.path, list(rows))
    for path in map(Path, paths):
        try:
            table = PictureTable(path, of_pictures)
            entries = [entry for entry in table.entries if entry.exists]
        except InputError as error:
            if path.suffix.lower() != ".json" and mentions_pictures(path, of_pictures):
                tree.conflict([path], "may name masks, but can't be read", str(error))
            continue
        of_outlines = table.column(*_OUTLINE_HEADINGS)
        for row, picture, *_ in entries:
            named = ({rows[p] for p in of_rows.matches(c)} for c in row.cells if has_suffix(c))
            is_drawn = of_outlines is not None and row.cell(of_outlines)
            if is_drawn or any(places and rows[picture] not in places for places in named):
                name = row.cell(table.file_column)
                says = f"gives {name!r} a mask besides that of its row (line {row.line})"
                tree.conflict([path], says, "To train on these masks, save them in the shards.")
                break


def _check_class_list(source: SegmentSource, classes: ClassList, folder: Path) -> None:
    """Stop at a class list, such as `classes.txt`, that says something else than `classes`."""

    def by_value(listed: ClassList) -> dict[int, str]:
        return dict(zip(listed.values or count(), map(str.casefold, listed.names), strict=False))

    other = read_class_list(source.tree, [folder, source.path])
    if other and by_value(other) != by_value(classes):
        key = source.tree.key_to_ignore([Path(classes.source)])
        says = f"names other classes than {Path(classes.source).name}"
        source.tree.conflict([Path(other.source)], says, f"With {key} it is used.")


def _columns(data: ShardedData, settings: SegmentSettings) -> tuple[str, str]:
    """Return the columns of the pictures and of the masks."""
    columns = data.columns.pictures
    if len(columns) < 2:
        raise InputError(
            f"{data.shards('train')[0].path} has pictures, but no masks as PNG files. For one "
            "label a picture, use the recipe classify."
        )
    masks = [settings.mask_column] if settings.mask_column else named(columns, _MASK_COLUMNS)
    others = [
        column for column in columns if column not in masks or column == settings.image_column
    ]
    image = data.choose("image_column", settings.image_column, others or columns, PICTURE_COLUMNS)
    rest = [column for column in columns if column != image]
    return image, data.choose("mask_column", settings.mask_column, rest, _MASK_COLUMNS)


def _read_id2label(path: Path) -> ClassList:
    """Read the JSON object from mask values to class names that data sets on the Hub come with."""
    try:
        listed = json.loads("".join(read_lines(path, most=MAX_NAMES)))
        names = {int(value): tidy(name) for value, name in listed.items()}
    except (ValueError, TypeError, AttributeError, RecursionError):
        names = {}
    if not names or min(names) < 0 or not all(map(is_printable, names.values())):
        raise InputError(f'{path} must name each mask value, as in {{"0": "sky", "1": "road"}}.')
    return ClassList(str(path), list(names.values()), list(names))
