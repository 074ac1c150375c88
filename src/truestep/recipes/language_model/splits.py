"""Which files, and which examples, are for training, validation and the test."""

import heapq
import logging
import re
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.text import some
from truestep.recipes.language_model.documents import SUFFIXES, suffix_of
from truestep.recipes.language_model.encoding import Example

logger = logging.getLogger("truestep")

SPLIT_OF_WORD = {
    **dict.fromkeys(["train", "training"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "dev", "eval"], "val"),
    **dict.fromkeys(["test", "testing"], "test"),
}
MOST_HELD_OUT = 500
_NOT_DATA = re.compile(r"(readme|licen[cs]e|dataset_infos?)\b", re.IGNORECASE)


def find_files(path: Path) -> list[Path]:
    """The file itself, or the data files in a folder and below it."""
    if not path.is_dir():
        if not path.exists():
            raise InputError(f"{path} does not exist. Check the path.")
        return [path]
    files = [
        file
        for file in sorted(path.rglob("*"))
        if suffix_of(file) in SUFFIXES
        and not (file.is_dir() or _NOT_DATA.match(file.name))
        and not any(part.startswith((".", "__MACOSX")) for part in file.relative_to(path).parts)
    ]
    if not files:
        raise InputError(f"{path} has no file that ends in {', '.join(SUFFIXES)}. Check the path.")
    return files


def files_by_split(path: Path) -> dict[str, list[Path]]:
    """A word in a file's name, or in its subfolder's, says its split.

    Files without such a word are for training, unless others are named so.
    """
    if not path.is_dir():
        return {"train": find_files(path)}
    splits: dict[str, list[Path]] = {}
    for file in find_files(path):
        words = re.findall("[a-z]+", file.relative_to(path).as_posix().lower())
        split = next((SPLIT_OF_WORD[word] for word in words if word in SPLIT_OF_WORD), "")
        splits.setdefault(split, []).append(file)

    def listed(files: list[Path]) -> str:
        return some([file.relative_to(path).as_posix() for file in files], most=3)

    if unnamed := splits.pop("", None):
        if "train" in splits:
            logger.warning("Not read, since their names say no split: %s.", listed(unnamed))
        else:
            splits["train"] = unnamed
    for split, files in splits.items():
        logger.info("The %s split is %s.", split, listed(files))
    return splits


def hold_out(examples: list[Example], holdout: Holdout) -> tuple[list[Example], list[Example]]:
    """Those to train on, and a twentieth to validate on. Equal examples stay on one side."""
    names = [example.name for example in examples]
    count = min(max(len(names) // 20, 1), MOST_HELD_OUT)
    held = holdout.choose(
        names, lambda: heapq.nsmallest(count, range(len(names)), names.__getitem__)
    )
    if len(held) == len(examples):
        raise InputError(
            "the data is too little to hold some out for validation. Add more, or set val_data."
        )
    logger.info("No validation split: %d of %d examples are held out.", len(held), len(examples))
    kept = [example for place, example in enumerate(examples) if place not in held]
    return kept, [examples[place] for place in sorted(held)]
