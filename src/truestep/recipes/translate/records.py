"""Reading sentence pairs from the MindRecord files that MindSpore's GRU script writes."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from truestep.errors import InputError
from truestep.interop import MindRecordDataset
from truestep.recipes.common.file_tree import FileTree
from truestep.recipes.common.text import read_lines
from truestep.recipes.translate.corpus import (
    VALIDATION_NAMES,
    Files,
    Split,
    make_split,
)
from truestep.recipes.translate.tokens import END, MARKS, PAD, START, UNKNOWN

logger = logging.getLogger("truestep")

FIELDS = ("source_ids", "source_mask", "target_ids", "target_mask")


def find_records(data: FileTree) -> Path | None:
    """Return the MindRecord file to train on, or None if `data` has no such file.

    `data` is either that file, or a folder in which the file has a `.db` index beside it.
    """
    if (path := data.root).is_file():
        return path if _has_index(path) or "mindrecord" in path.name.lower() else None
    files = [file for file in sorted(data.files(path)) if _has_index(file)]
    return min(files, key=lambda file: "train" not in file.name, default=None)


def read_records(
    data: FileTree, train: Path, languages: tuple[str, str], test_split: str | None
) -> Files:
    """Read the records in `train` as text, with the validation and test records beside them.

    Token ids become the words in `vocab.<language>`, or stay numbers if that file is missing. The
    other splits' files are named like `train`, with the split's name in place of "train".
    """
    vocabularies = [train.with_name(f"vocab.{language}") for language in languages]
    paths = dict[str, list[Path]](train=[])
    ignored = {path for matched in data.ignored.values() for path in matched}
    for vocabulary in vocabularies:
        if not vocabulary.exists():
            logger.info("There is no %s, so the ids stand for that side's words.", vocabulary)

    def read(split: str, name: str, path: Path) -> Split:
        dataset = MindRecordDataset(path)
        paths[split] = [each for file in dataset.files for each in (file, Path(f"{file}.db"))]
        return _read_split(name, path, dataset, vocabularies)

    def sibling(split: str, *names: str) -> Split | None:
        for name in names:
            path = train.with_name(train.name.replace("train", name))
            if path != train and path.exists() and path not in ignored:
                return read(split, name, path)
        return None

    test = sibling("test", test_split or "test")
    if test_split and test is None:
        raise InputError(
            f"test_split={test_split!r} needs records named like {train}, with {test_split!r} in "
            "place of 'train'."
        )
    training = read("train", "train", train)
    validation = sibling("val", *VALIDATION_NAMES)
    paths["vocabulary"] = [path for path in vocabularies if path.exists()]
    return Files(training, validation, test, tokenised=True, paths=paths)


def _has_index(path: Path) -> bool:
    return path.with_name(f"{path.name}.db").exists()


def _read_split(
    name: str, path: Path, dataset: MindRecordDataset, vocabularies: list[Path]
) -> Split:
    rows = [dataset[index] for index in range(len(dataset))]
    if rows and not set(FIELDS) <= set(rows[0]):
        raise InputError(
            f"{path} has the fields {', '.join(rows[0])}, but translation needs "
            f"{', '.join(FIELDS)}. Check --data."
        )
    sources, targets = (
        _sentences(path, rows, side, vocabulary)
        for side, vocabulary in zip(("source", "target"), vocabularies, strict=True)
    )
    return make_split(name, sources, targets, str(path))


def _sentences(path: Path, rows: list[dict[str, Any]], side: str, vocabulary: Path) -> list[str]:
    """Decode the "source" or "target" `side` of each row to text, without padding or markers."""
    words = read_lines(vocabulary) if vocabulary.exists() else None
    sentences = []
    for number, row in enumerate(rows):
        ids, mask = np.ravel(row[f"{side}_ids"]), np.ravel(row[f"{side}_mask"])
        if len(ids) != len(mask) or ids.dtype.kind not in "iu":
            raise InputError(
                f"{path}, row {number}: {side}_ids must be integers, as many as {side}_mask has, "
                f"but got {len(ids)} of {ids.dtype} beside {len(mask)}."
            )
        kept = [i for i in ids[mask != 0].tolist() if i not in (PAD, START, END)]
        if words is None:
            sentences.append(" ".join(MARKS[i] if i == UNKNOWN else str(i) for i in kept))
        elif outside := [i for i in kept if not 0 <= i < len(words)]:
            raise InputError(
                f"{path}, row {number}: {side}_ids holds {outside[0]}, but {vocabulary} has "
                f"{len(words)} words. Use the vocabulary that the records were written with."
            )
        else:
            sentences.append(" ".join(words[i] for i in kept))
    return sentences
