"""Assigning the files of `--data` to sources, and to the training, validation and test splits."""

import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.text import some
from truestep.recipes.language_model.records import SUFFIXES, TEXT_SUFFIXES, suffix_of

logger = logging.getLogger("truestep")

_WORDS = {
    "train": ("train", "training"),
    "val": ("val", "valid", "validation", "dev", "eval", "heldout", "holdout"),
    "test": ("test", "testing"),
}
SPLIT_OF_WORD = {
    word + ending: split
    for split, words in _WORDS.items()
    for word in words
    for ending in ("", "set", "data")
}
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_ABOUT_THE_DATA = re.compile(r"readme([._-][a-z]{2})?|licen[cs]e|dataset_(infos?|dict)")
_CACHE_OF_DATASETS = re.compile(r"cache-[0-9a-f]{16}.*\.arrow")

MAIN_SOURCE = "main"
"""The source of a file whose path has nothing but a split's name, such as train.jsonl."""

Files = dict[Path, str]
"""Files in the order in which they are read, each with the name of its source."""


class _Name(NamedTuple):
    """The name of a file or folder, cut at its last word that may name a split."""

    before: str
    split: str | None = None
    after: str = ""

    @classmethod
    def of(cls, name: str) -> "_Name":
        words = [word for word in _WORD.finditer(name) if word[0].lower() in SPLIT_OF_WORD]
        if not words:
            return cls(name)
        word = words[-1]
        return cls(name[: word.start()], SPLIT_OF_WORD[word[0].lower()], name[word.end() :])


def split_named(name: str) -> str | None:
    """Return the split that a word in `name` gives, or None."""
    return _Name.of(name).split


def data_files(tree: FileTree) -> list[Path]:
    """Return the file that is the tree's root, or all the data files in and below that folder."""
    root = tree.root
    if not root.is_dir():
        if not root.exists():
            raise InputError(f"{root} does not exist. Check the path.")
        return [root]
    files = [
        file
        for file in tree.below(root)
        if suffix_of(file) in SUFFIXES and not _is_about_the_data(file)
    ]
    if not files:
        raise InputError(f"{root} has no file that ends in {', '.join(SUFFIXES)}. Check the path.")
    return files


def files_by_split(inventory: Inventory, wanted: Collection[str] = ()) -> dict[str, Files]:
    """Group the data files by the split that their names give, or else their folders' names.

    For a file of records, any word of a name gives the split. The title of a document may have such
    a word by chance. So there the word must be the whole name, or all that tells it from another.

    Files without a split are for training, unless the training split is named. Then they may be
    copies of the other splits, and are left out with a warning, unless their source is `wanted`.
    """
    root, files = inventory.root, data_files(inventory)
    if not root.is_dir():
        return {"train": {root: _as_key(_stem(root))}}
    paths = {file: (*file.relative_to(root).parts[:-1], _stem(file)) for file in files}
    splits_of = defaultdict[tuple[object, ...], set[str | None]](set)
    for parts in paths.values():
        for depth, name in enumerate(map(_Name.of, parts)):
            splits_of[parts[:depth], name.before, name.after].add(name.split)

    splits: dict[str | None, Files] = {}
    for file, parts in paths.items():
        split, sources = None, []
        for depth, part in enumerate(parts):
            name = _Name.of(part)
            if name.split and (
                suffix_of(file) not in TEXT_SUFFIXES
                or not (name.before or name.after)
                or len(splits_of[parts[:depth], name.before, name.after] - {None}) > 1
            ):
                split, part = name.split, _without_split(name)
            sources.append(part)
        source = next(filter(None, sources), MAIN_SOURCE)
        splits.setdefault(split, {})[file] = _as_key(source)

    unnamed, has_named = splits.pop(None, {}), "train" in splits
    unread = [file for file, source in unnamed.items() if has_named and source not in wanted]
    if unread:
        names = some([inventory.name_of(file) for file in unread], most=3)
        logger.warning("Not read, since their names say no split: %s.", names)
    for file in unread:
        del unnamed[file]
    if unnamed:
        splits.setdefault("train", {}).update(unnamed)
    return {str(split): files for split, files in splits.items()}


def check_weights(weights: Mapping[str, float], training: Files) -> None:
    """Raise unless the key `mix` has a weight for each source of the `training` files, only."""
    sources = list(dict.fromkeys(training.values()))
    for name, weight in weights.items():
        if weight and name not in sources:
            raise InputError(
                f"mix.{name} names no source of training data. The sources are "
                f"{some(sources, most=10)}.{did_you_mean(name, sources, most=1)}"
            )
    if missing := [name for name in sources if name not in weights]:
        raise InputError(
            f"mix has no weight for {some(missing, most=10)}. Give each file or folder at the top "
            f"of the data a weight, as in mix.{missing[0]}=1. The weight 0 leaves it out."
        )


def _is_about_the_data(file: Path) -> bool:
    """Return whether `file` is a README, a licence, or a description or cache of `datasets`."""
    if _CACHE_OF_DATASETS.fullmatch(file.name):
        return True
    is_saved_state = file.name == "state.json" and file.with_name("dataset_info.json").exists()
    return is_saved_state or bool(_ABOUT_THE_DATA.fullmatch(_stem(file).lower()))


def _as_key(source: str) -> str:
    """Return a source's name without dots, which would divide its key in `mix`."""
    return source.replace(".", "_")


def _stem(file: Path) -> str:
    name = file.name[:-3] if file.suffix.lower() == ".gz" else file.name
    return name.rpartition(".")[0] or name


def _without_split(name: _Name) -> str:
    """Return a name without its split and its shard's number: "chat" for chat_train-01-of-04."""
    after = re.sub(r"[-_. ]*\d+(-of-\d+.*)?$", "", name.after)
    return "_".join(filter(None, (text.strip("-_. ") for text in (name.before, after))))
