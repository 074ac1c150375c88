"""Reading the user's classification data as classes and splits of images."""

import logging
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from truestep.errors import InputError
from truestep.recipes.classify.layouts import LAYOUTS
from truestep.recipes.classify.pictures import (
    Label,
    PictureFiles,
    PictureRecords,
    Pictures,
    Splits,
    count_classes,
)
from truestep.recipes.classify.settings import ClassifySettings
from truestep.recipes.classify.source import ClassifySource, Labelled, Listing
from truestep.recipes.classify.table_search import TABLE_SUFFIXES
from truestep.recipes.classify.user_dataset import UserPictures, read_user_dataset
from truestep.recipes.common.files import Conflict, RunFiles
from truestep.recipes.common.garbage import no_full_collections
from truestep.recipes.common.holdout import SAMPLE_FILE_NAME, Contents, Holdout, digest
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.layouts import first_fit
from truestep.recipes.common.reader import PictureReader
from truestep.recipes.common.text import some, tidy

logger = logging.getLogger("truestep")

_MOST_RECORDS_COUNTED = 20_000
"""Above this many records, classes are not counted, since that would read every image."""


@dataclass
class SplitReader:
    """A reader that finds the classes and splits of classification data, in any known layout.

    Attributes:
        training: False when a run is scored on data in another place. Data with only one split is
            then all used for validation, unless it is the run's training data.
        known: The run's classes, if the run has already started.
        multi_label: Whether the run is multi-label. `read` also sets it from the data.
    """

    settings: ClassifySettings
    reader: PictureReader
    holdout: Holdout
    files: RunFiles
    training: bool = True
    known: list[str] | None = None
    multi_label: bool = False

    @no_full_collections()
    def read(self, path: Path | None) -> Splits:
        root = path.parent if path and path.is_file() else path or Path()
        self._removed = self.reader.begin(root, own_data=self.training)
        if self.settings.dataset:
            classes, parts = self._read_user_dataset(self.settings.dataset, path)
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
        test = parts.get("test")
        if val is None and not isinstance(train, PictureFiles):
            self._sign_training_data(path)
        if not self.training and (val is None or self.settings.val_split is False):
            if self.holdout.was_chosen_from(*_identities(train)):
                val = test = None
            elif val is None:
                train, val = train.take([]), train
        elif val is not None and self.holdout.needs_items:
            self.holdout.remember(*_identities(train))
        if val is None:
            train, val = self._hold_out(train, root, classes)
        return Splits(
            classes,
            _without(train, self.reader.is_left_out),
            _without(val, self.reader.is_bad),
            test and _without(test, self.reader.is_bad),
            self.multi_label,
        )

    def _sign_training_data(self, path: Path | None) -> None:
        """Take the held-out rows' signatures from the training data, if the run has saved none.

        Without them, the rows at `path` are held out by their numbers, which is right only if they
        are the run's rows in the same order.
        """
        files, data = self.files, self.files.training_data
        if not files.data_rule or files.has(SAMPLE_FILE_NAME) or data == path:
            return
        if data:
            logger.info("Reading the run's training data, to compare with it.")
            reader, holdout = PictureReader(self.settings, files), Holdout(files)
            with suppress(InputError):  # That folder may hold other files by now.
                replace(self, reader=reader, holdout=holdout, training=True).read(data)
                holdout.lend()
        if files.conflicts is not None and not files.read_json(SAMPLE_FILE_NAME):
            cause = f"The run knows its validation rows only by their numbers in {path}."
            repair = (
                "Those rows differ there, so training rows could be scored. Use the run's data in "
                "its first order or, for other data, add a split called val."
            )
            files.conflicts.append(Conflict(cause, repair, is_fault=False))

    def _read_user_dataset(
        self, reference: str, root: Path | None
    ) -> tuple[list[str], dict[str, Pictures]]:
        if self.settings.ignore_files:
            logger.warning("ignore_files has no effect, since %s lists the files.", reference)
        wanted = ["train", "val", *(["test"] if self.settings.score_on == "test" else [])]
        read = {split: read_user_dataset(reference, root, split, self.reader) for split in wanted}
        parts = {split: pictures for split, (pictures, _) in read.items() if pictures}
        if "train" not in parts:
            raise InputError(f"{reference} gives no data set for the split 'train'.")
        count = 1 + max(max(pictures.labels) for pictures in parts.values())
        classes = read["train"][1] or [str(label) for label in range(count)]
        if count > len(classes) or any(names not in (None, classes) for _, names in read.values()):
            raise InputError(f"the splits of {reference} have different classes.")
        return classes, dict(parts)

    def _read_files(self, path: Path) -> tuple[list[str], dict[str, Pictures]]:
        is_table = path.is_file() and path.suffix.lower() in TABLE_SUFFIXES
        tree = Inventory(path.parent if is_table else path, self.settings.ignore_files, self.files)
        source = ClassifySource(
            path,
            tree,
            self.settings,
            self.reader,
            self.training,
            self._removed,
            frozenset(self.known or ()),
            self.multi_label,
        )
        found = first_fit(LAYOUTS, source)
        assert found is not None  # The last layout fits all data, or refuses it.
        if isinstance(found, Listing) and self.training:
            _check_scored_classes(tree, found)
        tree.account()
        return self._numbered(found) if isinstance(found, Listing) else found

    def _numbered(self, listing: Listing) -> tuple[list[str], dict[str, Pictures]]:
        """Return the classes, and each split's image files with their labels as class indices.

        When a run is scored on other data that has only some of its classes, the run's class
        indices are kept.
        """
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

    def _hold_out(
        self, pictures: Pictures, root: Path, classes: list[str]
    ) -> tuple[Pictures, Pictures]:
        """Split `pictures` into (training, validation), independently of machine and seed.

        If the images are single-label files or come from a user's dataset, each class is split
        separately and keeps at least one training image.
        """
        names, contents = _identities(pictures)

        def sort_key(index: int) -> int | str:
            if not isinstance(pictures, PictureFiles):
                return zlib.crc32(b"%d" % index)
            label, name = pictures.labels[index], names[index]
            if isinstance(label, int) and (
                self.reader.is_in_shard(pictures.paths[index])
                or classes[label] not in name.split("/")[:-1]
            ):
                # Its name in class folders, so the choice doesn't depend on the data's layout.
                name = f"{classes[label]}/{name.rpartition('/')[2]}"
            return digest(name)

        held = self.holdout.choose(
            names, lambda: self._lowest_of_each_class(pictures, sort_key), contents
        )
        if not held:
            raise InputError(
                f"{root} has too few pictures to hold some out for validation. "
                f"Add more of each of its {len(classes):,} classes."
            )
        share = f"{len(held)} of the {len(pictures)} pictures"
        logger.info("There is no validation split, so %s are held out (see holdout).", share)
        kept = [index for index in range(len(pictures)) if index not in held]
        return pictures.take(kept), pictures.take(sorted(held))

    def _lowest_of_each_class(
        self, pictures: Pictures, sort_key: Callable[[int], Any]
    ) -> Iterator[int]:
        """Yield the indices to hold out: in each class, the `holdout` share with the lowest key.

        Packed or multi-label data is treated as one class.
        """
        by_class = isinstance(pictures, PictureFiles | UserPictures) and not self.multi_label
        groups: dict[Label, list[int]] = defaultdict(list)
        for index in range(len(pictures)):
            groups[pictures.label(index) if by_class else 0].append(index)
        for group in groups.values():
            count = min(max(round(self.settings.holdout * len(group)), 1), len(group) - 1)
            yield from sorted(group, key=sort_key)[:count]


def _check_scored_classes(tree: Inventory, listing: Listing) -> None:
    """Stop if most pictures of a scored split have only classes that no training picture has."""
    trained = set[str]().union(*set(listing.splits["train"].values()))
    for split, labelled in listing.splits.items():
        unseen = [names for names in labelled.values() if names and trained.isdisjoint(names)]
        if 2 * len(unseen) > len(labelled):
            tree.disagree(
                f"Most {split} pictures have labels such as {unseen[0][0]!r}, but the training "
                f"pictures have {some(sorted(trained))}.",
                "Write them alike or, to hold out training pictures, set val_split=false.",
            )


def _identities(pictures: Pictures) -> tuple[list[str], Contents]:
    """Return each image's name, and a function from an index to that image's file or bytes.

    `Holdout` uses them to record which images are held out for validation. An image that is not a
    separate file is named by its index.
    """
    indices = range(len(pictures))
    if isinstance(pictures, PictureFiles):
        names = [tidy(pictures.sample_name(index)) for index in indices]
        return names, lambda index: pictures.reader.locate(Path(pictures.paths[index]))
    if isinstance(pictures, PictureRecords):
        return list(map(str, indices)), lambda index: pictures.read(index)[0]
    return list(map(str, indices)), lambda index: pictures[index][0].tobytes()


def _without(pictures: Pictures, is_unwanted: Callable[[Path], bool]) -> Pictures:
    return pictures.without(is_unwanted) if isinstance(pictures, PictureFiles) else pictures


def show_counts(splits: Splits) -> None:
    """Log each class's number of images, so that a misread layout is noticed at once."""
    classes, sizes = splits.classes, (len(splits.train), len(splits.val))
    logger.info("%d classes, %d training and %d validation pictures.", len(classes), *sizes)
    if splits.multi_label:
        logger.info("A picture can have several labels (see multi_label).")
    if isinstance(splits.train, PictureRecords) and sum(sizes) > _MOST_RECORDS_COUNTED:
        logger.info("The classes are %s.", some(classes))
        return
    train, val = (count_classes(part, len(classes)) for part in (splits.train, splits.val))
    rows = [f"{name} {n} + {held}" for name, n, held in zip(classes, train, val, strict=True)]
    if len(rows) > 24:
        rows = [*rows[:16], f"... ({min(train)} to {max(train)} a class) ...", *rows[-4:]]
    logger.info("By class, training + validation: %s.", ", ".join(rows))
    for split, counts in (("training", train), ("validation", val)):
        missing = [name for name, count in zip(classes, counts, strict=True) if not count]
        if missing and any(counts):
            logger.warning("No %s picture has these classes: %s.", split, some(missing))
