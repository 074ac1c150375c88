"""Sentence pairs, and the parallel text files that hold them."""

import logging
import random
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.sax.saxutils import unescape

from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.text import read_lines

logger = logging.getLogger("truestep")

VALIDATION_NAMES = ("val", "valid", "validation", "dev")
MOST_HELD_OUT = 1000

_FILE_NAME = re.compile(r"(?P<split>[^.].*?)(?P<tok>\.tok)?\.(?P<language>[\w-]+?)(\.txt)?(\.gz)?")
_MOSES_ESCAPES = {"&apos;": "'", "&quot;": '"', "&#124;": "|", "&#91;": "[", "&#93;": "]"}

Pair = tuple[str, str]


class Split(NamedTuple):
    """The sentence pairs of one split, and its name for messages."""

    name: str
    pairs: list[Pair]


class Corpus(NamedTuple):
    """A data set's splits, and whether their text has spaces between all tokens."""

    train: Split
    validation: Split
    test: Split | None
    tokenised: bool


def make_corpus(
    train: Split, validation: Split | None, test: Split | None, *, tokenised: bool
) -> Corpus:
    """Holds out some of the training pairs where there are none for validation."""
    if validation is None:
        total = len(train.pairs)
        if total < 2:
            raise InputError(f"{train.name} has one pair, too few to hold some out. Add more.")
        count = min(max(total // 10, 1), MOST_HELD_OUT)
        held = set(random.Random(0).sample(range(total), count))
        logger.info("No validation split: %d of %d training pairs are held out.", count, total)
        validation = Split("held out", [train.pairs[i] for i in sorted(held)])
        train = Split(train.name, [pair for i, pair in enumerate(train.pairs) if i not in held])
    return Corpus(train, validation, test, tokenised)


def make_split(name: str, sources: Sequence[str], targets: Sequence[str], origin: str) -> Split:
    """The pairs that have text on both sides. `origin` names their files in messages."""
    pairs = list(zip(sources, targets, strict=True))
    empty = [number for number, pair in enumerate(pairs, 1) if not all(pair)]
    if len(empty) == len(pairs):
        raise InputError(f"{origin}: there is no pair of sentences. Check the data.")
    if empty:
        message = "%s: left out %d of %d pairs with an empty side (the first is number %d)."
        logger.warning(message, origin, len(empty), len(pairs), empty[0])
    return Split(name, [pair for pair in pairs if all(pair)])


class TextFolder:
    """Files named `<split>[.tok].<language>[.txt][.gz]`, in any letter case."""

    def __init__(self, folder: Path, languages: tuple[str, str]) -> None:
        self.folder = folder
        self.languages = [language.lower() for language in languages]
        self.files: dict[tuple[str, bool, str], list[Path]] = {}
        for path in sorted(folder.iterdir()):
            if match := _FILE_NAME.fullmatch(path.name.lower()):
                key = match["split"], bool(match["tok"]), match["language"]
                self.files.setdefault(key, []).append(path)
        self.splits = sorted({split for split, _, side in self.files if side in self.languages})

    def read(self, tokenizer: str, test_split: str | None) -> Corpus:
        self._check_languages()
        has_tok = any(("train", True, language) in self.files for language in self.languages)
        has_raw = any(("train", False, language) in self.files for language in self.languages)
        tok = not has_raw if tokenizer == "sentencepiece" else has_tok
        validation = next((name for name in VALIDATION_NAMES if name in self.splits), None)
        test = self._test_name(test_split)
        return make_corpus(
            self._read_split("train", tok),
            self._read_split(validation, tok) if validation else None,
            self._read_split(test, tok) if test else None,
            tokenised=tok or tokenizer == "words",
        )

    def _check_languages(self) -> None:
        found = sorted({language for split, _, language in self.files if split == "train"})
        if not set(self.languages) <= set(found):
            source, target = self.languages
            repair = (
                f"It has train files for: {', '.join(found)}. Add the missing file, or set "
                "source_language and target_language."
                if found
                else "Write one sentence a line in each, or check --data."
            )
            raise InputError(f"{self.folder} needs train.{source} and train.{target}. {repair}")

    def _test_name(self, chosen: str | None) -> str | None:
        if chosen is not None:
            if chosen.lower() not in self.splits:
                raise InputError(
                    f"test_split={chosen!r} is not in {self.folder}."
                    f"{did_you_mean(chosen, self.splits)} It has: {', '.join(self.splits)}."
                )
            return chosen.lower()
        names = [name for name in self.splits if name.startswith("test")]
        if len(names) > 1:
            raise InputError(
                f"{self.folder} has several test splits: {', '.join(names)}. "
                f"Choose one, as in test_split={names[0]}."
            )
        return names[0] if names else None

    def _path(self, split: str, tok: bool, language: str) -> Path:
        paths = self.files.get((split, tok, language), [])
        if not paths:
            name = f"{split}{'.tok' if tok else ''}.{language}"
            raise InputError(
                f"{self.folder / name} is missing. Each split needs both languages, in "
                + ("`.tok` files as the training text is." if tok else "untokenised files.")
            )
        # `gunzip -k` leaves the same text under two names.
        if any(read_lines(other) != read_lines(paths[0]) for other in paths[1:]):
            raise InputError(f"{' and '.join(map(str, paths))} differ. Remove all but one.")
        return paths[0]

    def _read_split(self, name: str, tok: bool) -> Split:
        paths = [self._path(name, tok, language) for language in self.languages]
        sides = [read_lines(path) for path in paths]
        shorter = min(map(len, sides))
        if any(line for side in sides for line in side[shorter:]):
            sizes = (
                f"{path} has {len(side):,} lines, {side.count(''):,} of them empty"
                for path, side in zip(paths, sides, strict=True)
            )
            raise InputError(
                f"{'; '.join(sizes)}. Each line of one must translate the same line of the other."
            )
        sources, targets = (
            [unescape(line, _MOSES_ESCAPES) if tok else line for line in side[:shorter]]
            for side in sides
        )
        return make_split(name, sources, targets, f"{paths[0]} and {paths[1].name}")
