"""The layouts in which each image has a mask file."""

import shlex
from collections.abc import Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import SPLITS, find_splits
from truestep.recipes.common.text import read_lines, tidy
from truestep.recipes.segment.pairing import (
    MASK_ENDING,
    SATELLITE_ENDING,
    by_name,
    matched,
    pair_folders,
)
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource

IMAGES = ("images", "image", "imgs", "img", "img_dir")
_MASKS = ("masks", "mask", "labels", "annotations", "ann_dir")


def cityscapes(source: SegmentSource) -> FoundFiles | None:
    """Read `leftImg8bit` and `gtFine`. The masks of Cityscapes' test split are placeholders."""
    root, tree = source.path, source.tree
    images, masks = tree.child(root, "leftimg8bit"), tree.child(root, "gtfine")
    if not (images and masks):
        return None
    for folder in tree.folders(root):
        if test := _splits(source, folder).get("test"):
            tree.pass_over(tree.below(test), "no labels are published")
    endings = "_leftimg8bit", "_gtfine_labelids"
    return FoundFiles(root, _inside(source, images, masks, SPLITS[:2], *endings), "Cityscapes")


def voc(source: SegmentSource) -> FoundFiles | None:
    """Read `JPEGImages` and `SegmentationClass`, by VOC's lists. Most VOC images have no mask."""
    root, tree = source.path, source.tree
    images, masks = tree.child(root, "jpegimages"), tree.child(root, "segmentationclass")
    if not (images and masks):
        return None
    pictures, labels = by_name(source, images), by_name(source, masks)
    sets = tree.child(root, "imagesets")
    lists = sets and tree.child(sets, "segmentation")
    splits: dict[str, Pairs] = {}
    for split in SPLITS:
        if not (listing := lists and tree.child(lists, f"{split}.txt")):
            continue
        names = [name.casefold() for name in read_lines(listing) if name]
        if split == "test" and not (names and labels.keys() >= set(names)):
            tree.pass_over([listing], "no masks")
        elif not names:
            tree.conflict([listing], "has no rows that name pictures", "Fill it.")
        else:
            tree.read("splits", [listing])
            splits[split] = {
                pictures.get(name, images / f"{name}.jpg"): labels.get(name, masks / f"{name}.png")
                for name in names
            }
    if "train" not in splits:
        scored = {picture for pairs in splits.values() for picture in pairs}
        rest = (name for name in sorted(labels.keys() & pictures) if pictures[name] not in scored)
        splits["train"] = {pictures[name]: labels[name] for name in rest}
    if sets and lists:
        held = (picture for split in SPLITS[1:] for picture in splits.get(split, ()))
        twice = [picture for picture in held if picture in splits["train"]]
        if twice and source.settings.splits_from is None and source.training:
            key = shlex.quote(f"splits_from={tree.name_of(lists)}")
            fault = f"{lists} lists {twice[0].stem!r} both for training and for scoring."
            tree.disagree(fault, f"To leave such pictures out of training, set {key}")
        tree.pass_over(tree.unmentioned(tree.below(sets)), "other lists")
    return FoundFiles(root, splits, "VOC")


def mask_folder_beside_split(source: SegmentSource) -> FoundFiles | None:
    """Read `train` beside `trainannot`, `train_labels` or `train_masks`, and so for each split."""
    root, tree = source.path, source.tree
    endings = "annot", "_labels", "_masks"
    if not (tree.child(root, "train") and _masks(source, root, ["train" + e for e in endings])):
        return None
    splits = {}
    for split, images in find_splits(root, loosely=False, tree=tree).items():
        if masks := tree.child(root, *(images.name.casefold() + ending for ending in endings)):
            splits[split] = pair_folders(source, images, masks)
        else:
            tree.pass_over(tree.below(images), "no masks")
    return FoundFiles(root, splits, "SegNet" if tree.child(root, "trainannot") else None)


def split_folders(source: SegmentSource) -> FoundFiles | None:
    """Read `train`, `val` and `test`, each of which holds images and masks."""
    folders = _splits(source, source.path)
    if "train" not in folders or not (train := _in_folder(source, folders.pop("train"))):
        return None
    found = FoundFiles(source.path, {"train": train}, _published_as(train))
    for split, folder in folders.items():
        if pairs := _in_folder(source, folder):
            found.splits[split] = pairs
        else:
            _leave_out(source, folder, is_usual=split == "test" or bool(found.published_as))
    return found


def splits_inside(source: SegmentSource) -> FoundFiles | None:
    """Read `images/train` and `masks/train`, or mmsegmentation's `img_dir` and `ann_dir`."""
    images, masks = source.tree.child(source.path, *IMAGES), _masks(source, source.path)
    if not (images and masks and "train" in _splits(source, images)):
        return None
    return FoundFiles(source.path, _inside(source, images, masks, SPLITS))


def no_splits(source: SegmentSource) -> FoundFiles | None:
    """Read one folder of images and masks as the training split."""
    root = source.path
    if not (pairs := _in_folder(source, root)):
        return None
    return FoundFiles(root, {"train": pairs}, _published_as(pairs))


def _splits(source: SegmentSource, folder: Path) -> dict[str, Path]:
    return find_splits(folder, loosely=True, tree=source.tree)


def _masks(source: SegmentSource, folder: Path, names: Sequence[str] = _MASKS) -> Path | None:
    """Return the subfolder that holds masks. YOLO's `labels` and COCO's `annotations` hold none."""
    named = (source.tree.child(folder, name) for name in names)
    return next((f for f in named if f and f.is_dir() and source.pictures(f)), None)


def _in_folder(source: SegmentSource, folder: Path) -> Pairs | None:
    """Return the pairs in one split's `folder`, or None if it has no masks.

    The folder has subfolders of images and of masks, or `NAME_mask.png` beside each image.
    """
    tree = source.tree
    if (images := tree.child(folder, *IMAGES)) and (masks := _masks(source, folder)):
        return pair_folders(source, images, masks)
    if any(_splits(source, inner) or tree.child(inner, *_MASKS) for inner in tree.folders(folder)):
        return None
    if not any(MASK_ENDING.search(tidy(path.stem).casefold()) for path in source.pictures(folder)):
        return None
    files = by_name(source, folder)
    labels = {name: path for name, path in files.items() if MASK_ENDING.search(name)}
    pictures = {name: path for name, path in files.items() if name not in labels}
    return matched(source, pictures, labels, folder, folder, "_mask")


def _inside(
    source: SegmentSource, images: Path, masks: Path, splits: Sequence[str], *endings: str
) -> dict[str, Pairs]:
    """Return the pairs by split for a layout such as `images/train` and `masks/train`."""
    pairs, of_images, of_masks = {}, _splits(source, images), _splits(source, masks)
    for split in splits:
        if split in of_images and split in of_masks:
            pairs[split] = pair_folders(source, of_images[split], of_masks[split], *endings)
        elif split == "train":
            raise InputError(
                f"{masks if split in of_images else images} has no train folder. Add it."
            )
        elif split in of_images:
            _leave_out(source, of_images[split], is_usual=split == "test")
    return pairs


def _leave_out(source: SegmentSource, folder: Path, *, is_usual: bool) -> None:
    """Pass over a split without masks, or stop unless such data is published without them."""
    if not is_usual:
        source.tree.conflict([folder], "is named as the val split, but has no masks", "Add them.")
    source.tree.pass_over(source.tree.below(folder), "no masks")


def _published_as(pairs: Pairs) -> str | None:
    is_deepglobe = all(image.stem.lower().endswith(SATELLITE_ENDING) for image in pairs)
    return "DeepGlobe" if is_deepglobe else None
