"""What a layout of segmentation data is given, and what it finds."""

from dataclasses import dataclass
from pathlib import Path

from truestep.recipes.common.layouts import Source
from truestep.recipes.segment.classes import ClassList
from truestep.recipes.segment.masks import Mask
from truestep.recipes.segment.settings import SegmentSettings

Pairs = dict[Path, Mask]
"""A map from each image file to its mask."""


@dataclass
class SegmentSource(Source[SegmentSettings]):
    """The data that `segment` was given. `known` has the run's class names, once it has started."""

    known: list[str] | None


@dataclass
class FoundFiles:
    """The images and masks that a layout has found.

    Attributes:
        root: The folder that has the layout, which may lie below `--data`.
        splits: The pairs of "train", and of "val" and "test" if the data has them.
        published_as: "Cityscapes", "VOC", "SegNet" or "DeepGlobe", for that data set's layout.
        classes: The classes, if the layout gives them. A file such as `classes.txt` is then unread.
        is_sharded: Whether the pairs lie in shards, which the layout itself reports to the tree.
    """

    root: Path
    splits: dict[str, Pairs]
    published_as: str | None = None
    classes: ClassList | None = None
    is_sharded: bool = False
