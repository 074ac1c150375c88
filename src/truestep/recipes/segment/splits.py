"""Reading a segmentation data folder as checked pairs of images and masks, by split."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.garbage import no_full_collections
from truestep.recipes.common.holdout import Holdout, digest
from truestep.recipes.common.images import PixelRange, examine, image_size
from truestep.recipes.common.members import Location
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import tidy
from truestep.recipes.segment.classes import Classes, ClassList, read_class_list, settle_classes
from truestep.recipes.segment.layouts import advice_for, find_pairs
from truestep.recipes.segment.masks import (
    COLOUR,
    IGNORED,
    Mask,
    Survey,
    blurred,
    has_colours,
    is_pure,
    read_labels,
    spelt,
    stored_value,
    survey,
)
from truestep.recipes.segment.published import published_classes
from truestep.recipes.segment.settings import SegmentSettings
from truestep.recipes.segment.source import FoundFiles, Pairs, SegmentSource

logger = logging.getLogger("truestep")


@dataclass(frozen=True, slots=True)
class Pair:
    """An image file and its mask, with the `table` from mask values to class indices."""

    image: Path
    mask: Mask
    table: Mapping[int, int] = field(compare=False)
    rounded: bool = False
    """Whether each channel of the mask is rounded to 0 or 255."""

    def labels(self) -> np.ndarray:
        return read_labels(self.mask, self.table, rounded=self.rounded)


@dataclass(frozen=True)
class SegmentationData:
    """A segmentation data set whose images and masks have been checked.

    Attributes:
        splits: The pairs of "train", "val" and, if the data has it, "test".
        classes: The class names.
        table: The class index of each value that the masks store.
        training_pixels: The number of pixels of each class in the training masks.
    """

    splits: dict[str, list[Pair]]
    classes: list[str]
    table: dict[int, int]
    training_pixels: list[int]
    usual_size: tuple[int, int]
    """The most common image size, as (width, height)."""


@no_full_collections()
def read_segmentation_data(
    source: SegmentSource, holdout: Holdout, known: Classes | None
) -> SegmentationData | None:
    """Find the images and masks of `source`, check them all, and determine the classes.

    `known` has the run's classes, if the run has already started. When a run is scored on other
    data than its training data, and that data has no splits, all of it is "val". The result is
    None in a dry run that has left the masks packed.
    """
    root, settings, reader = source.tree.root, source.settings, source.reader
    found, training = find_pairs(source), source.training
    listed = found.classes or read_class_list(
        source.tree, [f for f in (found.root, root) if f.is_dir()]
    )
    source.tree.account(partial(advice_for, source.tree) if not found.is_sharded else "")
    if not reader.can_open:
        counts = (f"{len(pairs):,} {split}" for split, pairs in found.splits.items())
        logger.info("The shards' rows: %s.", ", ".join(counts))
        return None
    # DeepGlobe's authors warn that its masks' colours are not exact.
    rounded = found.published_as == "DeepGlobe" and _has_pure_values(listed, settings)
    pairs = {image: mask for files in found.splits.values() for image, mask in files.items()}
    surveys = _survey_all(pairs, reader, started=training and known is not None, rounded=rounded)
    classes = _classes(listed, found, surveys, settings, known)
    for mask, summary in surveys.items():
        _count_pixels(mask, summary, classes)  # It refuses a value that is no class.

    splits = {}
    for split, files in _with_validation(root, found.splits, reader, holdout, training).items():
        is_unwanted = reader.is_left_out if split == "train" else reader.is_bad
        splits[split] = [
            Pair(*pair, classes.table, rounded)
            for pair in files.items()
            if not is_unwanted(pair[0])
        ]
    masks = (pair.mask for pair in splits["train"] if pair.mask in surveys)
    counted = (_count_pixels(mask, surveys[mask], classes) for mask in masks)
    training_pixels = sum(counted, np.zeros(len(classes.names), dtype=np.int64)).tolist()
    if training and np.count_nonzero(training_pixels) < 2:
        raise InputError(
            f"the training masks in {root} hold fewer than two classes. {IGNORED} means 'ignore' "
            "here. If it is a class, list each class's value: mask_values=[0,255]"
        )
    if unseen := [name for name, n in zip(classes.names, training_pixels, strict=True) if not n]:
        warnings.warn(
            f"No training mask in {root} holds these classes: {', '.join(unseen)}.", stacklevel=2
        )
    sizes = Counter(summary.size for summary in surveys.values())
    return SegmentationData(
        splits, classes.names, classes.table, training_pixels, sizes.most_common(1)[0][0]
    )


def _has_pure_values(listed: ClassList | None, settings: SegmentSettings) -> bool:
    """Return whether the masks' values are given, and have only 0 and 255 in their channels."""
    given = [*map(stored_value, settings.mask_values or ())] or (listed and listed.values)
    return bool(given) and all(
        map(is_pure, [*(given or ()), *map(stored_value, settings.ignore_values)])
    )


def _survey_all(
    pairs: Pairs, reader: PictureReader, *, started: bool, rounded: bool
) -> dict[Mask, Survey]:
    """Check every image and mask, and return each readable mask's size and pixel counts.

    A pair with an unreadable file is reported to `reader`, and left out of the result. A mask of
    another size than its image raises `InputError`.
    """
    surveys = {}

    def examine_pair(image: Path, *, thoroughly: bool) -> PixelRange | None:
        stored = reader.locate(image)
        pixel_range, mask = examine(stored, thoroughly=thoroughly), pairs[image]
        summary, size = survey(mask, rounded=rounded), image_size(stored)
        if summary.size != size:
            raise InputError(
                f"{image} is {size[0]}x{size[1]} pixels, but its mask {mask} is "
                f"{summary.size[0]}x{summary.size[1]}. Give them one size."
            )
        surveys[mask] = summary
        return pixel_range

    reader.check(list(pairs), total=len(pairs), started=started, examine=examine_pair)
    if not surveys:
        raise InputError("the data holds no picture with a mask that can be read.")
    return {mask: surveys[mask] for mask in pairs.values() if mask in surveys}


def _classes(
    listed: ClassList | None,
    found: FoundFiles,
    surveys: dict[Mask, Survey],
    settings: SegmentSettings,
    known: Classes | None,
) -> Classes:
    """Return the class names and their mask values.

    A started run keeps its classes `known`, if they cover the masks and no setting or class list
    says otherwise. Else they are those of a recognised published data set, or of `settle_classes`.
    """
    if known and listed and known.names == listed.lines:
        listed = None  # The run took these lines whole, so "0 sky" is a name and has no value.
    chosen = [stored_value(value) for value in settings.mask_values or ()]
    given = chosen or (listed and listed.values) or ()
    by_colour = max(given, default=0) >= COLOUR or any(
        has_colours(s.counts) for s in surveys.values()
    )
    stored = {value for summary in surveys.values() for value in summary.pixels(by_colour)}
    jpeg = next((mask for mask, summary in surveys.items() if summary.is_jpeg), None)
    if jpeg and not (stored <= {0, IGNORED} and (known or IGNORED in stored)):
        raise blurred(jpeg)
    coloured = [mask for mask, summary in surveys.items() if summary.mode in ("RGB", "RGBA")]
    if not given and 0 < len(coloured) < len(surveys) and not stored <= {0, IGNORED}:
        raise InputError(
            f"{coloured[0]} is a picture of mode {surveys[coloured[0]].mode}, but other masks "
            "hold class numbers. Save them all in one way, or set mask_values."
        )
    if (
        known
        and not given
        and (listed is None or listed.names == known.names)
        and stored <= known.table.keys()
    ):
        return known
    classes = None if chosen else published_classes(found, stored, listed)
    if classes and settings.num_classes in (None, len(classes.names)):
        classes = classes.ignoring([stored_value(value) for value in settings.ignore_values])
    else:
        classes = settle_classes(stored, listed, settings, found.root)
    if any(value != label for value, label in classes.table.items()):
        logger.info("From %s, the masks' values are: %s.", classes.source, classes.describe())
    return classes


def _count_pixels(mask: Mask, summary: Survey, classes: Classes) -> np.ndarray:
    """Return the number of pixels of each class in one mask. Refuse a value that is unknown."""
    counts = np.zeros(IGNORED + 1, dtype=np.int64)
    pixels = summary.pixels(has_colours(classes.table))
    if unknown := sorted(pixels.keys() - classes.table.keys()):
        held = f"the label {spelt(unknown[-1])}"
        if not 0 <= unknown[-1] <= IGNORED and not has_colours(pixels):
            held = f"values from {min(pixels)} to {max(pixels)}"
        raise InputError(
            f"{mask} holds {held}, but {classes.source} gives {len(classes.names)} classes: "
            f"{classes.describe()[:300]}. Add the class, list each class's value in mask_values, "
            "or put this one in ignore_values."
        )
    for value, count in pixels.items():
        counts[classes.table[value]] += count
    return counts[: len(classes.names)]


def _with_validation(
    root: Path, splits: dict[str, Pairs], reader: PictureReader, holdout: Holdout, training: bool
) -> dict[str, Pairs]:
    """Return `splits` with a "val" split, adding one if the data has none.

    The test split is used if there is one. Otherwise a tenth of the training pairs is held out, or,
    when a run is scored on data that it was not trained on, all pairs are used.
    """
    pairs = list(splits["train"].items())
    names = [tidy(reader.name_of(image)) for image, _ in pairs]

    def contents(index: int) -> Location:
        return reader.locate(pairs[index][0])

    def sort_key(index: int) -> str:
        # A picture in a shard counts by its name in the plain layout, however data is sharded.
        image = pairs[index][0]
        return digest(f"images/{tidy(image.name)}" if reader.is_in_shard(image) else names[index])

    if len(splits) > 1:
        holdout.remember(names, contents)
        if "val" not in splits:
            logger.info("%s has no val split, so test serves as that too.", root)
        return splits if "val" in splits else splits | {"val": splits["test"]}
    if not (training or holdout.was_chosen_from(names, contents)):
        return splits | {"val": splits["train"]}

    def a_tenth() -> list[int]:
        shuffled = sorted(range(len(pairs)), key=sort_key)
        return shuffled[: math.ceil(len(pairs) / 10)]

    held = holdout.choose(names, a_tenth, contents)
    logger.info(
        "%s has no val split, so a tenth is held out: %d of %d.", root, len(held), len(pairs)
    )
    return {
        "train": dict(pair for index, pair in enumerate(pairs) if index not in held),
        "val": dict(pairs[index] for index in sorted(held)),
    }
