"""A data set in shards, as columns of each split."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from itertools import chain, compress
from pathlib import Path
from typing import Any, TypeVar

from rich.filesize import decimal

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.folders import has_suffix, split_in
from truestep.recipes.common.layouts import Source
from truestep.recipes.common.members import Location
from truestep.recipes.common.shards import cache
from truestep.recipes.common.shards.on_disk import local_splits
from truestep.recipes.common.shards.on_hub import hub_file, hub_splits
from truestep.recipes.common.shards.settings import ShardSettings
from truestep.recipes.common.shards.shard import Shard
from truestep.recipes.common.tables import (
    FILE_HEADING,
    SPLIT_HEADINGS,
    holds_only_splits,
    plain_heading,
    splits_of_cells,
)
from truestep.recipes.common.text import some

logger = logging.getLogger("truestep")

S = TypeVar("S", bound=ShardSettings)

PICTURE_COLUMNS = ("image", "img", "picture", "pixel_values", "jpg", "jpeg", "webp")
MOST_BYTES_IN_A_DRY_RUN = 32 << 20


class ShardedData:
    """The rows of a data set in shards, by split. A split is fetched when it is first used.

    Args:
        groups: A function that returns the shards of each split, by the data's name for the split.

    Attributes:
        origin: The data's folder, file or name on the Hub.
        columns: The columns of the first training shard.
    """

    def __init__(self, source: Source[S], groups: dict[str, Callable[[], list[Shard]]]) -> None:
        settings = source.settings
        self.origin, self._groups, self._reader = source.path, groups, source.reader
        self._tree = None if settings.hub_name else source.tree
        self._names = _choose_splits(list(groups), self.origin, settings, source.training)
        self._shards: dict[str, list[Shard]] = {}
        self._selected: dict[str, list[bool]] = {}
        self._left_out = dict.fromkeys(groups, "in no split that is used")
        scored = "val" if "val" in self._names else "test"
        for key, split in (("train_split", "train"), ("val_split", scored)):
            if getattr(settings, key) is None:
                self._check_whole(split, key)
        self.columns = self.shards("train")[0].columns()
        if settings.split_column or (settings.split_column is None and not settings.train_split):
            self._follow_split_column(settings.split_column, source.training)
        # The folders inside a tar shard may name splits too.
        is_whole = self.splits == ["train"] and settings.train_split is None
        self._may_pool_splits = is_whole and source.training

    @property
    def splits(self) -> list[str]:
        """Those of "train", "val" and "test" that the data has."""
        return list(self._names)

    def shards(self, split: str) -> list[Shard]:
        if split not in self._shards:
            self._shards[split] = [s for name in self._names[split] for s in self._groups[name]()]
        return self._shards[split]

    def choose(
        self, key: str, given: str | None, among: Sequence[str], usual: Iterable[str]
    ) -> str:
        """Return the column `given` for the setting `key`, or else the only likely one in `among`.

        A column is likely if there is no other, or if it has one of the `usual` names.
        """
        likely = list(among) if len(among) == 1 else named(among, usual)
        if given in among or (given is None and len(likely) == 1):
            return given or likely[0]
        path, columns = self.shards("train")[0].path, self.columns.pictures + self.columns.values
        if not among:
            raise InputError(f"{path} has the columns {some(columns, 20)}, and none fits {key}.")
        fault = f"{key}={given} is none of them" if given else f"{key} must say which to use"
        raise InputError(
            f"{path} has the columns {some(among, 20)}, and {fault}. "
            f"Set it, as in {key}={(likely or among)[0]}"
        )

    def values(self, split: str, column: str) -> list[Any]:
        """Return the value of each row of a split in `column`, with None where it has none."""
        return self._rows(split, lambda shard: shard.values(column))

    def rows_by_name(self, column: str) -> dict[Path, tuple[str, int]]:
        """Return the split and the index of the row that each name in a table would mean.

        A row is named by the path that its picture in `column` was stored with, and by columns such
        as `id`. Each name is given as a path below `origin`, without a suffix.
        """
        ids = [name for name in self.columns.values if FILE_HEADING.search(plain_heading(name))]
        rows: dict[tuple[str, str], int] = {}
        for split in self.splits:
            stored = self._rows(split, lambda shard: shard.names(column))
            for cells in (stored, *(self.values(split, name) for name in ids)):
                names = [str(cell).replace("\\", "/").lstrip("/") for cell in cells]
                if None not in cells and len(set(names)) == len(names):
                    stems = (n.rpartition(".")[0] if has_suffix(n) else n for n in names)
                    rows = {(split, stem): row for row, stem in enumerate(stems)} | rows
        uses = Counter(stem for _, stem in rows)
        return {
            self.origin / (split if uses[stem] > 1 else "") / stem: (split, row)
            for (split, stem), row in rows.items()
        }

    def plan_copy(self, columns: Collection[str]) -> None:
        """Say how much of these picture columns must be unpacked, and refuse if it won't fit.

        Call it before `located`. A dry run unpacks only little data, and else opens no picture.
        """
        shards = {shard.path: shard for split in self.splits for shard in self.shards(split)}
        if not (size := sum(shard.bytes_to_unpack(columns) for shard in shards.values())):
            return
        copy = f"a second copy of about {decimal(size)} in {cache.cache_folder()}"
        if size > (free := cache.free_bytes()):
            raise InputError(
                f"the pictures of {self.origin} must be unpacked, as {copy}, where only "
                f"{decimal(free)} are free. Set HF_DATASETS_CACHE to a folder with more room."
            )
        if self._reader.is_dry_run and size > MOST_BYTES_IN_A_DRY_RUN:
            self._reader.can_open = False
            logger.info("The run will unpack the pictures, as %s (see HF_DATASETS_CACHE).", copy)
        else:
            logger.info("Unpacking the pictures once, as %s (see HF_DATASETS_CACHE).", copy)

    def located(self, split: str, column: str) -> list[tuple[str, Location]]:
        """Return the path and the location of each row's picture in `column`."""
        besides = set(self.columns.pictures) - {column}
        unpack = self._reader.can_open
        return self._rows(split, lambda shard: shard.pictures(column, besides, unpack=unpack))

    def pictures(self, split: str, column: str) -> list[Path]:
        """Return the path of each row's picture in `column`, by which the reader can open it."""
        found = self.located(split, column)
        paths = [Path(path) for path, _ in found]
        self._reader.mount(zip(map(str, paths), (place for _, place in found), strict=True))
        if self._tree:
            self._tree.read_members(split, map(str, paths))
            if self._may_pool_splits:
                name = self._names["train"][0]
                repair = (
                    f"Save each split in shards of its own or, to pool them, set train_split={name}"
                )
                self._tree.check_training(paths, self._tree.root, repair, can_ignore=False)
        return paths

    def class_file(self, name: str) -> Path | None:
        """Return the data set's file of class names that is called `name`, if it has one."""
        tree = self._tree
        if tree is None:
            return hub_file(str(self.origin), self._reader.hub_commits, name)
        folders = [tree.root, *reversed(self.shards("train")[0].path.parents)]
        below = (f for f in folders if f.is_relative_to(tree.root) and f.is_dir())
        path = next(filter(None, (tree.child(folder, name) for folder in below)), None)
        tree.read("class names", [path] if path else [])
        return path

    def leave_out(self, split: str, reason: str) -> None:
        self._left_out |= dict.fromkeys(self._names.pop(split), reason)

    def report(self) -> None:
        """Say which files or splits on the Hub were read, and which were passed over."""
        for split, names in self._names.items():
            if self._tree:
                self._tree.read(split, [shard.path for shard in self.shards(split)])
            else:
                logger.info("Read as %s: the split %s of %s.", split, some(names), self.origin)
        used = {name for names in self._names.values() for name in names}
        for name in (name for name in self._groups if name not in used):
            if self._tree:
                self._tree.pass_over([s.path for s in self._groups[name]()], self._left_out[name])
            else:
                logger.info("Passed over (%s): the split %r.", self._left_out[name], name)

    def _check_whole(self, split: str, key: str) -> None:
        """Stop if the names of a split's files, such as `train-0-of-9`, tell of missing files."""
        if not (self._tree and self._tree.root.is_dir()):
            return
        ignored = {path.suffix for matched in self._tree.ignored.values() for path in matched}
        for name in self._names.get(split, ()):
            shards = self._groups[name]()
            total = re.search(r"\d-of-(\d{1,9})", shards[0].path.name)
            if total and len(shards) < int(total[1]) and shards[0].path.suffix not in ignored:
                self._tree.disagree(
                    f"Only {len(shards)} of the {int(total[1])} files of {name} are here.",
                    f"Download the others or, to use these alone, set {key}={name}",
                )

    def _rows(self, split: str, read: Callable[[Shard], list[Any]]) -> list[Any]:
        # Each rank starts at another shard, so that the ranks share the work of filling the cache.
        shards, place = self.shards(split), ts.placement()
        first = len(shards) * place.rank // place.world_size
        parts = {n: read(shards[n]) for n in [*range(first, len(shards)), *range(first)]}
        rows = (row for n in sorted(parts) for row in parts[n])
        return list(compress(rows, self._selected[split]) if split in self._selected else rows)

    def _follow_split_column(self, chosen: str | int | None, training: bool) -> None:
        """Divide the training shards' rows among the splits, if a column names each row's split."""
        first, columns = self.shards("train")[0], self.columns.values
        usual = named(columns, (*SPLIT_HEADINGS, "json.split"))
        others = (c for c in columns if holds_only_splits(c, map(str, first.values(c))))
        if chosen:
            usual = [self.choose("split_column", str(chosen), columns, ())]
        for column in chain(usual, () if chosen else others):
            cells = list(map(str, self.values("train", column)))
            meaning = splits_of_cells(column, cells)
            if column not in usual and None in meaning.values():
                continue
            said = {split for split in meaning.values() if split}
            if not said or len(meaning) == 1 or not (training or "train" in said):
                continue
            is_twice = (said - {"train"}) & self._names.keys()
            if "train" not in said or None in meaning.values() or is_twice:
                raise InputError(
                    f"the training files of {self.origin} have {some(sorted(meaning))} in their "
                    f"column {column!r}. Save each split in files of its own or, to train on all "
                    f"these rows, set train_split={self._names['train'][0]}"
                )
            for split in sorted(said):
                self._names[split], self._shards[split] = self._names["train"], self.shards("train")
                self._selected[split] = [meaning[cell] == split for cell in cells]
            logger.info("The column %r gives each row's split.", column)
            return


def find_shards(
    source: Source[S], is_other_data: Callable[[list[Path]], bool] | None = None
) -> ShardedData | None:
    """Return the data set in the source's shards or on the Hub, or None if it is in neither.

    `is_other_data` tells from the source's files that another layout fits them. It is asked only if
    some of the files may be shards.
    """
    if name := source.settings.hub_name:
        return ShardedData(source, hub_splits(name, source.reader.hub_commits))
    found = local_splits(source.tree, is_other_data)
    return ShardedData(source, {name: s.copy for name, s in found.items()}) if found else None


def named(columns: Iterable[str], usual: Iterable[str]) -> list[str]:
    """Return the columns that have one of the `usual` names, in any letter case."""
    return [column for column in columns if column.casefold() in usual]


def _choose_splits(
    names: Collection[str], origin: Path, settings: ShardSettings, training: bool
) -> dict[str, list[str]]:
    """Return the data's names for "train" and, if it has them, for "val" and "test"."""
    meaning = {name: split_in(name.rpartition("/")[2]) for name in names}
    chosen: dict[str, list[str]] = {}
    free = list(names)
    for split, given in {"val": settings.val_split, "train": settings.train_split}.items():
        if not given:
            continue
        # A key names a split, or else a folder, in which the files of other splits don't count.
        below = [n for n in free if f"/{given}/" in f"/./{n}/"]
        exact = [n for n in below if f"/{n}".endswith(f"/{given}") and given != "."]
        if found := exact or [name for name in below if meaning[name] in (split, None)]:
            chosen[split], free = found, [name for name in free if name not in found]
        elif training:
            raise InputError(f"{split}_split={given}, but {origin} has {some(free)}.")
    for split in ("train", "val", "test"):
        found = [name for name in free if meaning[name] == split]
        if split in chosen or (split != "train" and settings.val_split is False and training):
            continue
        subsets = {name.rpartition("/")[0] for name in chosen.get("train", ())}
        found = [name for name in found if name.rpartition("/")[0] in subsets] or found
        if len(found) == 1:
            chosen[split] = found
        elif found and (split != "test" or "val" not in chosen):
            key = "train_split" if split == "train" else "val_split"
            raise InputError(
                f"{origin} has several {split} splits: {some(found)}. Name one, as in "
                f"{key}={found[0]}"
            )
    if "train" not in chosen:
        if unnamed := [name for name in free if meaning[name] is None]:
            if len({name.rpartition("/")[2] for name in unnamed}) > 1:
                raise InputError(
                    f"{origin} has {some(unnamed)}, and none is called train. Name the split to "
                    f"train on, as in train_split={unnamed[0]}, or take all with train_split=."
                )
            return {"train": unnamed} | chosen
        if training or not chosen:
            raise InputError(
                f"{origin} has {some(list(names))}, but no split called train. Add its files, or "
                "name the split to train on with train_split=NAME."
            )
        return {"train": chosen.get("val") or chosen["test"]}
    return chosen
