"""What a layout of classification data is given, and what it returns."""

import logging
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError, did_you_mean
from truestep.recipes.classify.packed import packed_files
from truestep.recipes.classify.pictures import Pictures
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.folders import find_splits, list_images
from truestep.recipes.common.layouts import Source
from truestep.recipes.common.text import plain_spaces

logger = logging.getLogger("truestep")

PICTURE_FOLDERS = ("images", "imgs", "jpegimages")
"""The names of folders that hold the pictures of all classes."""

Labelled = dict[Path, tuple[str, ...]]
"""The class names of each image file."""


@dataclass
class Listing:
    """A data set's classes, and each split's labelled image files. Only "train" always exists."""

    classes: list[str]
    splits: dict[str, Labelled]
    multi_label: bool = False


class Loaded(NamedTuple):
    """A data set's classes, and each split's images, if those are not a file each."""

    classes: list[str]
    splits: dict[str, Pictures]


@dataclass
class ClassifySource(Source[ClassifySettings]):
    """The data of `classify`.

    Attributes:
        known: The run's classes, or none if the run has not started.
        multi_label: Whether the run has started with several labels a picture.
    """

    known: frozenset[str]
    multi_label: bool

    @cached_property
    def root(self) -> Path:
        """The data's folder, or its only subfolder, which unpacking an archive often adds."""
        tree, top = self.tree, self.tree.root
        if not top.is_dir():
            return top
        folders = tree.folders(top)
        is_held = find_splits(top, loosely=False, tree=tree).keys() - {"train"}
        if len(folders) != 1 or is_held or packed_files(tree.files(top)):
            return top
        files = tree.files(folders[0])
        has_table = any(path.suffix.lower() in (".csv", ".tsv") for path in files)
        return folders[0] if tree.folders(folders[0]) or has_table or packed_files(files) else top

    @cached_property
    def all_pictures(self) -> list[Path]:
        return list_images(self.tree.root, tree=self.tree)

    def named_folder(self, split: str) -> Path | None:
        """Return the folder that the setting `train_split` or `val_split` names, if it is set."""
        name = getattr(self.settings, f"{split}_split")
        if not isinstance(name, str):
            return None
        if not (self.root / name).is_dir():
            hint = did_you_mean(name, [folder.name for folder in self.tree.folders(self.root)])
            raise InputError(f"{split}_split={name}: {self.root} has no such folder.{hint}")
        return self.root / name

    def leave_out_split(self, split: str) -> None:
        """Report a split without labels. Test splits are often published so, but others are not."""
        if split == "val" and self.settings.val_split is not False:
            repair = "Add them or, to hold out training pictures, set val_split=false."
            self.tree.disagree(f"The val split of {self.path} has no labels.", repair)
        logger.info("The %s split has no labels, so it is left out.", split)

    def leave_out(self, blank: Sequence[Path], total: int, repair: str = "") -> None:
        """Report the pictures without a label among the `total` of a split, and stop at many."""
        if not blank:
            return
        name = self.tree.name_of(blank[0])
        fault = f"{len(blank):,} of a split's {total:,} pictures have no label, such as {name}."
        self.check_share(len(blank) / total, fault, repair)
        logger.warning("%s They are left out.", fault)

    def class_names(self, labels: Iterable[str], *, loosely: bool = False) -> dict[str, str]:
        """Return the class that each of `labels` means.

        Labels that differ only in their spaces are one class, with the commonest spelling. With
        `loosely`, so are those that differ in letter case, in the width of characters or in a final
        full stop. A started run keeps the spellings of its classes.
        """

        def key(label: str) -> str:
            loose = unicodedata.normalize("NFKC", label).casefold().removesuffix(".")
            return plain_spaces(loose if loosely else label)

        commonest_last = [label for label, _ in reversed(Counter(labels).most_common())]
        names = {key(label): plain_spaces(label) for label in commonest_last}
        names |= {key(name): name for name in sorted(self.known)}
        return {
            label: label if label in self.known else names[key(label)] for label in commonest_last
        }
