"""From the user's data to classes, training pictures and validation pictures."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from truestep.errors import InputError
from truestep.recipes.classify import layouts
from truestep.recipes.classify.label_tables import Labelled
from truestep.recipes.classify.own_data import OwnPictures, read_own
from truestep.recipes.classify.packed import by_split, packed_files, read_packed_splits
from truestep.recipes.classify.pictures import (
    Label,
    PictureFiles,
    PictureRecords,
    Pictures,
    Splits,
    count_classes,
)
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.common.folders import subfolders
from truestep.recipes.common.holdout import Holdout, digest
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import some, tidy

logger = logging.getLogger("truestep")

_MOST_RECORDS_COUNTED = 20_000
"""Counting the labels of MindRecord files reads their pictures too."""


@dataclass
class SplitReader:
    """Reads the data of one command.

    Attributes:
        training: False for other data than the run's. If that has one split, all is validation.
        known: The classes of the run, once it has started.
        multi_label: Whether that run has several labels a picture.
    """

    settings: ClassifySettings
    reader: PictureReader
    holdout: Holdout
    training: bool = True
    known: list[str] | None = None
    multi_label: bool = False

    def read(self, path: Path | None) -> Splits:
        root = path.parent if path and path.is_file() else path or Path()
        self._removed = self.reader.begin(root, own_data=self.training)
        if self.settings.dataset:
            classes, parts = self._read_own(self.settings.dataset, path)
        else:
            assert path is not None
            classes, parts = self._read_files(path)
        if len(classes) < 2:
            raise InputError(f"{root} has only the class {classes[0]!r}. Add at least one more.")
        files = [
            Path(p) for part in parts.values() if isinstance(part, PictureFiles) for p in part.paths
        ]
        self.reader.check(
            files if self.settings.check_images else [p for p in files if self.reader.is_bad(p)],
            total=sum(map(len, parts.values())),
            started=self.training and self.known is not None,
        )

        train, val = parts["train"], parts.get("val") or parts.get("test")
        if val is None and not self.training:
            train, val = train.take([]), train
        elif val is None:
            train, val = self._hold_out(train, root)
        test = parts.get("test")
        return Splits(
            classes,
            _without(train, self.reader.is_left_out),
            _without(val, self.reader.is_bad),
            test and _without(test, self.reader.is_bad),
            self.multi_label,
        )

    def _read_own(self, reference: str, root: Path | None) -> tuple[list[str], dict[str, Pictures]]:
        wanted = ["train", "val", *(["test"] if self.settings.score_on == "test" else [])]
        read = {split: read_own(reference, root, split, self.reader) for split in wanted}
        parts = {split: pictures for split, (pictures, _) in read.items() if pictures}
        if "train" not in parts:
            raise InputError(f"{reference} gives no data set for the split 'train'.")
        count = 1 + max(max(pictures.labels) for pictures in parts.values())
        classes = read["train"][1] or [str(label) for label in range(count)]
        if count > len(classes) or any(own not in (None, classes) for _, own in read.values()):
            raise InputError(f"the splits of {reference} have different classes.")
        return classes, dict(parts)

    def _read_files(self, path: Path) -> tuple[list[str], dict[str, Pictures]]:
        if path.is_file() and path.suffix.lower() in (".csv", ".tsv"):
            return self._from_tables(path.parent, [path], needed=True) or ([], {})
        root = layouts.unwrapped(path)
        for place in dict.fromkeys([path, root]):
            tables = layouts.find_tables(place, self.settings)
            needed = self.settings.labels is not None or len(subfolders(root)) < 2
            if tables and (found := self._from_tables(place, tables, needed=needed)):
                return found

        if files := packed_files(root):
            train_files, val_files = by_split(files)
            if not (train_files or self.training):
                train_files, val_files = val_files, []
            if not train_files:
                raise InputError(
                    f"{root} holds no training file, only {val_files[0].name}. Add it."
                )
            return self._from_packed(root, train_files, val_files)
        folders = layouts.split_folders(root, self.settings, training=self.training)
        if files := packed_files(folders["train"]):
            held = folders.get("val") or folders.get("test")
            if held and not packed_files(held):
                raise InputError(f"{held} holds no file like {files[0]}. Add it.")
            return self._from_packed(root, files, packed_files(held) if held else [])
        return self._numbered(layouts.read_folders(root, folders, self.settings, self._removed))

    def _from_tables(
        self, root: Path, tables: list[Path], *, needed: bool
    ) -> tuple[list[str], dict[str, Pictures]] | None:
        listing = layouts.read_labelled(root, tables, self.settings)
        if listing is None and needed and not packed_files(layouts.unwrapped(root)):
            raise InputError(
                f"{tables[0]} must have a column that names pictures in or below {root}, and a "
                "column of labels."
            )
        return self._numbered(listing) if listing else None

    def _from_packed(
        self, root: Path, train_files: list[Path], val_files: list[Path]
    ) -> tuple[list[str], dict[str, Pictures]]:
        count = self.settings.num_classes
        classes, train, val = read_packed_splits(root, train_files, val_files, count)
        return classes, {"train": train} | ({"val": val} if val else {})

    def _numbered(self, listing: layouts.Listing) -> tuple[list[str], dict[str, Pictures]]:
        """Data that lacks some of the run's classes still gets the run's numbers."""
        fits_run = self.known is not None and set(listing.classes) <= set(self.known)
        classes = self.known if self.known and fits_run and not self.training else listing.classes
        if self.known is not None and listing.multi_label and not self.multi_label:
            raise InputError("the data has several labels a picture, but the run has one.")
        self.multi_label |= listing.multi_label or bool(self.settings.multi_label)
        numbers = {name: number for number, name in enumerate(classes)}

        def label(names: tuple[str, ...]) -> Label:
            if not self.multi_label:
                return numbers[names[0]]
            row = torch.zeros(len(classes))
            row[[numbers[name] for name in names]] = 1
            return row

        def files(labelled: Labelled) -> PictureFiles:
            labels = {names: label(names) for names in set(labelled.values())}
            paths = [str(path) for path in labelled]
            return PictureFiles(paths, [labels[names] for names in labelled.values()], self.reader)

        return classes, {split: files(labelled) for split, labelled in listing.splits.items()}

    def _hold_out(self, pictures: Pictures, root: Path) -> tuple[Pictures, Pictures]:
        """The same on every machine and seed. Each class keeps at least one picture to train on."""

        def by_place(index: int) -> int:
            return zlib.crc32(b"%d" % index)

        if isinstance(pictures, PictureFiles):
            names = [tidy(pictures.sample_name(index)) for index in range(len(pictures))]
            held = self.holdout.choose(
                names, lambda: self._first_of_each(pictures, lambda index: digest(names[index]))
            )
        else:
            held = set(self._first_of_each(pictures, by_place))
        if not held:
            raise InputError(
                f"{root} has too few pictures to hold some out for validation. "
                "Add more of each class."
            )
        share = f"{len(held)} of the {len(pictures)} pictures"
        logger.info("There is no validation split, so %s are held out (see holdout).", share)
        kept = [index for index in range(len(pictures)) if index not in held]
        return pictures.take(kept), pictures.take(sorted(held))

    def _first_of_each(self, pictures: Pictures, rank: Callable[[int], Any]) -> Iterator[int]:
        by_class = isinstance(pictures, PictureFiles | OwnPictures) and not self.multi_label
        groups: dict[Label, list[int]] = defaultdict(list)
        for index in range(len(pictures)):
            groups[pictures.label(index) if by_class else 0].append(index)
        for group in groups.values():
            count = min(max(round(self.settings.holdout * len(group)), 1), len(group) - 1)
            yield from sorted(group, key=rank)[:count]


def _without(pictures: Pictures, is_unwanted: Callable[[Path], bool]) -> Pictures:
    return pictures.without(is_unwanted) if isinstance(pictures, PictureFiles) else pictures


def show_counts(splits: Splits) -> None:
    """Log the classes and their numbers of pictures, so that a misread layout shows at once."""
    classes, sizes = splits.classes, (len(splits.train), len(splits.val))
    logger.info("%d classes, %d training and %d validation pictures.", len(classes), *sizes)
    if splits.multi_label:
        logger.info("A picture can have several labels (see multi_label).")
    if isinstance(splits.train, PictureRecords) and sum(sizes) > _MOST_RECORDS_COUNTED:
        logger.info("The classes are %s.", some(classes))
        return
    train, val = (count_classes(part, len(classes)) for part in (splits.train, splits.val))
    rows = [f"{name} {own} + {held}" for name, own, held in zip(classes, train, val, strict=True)]
    if len(rows) > 24:
        rows = [*rows[:16], f"... ({min(train)} to {max(train)} a class) ...", *rows[-4:]]
    logger.info("By class, training + validation: %s.", ", ".join(rows))
    for split, counts in (("training", train), ("validation", val)):
        missing = [name for name, count in zip(classes, counts, strict=True) if not count]
        if missing and any(counts):
            logger.warning("No %s picture has these classes: %s.", split, some(missing))
