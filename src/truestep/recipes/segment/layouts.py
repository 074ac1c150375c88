"""Finding a segmentation data set's images and masks, in any of the known folder layouts."""

import logging
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.folders import SPLITS, child, find_splits, list_images, subfolders
from truestep.recipes.common.text import read_lines, tidy

logger = logging.getLogger("truestep")

_IMAGES = ("images", "image", "imgs", "img")
_MASKS = ("masks", "mask", "labels", "annotations")
_MASK_ENDING = re.compile(r"[_-](mask|label|labels|seg|gt|l)$")
_CITYSCAPES_IMAGE, _CITYSCAPES_MASK = "_leftimg8bit", "_gtfine_labelids"

Pairs = dict[Path, Path]
"""A map from each image file to its mask file."""


@dataclass
class FoundFiles:
    """The image and mask files of each split, and the folder in which they were found.

    `published_as` is "Cityscapes", "VOC" or "SegNet" if the folders have that data set's layout.
    """

    root: Path
    splits: dict[str, Pairs]
    published_as: str | None = None


@dataclass
class PairFinder:
    """A search for images and their masks that tries each known folder layout in turn.

    `removed` has the unreadable images that the user has deleted since the run began. They are
    still listed, so that the other images keep their indices when the run resumes.
    """

    removed: Sequence[Path] = field(default_factory=list)

    def find(self, root: Path) -> FoundFiles:
        folder = root
        for _ in range(3):  # Descend through lone folders, such as VOCdevkit/VOC2012.
            if found := self._published(folder) or self._plain(folder):
                return found
            if len(inner := subfolders(folder)) != 1:
                break
            folder = inner[0]
        raise _no_such_folder(root)

    def _published(self, root: Path) -> FoundFiles | None:
        images, masks = child(root, "leftimg8bit"), child(root, "gtfine")
        if images and masks:
            # Cityscapes publishes no labels for its test split: those masks are placeholders.
            endings = _CITYSCAPES_IMAGE, _CITYSCAPES_MASK
            return FoundFiles(root, self._inside(images, masks, SPLITS[:2], *endings), "Cityscapes")
        images, masks = child(root, "jpegimages"), child(root, "segmentationclass")
        if images and masks:
            return FoundFiles(root, self._voc(root, images, masks), "VOC")
        if child(root, "train") and child(root, "trainannot", "train_labels", "train_masks"):
            splits = {}
            for split, images in find_splits(root, loosely=False).items():
                names = (images.name.casefold() + end for end in ("annot", "_labels", "_masks"))
                if masks := child(root, *names):
                    splits[split] = self._pair(images, masks)
                else:
                    logger.info("%s has no masks, so it is left out.", images)
            return FoundFiles(root, splits, "SegNet" if child(root, "trainannot") else None)
        return None

    def _voc(self, root: Path, images: Path, masks: Path) -> dict[str, Pairs]:
        """Return VOC's pairs by split, from its lists of names. Most VOC images have no mask."""
        pictures, labels = self._by_name(images), self._by_name(masks)
        sets = child(root, "imagesets")
        lists = sets and child(sets, "segmentation")
        splits: dict[str, Pairs] = {}
        for split in SPLITS:
            listing = lists and child(lists, f"{split}.txt")
            names = [name.casefold() for name in read_lines(listing) if name] if listing else []
            if split == "test" and not labels.keys() >= set(names):
                logger.info("The pictures of %s have no masks, so they are left out.", listing)
            elif names:
                splits[split] = {
                    pictures.get(name, images / f"{name}.jpg"): labels.get(
                        name, masks / f"{name}.png"
                    )
                    for name in names
                }
        if "train" not in splits:
            scored = {picture for pairs in splits.values() for picture in pairs}
            rest = (
                name for name in sorted(labels.keys() & pictures) if pictures[name] not in scored
            )
            splits["train"] = {pictures[name]: labels[name] for name in rest}
        return splits

    def _plain(self, root: Path) -> FoundFiles | None:
        folders = _splits(root)
        images, masks = child(root, *_IMAGES), child(root, *_MASKS)
        if "train" not in folders:
            if images and masks and "train" in _splits(images):
                return FoundFiles(root, self._inside(images, masks, SPLITS))
            pairs = self._in_folder(root)
            return FoundFiles(root, {"train": pairs}) if pairs else None
        splits = {}
        for split, folder in folders.items():
            if pairs := self._in_folder(folder):
                splits[split] = pairs
            elif split == "test":
                logger.info("%s has no masks, so it is left out.", folder)
            else:
                raise _no_such_folder(folder)
        return FoundFiles(root, splits)

    def _in_folder(self, folder: Path) -> Pairs | None:
        """Return the pairs in one split's `folder`, or None if it has no masks.

        The folder has subfolders of images and of masks, or `NAME_mask.png` beside each image.
        """
        images, masks = child(folder, *_IMAGES), child(folder, *_MASKS)
        if images and masks:
            return self._pair(images, masks)
        if any(_splits(inner) or child(inner, *_MASKS) for inner in subfolders(folder)):
            return None
        files = self._by_name(folder)
        labels = {name: path for name, path in files.items() if _MASK_ENDING.search(name)}
        pictures = {name: path for name, path in files.items() if name not in labels}
        return self._matched(pictures, labels, folder, folder, "_mask") if labels else None

    def _inside(
        self, images: Path, masks: Path, splits: Sequence[str], *endings: str
    ) -> dict[str, Pairs]:
        """Return the pairs by split for a layout such as `images/train` and `masks/train`."""
        pairs = {}
        for split in splits:
            split_images, split_masks = _splits(images).get(split), _splits(masks).get(split)
            if split_images and split_masks:
                pairs[split] = self._pair(split_images, split_masks, *endings)
            elif split == "train" or (split_images and split == "val"):
                raise InputError(
                    f"{masks if split_images else images} has no {split} folder. Add it."
                )
            elif split_images:
                logger.info("%s has no masks, so it is left out.", split_images)
        return pairs

    def _by_name(self, folder: Path, ending: str = "") -> dict[str, Path]:
        """Return the images in `folder` whose stem ends in `ending`, keyed for matching.

        The key is the relative path in lower case, without that ending and the suffix.
        """
        found: dict[str, Path] = {}
        for path in list_images(folder, removed=self.removed):
            name = tidy(path.relative_to(folder).with_suffix("").as_posix()).casefold()
            if name.endswith(ending):
                first = found.setdefault(name.removesuffix(ending), path)
                if first != path:
                    raise InputError(f"{first} and {path} have the same name. Rename one of them.")
        return found

    def _pair(
        self, images: Path, masks: Path, image_ending: str = "", mask_ending: str = ""
    ) -> Pairs:
        pictures, labels = self._by_name(images, image_ending), self._by_name(masks, mask_ending)
        return self._matched(pictures, labels, images, masks, mask_ending)

    def _matched(
        self,
        pictures: dict[str, Path],
        labels: dict[str, Path],
        images: Path,
        masks: Path,
        ending: str,
    ) -> Pairs:
        """Pair each image with the mask of the same name, and refuse an image without a mask."""
        if not pictures:
            raise InputError(f"{images} holds no pictures. Add some, or remove the split.")
        shortened = {
            _MASK_ENDING.sub("", name): path
            for name, path in labels.items()
            if name not in pictures
        }
        gone = {
            name: masks / f"{name}.png" for name, path in pictures.items() if path in self.removed
        }
        mask_of = gone | shortened | labels
        if alone := [name for name in pictures if name not in mask_of]:
            more = f" Nor have {len(alone) - 1} more." if len(alone) > 1 else ""
            raise InputError(
                f"{pictures[alone[0]]} has no mask in {masks}.{more} "
                f"Add {alone[0]}{ending}.png there, or remove the picture."
            )
        pairs = {pictures[name]: mask_of[name] for name in sorted(pictures)}
        if unused := sorted(set(labels.values()) - set(pairs.values())):
            warnings.warn(
                f"{unused[0]} has no picture in {images}. Masks left out: {len(unused)}.",
                stacklevel=2,
            )
        return pairs


def _splits(root: Path) -> dict[str, Path]:
    return find_splits(root, loosely=True)


def _no_such_folder(folder: Path) -> InputError:
    return InputError(
        f"{folder} has no {'masks' if child(folder, *_IMAGES) else 'images'} folder. Lay the data "
        "out as train/images and train/masks (and so for val and test), as images and masks, as "
        "NAME.jpg beside NAME_mask.png, or as VOC, SegNet's CamVid or Cityscapes' leftImg8bit "
        "and gtFine are published."
    )
