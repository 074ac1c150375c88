"""Assigning files and examples to the training, validation and test splits."""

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
    """Return `[path]` for a file, or all the data files in a folder and its subfolders."""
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
    """Group the data files under `path` by split, using words such as "val" in their paths.

    Files without such a word are for training, unless another file's path names the training split.
    Then they are left out with a warning.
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
    """Return (training, validation) examples, holding out a twentieth, up to `MOST_HELD_OUT`.

    Duplicate examples stay in the same split.
    """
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
    kept = [example for index, example in enumerate(examples) if index not in held]
    return kept, [examples[index] for index in sorted(held)]
