"""Finding which layout a segmentation data set has, or saying what it holds instead."""

import logging
import shlex
from collections import Counter
from dataclasses import replace
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.folders import SUFFIXES, find_split, split_in
from truestep.recipes.common.formats import unread_format
from truestep.recipes.common.layouts import Layout, first_fit
from truestep.recipes.segment import mask_folders
from truestep.recipes.segment.coco import coco
from truestep.recipes.segment.shards import shards
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource
from truestep.recipes.segment.split_lists import lists_in, split_by_lists

logger = logging.getLogger("truestep")

_ADVICE = "To split by lists or a table, set splits_from to the lists' folder or to the table."

_OF_MASK_FILES = (
    mask_folders.cityscapes,
    mask_folders.voc,
    mask_folders.mask_folder_beside_split,
    mask_folders.split_folders,
    mask_folders.splits_inside,
    mask_folders.no_splits,
)


def _mask_files(source: SegmentSource) -> FoundFiles | None:
    return first_fit(_OF_MASK_FILES, source) if source.path.is_dir() else None


LAYOUTS: tuple[Layout[SegmentSource, FoundFiles], ...] = (_mask_files, coco, shards)
"""The layouts, in the order in which they are tried. `source.path` may be a file."""

_OTHER_LABELS = {
    ".txt": "YOLO's .txt labels",
    ".xml": "XML labels, such as VOC's boxes or CVAT's shapes",
    ".json": "JSON that is not COCO's, such as LabelMe's",
}


def find_pairs(source: SegmentSource) -> FoundFiles:
    """Return the images and masks by split, and tell `source.tree` which files those are."""
    tree, places = source.tree, [source.path]
    while len(places) < 3 and places[-1].is_dir() and len(inner := tree.folders(places[-1])) == 1:
        places += inner  # a lone folder, such as VOCdevkit/VOC2012
    tries = (layout(replace(source, path=place)) for layout in LAYOUTS for place in places)
    if (found := next(filter(None, tries), None)) is None:
        raise _refusal(tree, source.path)
    if found.is_sharded:
        return found
    if source.settings.train_split is not None or source.settings.val_split is not None:
        raise InputError(f"train_split and val_split choose among shards. {_ADVICE}")
    lists = source.settings.splits_from
    if lists is not None and (source.training or _has_lists(tree, tree.root / lists)):
        pairs = {image: mask for split in found.splits.values() for image, mask in split.items()}
        found.splits = _apart(split_by_lists(source, tree.root / lists, pairs))
    elif found.classes:
        found.splits = _apart(found.splits)
    if lists is None and source.training and len(found.splits) == 1 and source.path.is_dir():
        repair = "Give each split a folder or a COCO file, or list the splits for splits_from."
        tree.check_training(found.splits["train"], tree.root, repair)
    for split, pairs in found.splits.items():
        tree.read(split, pairs)
        tree.read(split, (m if isinstance(m, Path) else m.path for m in pairs.values()))
    return found


def _has_lists(tree: FileTree, place: Path) -> bool:
    """Return whether other data than the run's has the table or the lists of `splits_from` too."""
    return bool(lists_in(tree, place)) if place.is_dir() else place.exists()


def advice_for(tree: FileTree, path: Path) -> str:
    """Return a sentence with the setting by which the list or table `path` gives the splits."""
    if not path.is_file():
        return ""
    place = path.parent if split_in(path.stem) else path
    key = shlex.quote(f"splits_from={place.relative_to(tree.root)}")
    return f"With {key} it gives the splits."


def _apart(splits: dict[str, Pairs]) -> dict[str, Pairs]:
    """Return `splits` without the training images that another split has too."""
    train = splits["train"]
    if twice := train.keys() & {*splits.get("val", ()), *splits.get("test", ())}:
        message = "%d training pictures, such as %s, are scored too, so they are not trained on."
        logger.warning(message, len(twice), min(twice))
    return splits | {"train": {image: mask for image, mask in train.items() if image not in twice}}


def _refusal(tree: FileTree, path: Path) -> InputError:
    """Return the error for data in no known layout, which names the format that it seems to be."""
    files = list(tree.below(path)) if path.is_dir() else [path]
    pictures = {file.stem for file in files if file.suffix.lower() in SUFFIXES}
    beside = Counter(file.suffix.lower() for file in files if file.stem in pictures)
    if kind := next((kind for suffix, kind in _OTHER_LABELS.items() if beside[suffix]), None):
        return InputError(
            f"{path} has {kind}, which segment doesn't read. Export the labels as COCO's JSON "
            "with polygons, or as PNG masks. Boxes alone can't train it."
        )
    if seen := unread_format(tree, path):
        return InputError(f"{path} has no pictures with masks.{seen}")
    if not path.is_dir():
        return InputError(f"{path} is a file, and not COCO's JSON. Give --data the data's folder.")
    folder = find_split(path, "train", loosely=True, tree=tree) or path
    lacking = "masks" if tree.child(folder, *mask_folders.IMAGES) else "images"
    return InputError(
        f"{folder} has no {lacking} folder. Lay the data out as train/images and train/masks (and "
        "so for val and test), as images and masks, as NAME.jpg beside NAME_mask.png, or as COCO, "
        "VOC, mmsegmentation's img_dir and ann_dir, or Cityscapes' leftImg8bit and gtFine are "
        "published." + " For one label a picture, use the recipe classify." * bool(pictures)
    )
