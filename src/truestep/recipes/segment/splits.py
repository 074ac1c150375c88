"""From a data folder to checked pairs of pictures and masks, by split."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.holdout import Holdout, digest
from truestep.recipes.common.images import PixelRange, examine, image_size
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import tidy
from truestep.recipes.segment.classes import Classes, read_class_list, settle_classes
from truestep.recipes.segment.layouts import Finder, Found, Pairs
from truestep.recipes.segment.masks import (
    COLOUR,
    IGNORED,
    Survey,
    has_colours,
    read_labels,
    spelt,
    stored_value,
    survey,
)
from truestep.recipes.segment.published import published_classes
from truestep.recipes.segment.settings import SegmentSettings

logger = logging.getLogger("truestep")


@dataclass(frozen=True)
class Pair:
    """The files of a picture and of its mask, and the class number of each stored value."""

    image: Path
    mask: Path
    table: Mapping[int, int] = field(compare=False)

    def labels(self) -> np.ndarray:
        return read_labels(self.mask, self.table)


@dataclass(frozen=True)
class Layout:
    """A checked data set. `splits` has "train" and "val", and "test" if the data does."""

    splits: dict[str, list[Pair]]
    classes: list[str]
    table: dict[int, int]
    training_pixels: list[int]
    usual_size: tuple[int, int]
    """The commonest (width, height)."""


def read_layout(
    root: Path,
    settings: SegmentSettings,
    reader: PictureReader,
    holdout: Holdout,
    *,
    known: Classes | None = None,
    training: bool = True,
) -> Layout:
    """Reads every mask, and checks every picture.

    Args:
        known: The classes of the run, once it has started.
        training: False for other data than the run's. If that has no splits, all is "val".
    """
    found = Finder(reader.begin(root, own_data=training)).find(root)
    pairs = {image: mask for own in found.splits.values() for image, mask in own.items()}
    surveys = _survey_all(pairs, reader, started=training and known is not None)
    classes = _classes([found.root, root], found, surveys, settings, known)
    pixels = {mask: _count_pixels(mask, own, classes) for mask, own in surveys.items()}

    splits = {}
    for split, own in _with_validation(root, found.splits, reader, holdout, training).items():
        is_unwanted = reader.is_left_out if split == "train" else reader.is_bad
        splits[split] = [
            Pair(*pair, classes.table) for pair in own.items() if not is_unwanted(pair[0])
        ]
    counted = [pixels[pair.mask] for pair in splits["train"] if pair.mask in pixels]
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
    sizes = Counter(own.size for own in surveys.values())
    return Layout(splits, classes.names, classes.table, training_pixels, sizes.most_common(1)[0][0])


def _survey_all(pairs: Pairs, reader: PictureReader, *, started: bool) -> dict[Path, Survey]:
    """What each mask holds. A pair with a file that can't be read is a bad picture."""
    surveys = {}

    def examine_pair(image: Path, *, thoroughly: bool) -> PixelRange | None:
        pixel_range, mask = examine(image, thoroughly=thoroughly), pairs[image]
        own, size = survey(mask), image_size(image)
        if own.size != size:
            raise InputError(
                f"{image} is {size[0]}x{size[1]} pixels, but its mask {mask} is "
                f"{own.size[0]}x{own.size[1]}. Give them one size."
            )
        surveys[mask] = own
        return pixel_range

    reader.check(list(pairs), total=len(pairs), started=started, examine=examine_pair)
    if not surveys:
        raise InputError("the data holds no picture with a mask that can be read.")
    return {mask: surveys[mask] for mask in pairs.values() if mask in surveys}


def _classes(
    folders: list[Path],
    found: Found,
    surveys: dict[Path, Survey],
    settings: SegmentSettings,
    known: Classes | None,
) -> Classes:
    listed = read_class_list(folders)
    if known and listed and known.names == listed.lines:
        listed = None  # It is the run's own list, in which "0 sky" is a name and not a value.
    chosen = [stored_value(value) for value in settings.mask_values or ()]
    given = chosen or (listed and listed.values) or ()
    by_colour = max(given, default=0) >= COLOUR or any(
        has_colours(s.counts) for s in surveys.values()
    )
    stored = {value for own in surveys.values() for value in own.pixels(by_colour)}
    coloured = [mask for mask, own in surveys.items() if own.mode in ("RGB", "RGBA")]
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


def _count_pixels(mask: Path, own: Survey, classes: Classes) -> np.ndarray:
    counts = np.zeros(IGNORED + 1, dtype=np.int64)
    pixels = own.pixels(has_colours(classes.table))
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
    if "val" in splits:
        return splits
    if "test" in splits:
        logger.info("%s has no val split, so test serves as that too.", root)
        return splits | {"val": splits["test"]}
    if not training:
        return splits | {"val": splits["train"]}
    pairs = list(splits["train"].items())
    names = [tidy(reader.name_of(image)) for image, _ in pairs]

    def a_tenth() -> list[int]:
        shuffled = sorted(range(len(pairs)), key=lambda place: digest(names[place]))
        return shuffled[: math.ceil(len(pairs) / 10)]

    held = holdout.choose(names, a_tenth)
    logger.info(
        "%s has no val split, so a tenth is held out: %d of %d.", root, len(held), len(pairs)
    )
    return {
        "train": dict(pair for place, pair in enumerate(pairs) if place not in held),
        "val": dict(pairs[place] for place in sorted(held)),
    }
