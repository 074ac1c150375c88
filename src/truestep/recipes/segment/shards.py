"""Pictures with masks in Parquet files, in tar shards, or in a data set on the Hub."""

import json
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import is_printable
from truestep.recipes.common.members import Member
from truestep.recipes.common.shards.data import PICTURE_COLUMNS, ShardedData, find_shards, named
from truestep.recipes.common.text import MAX_NAMES, read_lines, tidy
from truestep.recipes.segment.classes import ClassList
from truestep.recipes.segment.settings import SegmentSettings
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource

_MASK_NAMES = ("mask", "masks", "label", "labels", "annotation", "segmentation", "seg", "gt")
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
            data.leave_out(split, "no masks")
    data.plan_copy([image, mask])
    splits: dict[str, Pairs] = {}
    for split in data.splits:
        masks = [location for _, location in data.located(split, mask)]
        pairs: Pairs = dict(zip(data.pictures(split, image), masks, strict=True))
        is_blank = all(isinstance(m, Member) and not m.size for m in masks)
        if split != "train" and is_blank and source.reader.can_open:
            data.leave_out(split, "no masks")
        else:
            splits[split] = pairs
    listed = data.class_file("id2label.json")
    classes = _read_id2label(listed) if listed else None
    data.report()
    return FoundFiles(source.path, splits, classes=classes, is_sharded=True)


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
