"""Finds a data set's pictures and masks, and checks them before training."""

import logging
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from torchvision.datasets import Cityscapes

from truestep.errors import InputError
from truestep.recipes.common.images import (
    find_split,
    image_size,
    list_images,
    open_image,
    visible_entries,
)
from truestep.recipes.common.text import read_names, tidy

logger = logging.getLogger("truestep")

IGNORED = 255
SPLITS = ("train", "val", "test")

CITYSCAPES_CLASSES = [label for label in Cityscapes.classes if not label.ignore_in_eval]
_CITYSCAPES_TRAIN_IDS = np.array(
    [IGNORED if c.ignore_in_eval else c.train_id for c in Cityscapes.classes if c.id >= 0],
    dtype=np.uint8,
)
_CITYSCAPES_IMAGE, _CITYSCAPES_MASK = "_leftimg8bit", "_gtfine_labelids"


@dataclass(frozen=True)
class Pair:
    """The files of a picture and of its mask."""

    image: Path
    mask: Path

    def labels(self) -> np.ndarray:
        """The mask as (H, W) uint8 class numbers. A palette's indices are the numbers."""
        picture = open_image(self.mask, mode=None)
        if len(picture.getbands()) > 1 or picture.mode == "F":
            raise InputError(
                f"{self.mask} is a picture of mode {picture.mode}, but a mask holds one class "
                "number a pixel. Save it as a grey or palette PNG."
            )
        values = np.array(picture)
        cityscapes = self.mask.stem.casefold().endswith(_CITYSCAPES_MASK)
        largest = len(_CITYSCAPES_TRAIN_IDS) - 1 if cityscapes else IGNORED
        if values.min() < 0 or values.max() > largest:
            raise InputError(
                f"{self.mask} holds values from {values.min()} to {values.max()}, "
                f"but labels run from 0 to {largest}. Correct the mask."
            )
        return _CITYSCAPES_TRAIN_IDS[values] if cityscapes else values.astype(np.uint8)


@dataclass(frozen=True)
class Layout:
    """`splits` has "train" and "val", and "test" if the data does."""

    splits: dict[str, list[Pair]]
    classes: list[str]
    training_pixels: list[int]


def read_layout(root: Path, num_classes: int | None = None, *, hold_out: bool = True) -> Layout:
    """Reads every mask, and every picture's header. Without `hold_out`, unsplit data is all val."""
    names: list[str] | None
    images, masks = _child(root, "leftimg8bit"), _child(root, "gtfine")
    if images and masks:
        # Cityscapes publishes no labels for its test split: those masks are placeholders.
        splits = _pair_splits(images, masks, ("train", "val"), _CITYSCAPES_IMAGE, _CITYSCAPES_MASK)
        names, source = [label.name for label in CITYSCAPES_CLASSES], "Cityscapes"
    else:
        splits, listing = _folder_splits(root), _child(root, "classes.txt")
        names, source = read_names(listing) if listing else None, str(listing)
    if names is None and num_classes is not None:
        names, source = [str(label) for label in range(num_classes)], "num_classes"
    elif names is not None and len(names) > IGNORED:
        raise InputError(f"{source} names {len(names)} classes. The limit is {IGNORED}.")
    elif names is not None and num_classes not in (None, len(names)):
        raise InputError(
            f"num_classes is {num_classes}, but {source} has {len(names)}. Leave num_classes out."
        )

    if len(splits) == 1 and not hold_out:
        splits["val"] = splits["train"]
    splits = _with_validation(root, splits)
    pixels = {split: _count_pixels(pairs, names, source) for split, pairs in splits.items()}
    if np.count_nonzero(pixels["train"]) < 2:
        raise InputError(
            f"the training masks in {root} hold fewer than two classes. {IGNORED} means 'ignore', "
            "so a mask of object and background must hold 1 and 0."
        )
    if names is None:
        largest = max(np.flatnonzero(counts).max(initial=0) for counts in pixels.values())
        names = [str(label) for label in range(largest + 1)]
        logger.info("%s has no classes.txt. Its masks hold labels 0 to %d.", root, largest)
    training_pixels = pixels["train"][: len(names)].tolist()
    if unseen := [name for name, count in zip(names, training_pixels, strict=True) if not count]:
        warnings.warn(
            f"No training mask in {root} holds these classes: {', '.join(unseen)}.", stacklevel=2
        )
    return Layout(splits, names, training_pixels)


def _child(folder: Path, name: str) -> Path | None:
    return next((Path(e) for e in visible_entries(folder) if tidy(e.name).casefold() == name), None)


def _images_and_masks(folder: Path) -> tuple[Path, Path]:
    images, masks = _child(folder, "images"), _child(folder, "masks")
    if images is None or masks is None:
        raise InputError(
            f"{folder} has no {'masks' if images else 'images'} folder. Lay the data out as "
            "train/images and train/masks (and so for val and test), as images and masks, or as "
            "Cityscapes' leftImg8bit and gtFine."
        )
    return images, masks


def _folder_splits(root: Path) -> dict[str, list[Pair]]:
    if find_split(root, "train") is None:
        images, masks = _images_and_masks(root)
        if find_split(images, "train") is None:
            return {"train": _pair(images, masks)}
        return _pair_splits(images, masks, SPLITS)
    splits = {}
    for split in SPLITS:
        folder = find_split(root, split)
        if folder is not None and split == "test" and _child(folder, "masks") is None:
            logger.info("%s has no masks, so it is left out.", folder)
        elif folder is not None:
            splits[split] = _pair(*_images_and_masks(folder))
    return splits


def _pair_splits(
    images: Path, masks: Path, splits: Sequence[str], *endings: str
) -> dict[str, list[Pair]]:
    """For a layout whose splits lie inside the folders of pictures and of masks."""
    pairs = {}
    for split in splits:
        own_images, own_masks = find_split(images, split), find_split(masks, split)
        if own_images and own_masks:
            pairs[split] = _pair(own_images, own_masks, *endings)
        elif split == "train" or (own_images and split == "val"):
            raise InputError(f"{masks if own_images else images} has no {split} folder. Add it.")
        elif own_images:
            logger.info("%s has no masks, so it is left out.", own_images)
    return pairs


def _by_name(folder: Path, ending: str) -> dict[str, Path]:
    """The files whose stem has this ending, by the rest of their path, in any case."""
    found: dict[str, Path] = {}
    for path in list_images(folder):
        name = tidy(path.relative_to(folder).with_suffix("").as_posix()).casefold()
        if name.endswith(ending):
            first = found.setdefault(name.removesuffix(ending), path)
            if first != path:
                raise InputError(f"{first} and {path} have the same name. Rename one of them.")
    return found


def _pair(images: Path, masks: Path, image_ending: str = "", mask_ending: str = "") -> list[Pair]:
    pictures, labels = _by_name(images, image_ending), _by_name(masks, mask_ending)
    if not pictures:
        raise InputError(f"{images} holds no pictures. Add some, or remove the split.")
    if alone := [name for name in pictures if name not in labels]:
        more = f" Nor have {len(alone) - 1} more." if len(alone) > 1 else ""
        raise InputError(
            f"{pictures[alone[0]]} has no mask in {masks}.{more} "
            f"Add {alone[0]}{mask_ending}.png there, or remove the picture."
        )
    if unused := [path for name, path in labels.items() if name not in pictures]:
        warnings.warn(
            f"{unused[0]} has no picture in {images}. Masks left out: {len(unused)}.", stacklevel=2
        )
    return [Pair(pictures[name], labels[name]) for name in sorted(pictures)]


def _with_validation(root: Path, splits: dict[str, list[Pair]]) -> dict[str, list[Pair]]:
    if "val" in splits:
        return splits
    if "test" in splits:
        logger.info("%s has no val split, so test serves as that too.", root)
        return splits | {"val": splits["test"]}
    pairs = splits["train"]
    held_out = pairs[::10]
    logger.info(
        "%s has no val split, so every tenth picture is held out: %d of %d.",
        *(root, len(held_out), len(pairs)),
    )
    return {"train": [pair for i, pair in enumerate(pairs) if i % 10], "val": held_out}


def _count_pixels(pairs: list[Pair], names: list[str] | None, source: str) -> np.ndarray:
    """How often each label but the ignored one occurs. Checks each pair on the way."""

    def count(pair: Pair) -> np.ndarray:
        if pair.mask.suffix.lower() in (".jpg", ".jpeg", ".jfif"):
            raise InputError(f"{pair.mask} is a JPEG, which blurs labels. Save masks as PNG.")
        labels, (width, height) = pair.labels(), image_size(pair.image)
        if labels.shape != (height, width):
            raise InputError(
                f"{pair.image} is {width}x{height} pixels, but its mask {pair.mask} is "
                f"{labels.shape[1]}x{labels.shape[0]}. Give them one size."
            )
        counts = np.bincount(labels.ravel(), minlength=IGNORED + 1)[:IGNORED]
        if names is not None and counts[len(names) :].any():
            raise InputError(
                f"{pair.mask} holds the label {np.flatnonzero(counts).max()}, but {source} gives "
                f"{len(names)} classes, 0 to {len(names) - 1}. Add the class, or mark those pixels "
                f"{IGNORED} to ignore them."
            )
        return counts

    with ThreadPoolExecutor(max_workers=4) as pool:  # Pillow decodes without the GIL
        return sum(pool.map(count, pairs), np.zeros(IGNORED, dtype=np.int64))
