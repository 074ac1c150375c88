"""The interface of a layout, which is one way to arrange pictures and their labels in files."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from truestep.recipes.common.folders import has_suffix, list_images
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.reader import PictureReader, PictureSettings

S = TypeVar("S", bound=PictureSettings)
Given = TypeVar("Given")
Found = TypeVar("Found")


@dataclass
class Source(Generic[S]):
    """The data that a recipe was given, with all that a layout needs in order to read it.

    Attributes:
        path: The folder or file that `--data` names.
        tree: The data's files. A layout lists them through it, and tells it which ones it read.
        training: False when a run is scored on other data than its training data.
        removed: The unreadable pictures that the user has deleted since the run began. They are
            still listed, so that the other pictures keep their indices when the run resumes.
    """

    path: Path
    tree: Inventory
    settings: S
    reader: PictureReader
    training: bool
    removed: Sequence[Path]

    def pictures(self, folder: Path) -> list[Path]:
        """Return the pictures in and below `folder`, including the removed pictures."""
        return list_images(folder, removed=self.removed, tree=self.tree)

    def check_share(self, share: float, fault: str, repair: str = "") -> None:
        """Stop if a larger `share` of a split can't be used than `max_bad_pictures` allows."""
        if share > self.settings.max_bad_pictures:
            key = f"max_bad_pictures={math.ceil(100 * share) / 100:g}"
            self.tree.disagree(fault, f"{repair}To leave them out, set {key}")

    def ignored_pictures(self) -> list[Path]:
        """Return the pictures that `ignore_files` leaves out, which a table may still name."""
        matched = [path for paths in self.tree.ignored.values() for path in paths]
        inside = [picture for path in matched if path.is_dir() for picture in list_images(path)]
        return [path for path in matched if has_suffix(path.name)] + inside


Layout = Callable[[Given], Found | None]
"""A function that reads a `Source`, or returns None if the data does not have its layout.

It raises `InputError` if the data has its layout but is faulty or ambiguous.
"""


def first_fit(layouts: Iterable[Layout[Given, Found]], source: Given) -> Found | None:
    """Return what the first of `layouts` that fits reads from `source`, or None if none fits."""
    return next((found for layout in layouts if (found := layout(source)) is not None), None)
