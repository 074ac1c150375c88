"""A corpus of sentence pairs, its splits, and the holdout of validation pairs."""

import heapq
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from truestep.errors import InputError
from truestep.recipes.common.holdout import Holdout, digest

logger = logging.getLogger("truestep")

VALIDATION_NAMES = ("val", "valid", "validation", "dev")
MOST_HELD_OUT = 1000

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


@dataclass(frozen=True)
class Files:
    """The splits as read from a data set's files, before any validation pairs are held out."""

    train: Split
    validation: Split | None
    test: Split | None
    tokenised: bool
    paths: Mapping[str, Sequence[Path]] = field(default_factory=dict, compare=False)
    """The files that were read as "train", "val" and "test", or as "vocabulary"."""

    def as_corpus(self, holdout: Holdout) -> Corpus:
        """Return the corpus, with training pairs held out if there is no validation split."""
        train, validation = self.train, self.validation
        if validation is None:
            held = _held_out(train.pairs, holdout)
            total = len(train.pairs)
            if len(held) == total:
                raise InputError(f"{train.name} has one pair, too few to hold some out. Add more.")
            logger.info(
                "No validation split: %d of %d training pairs are held out.", len(held), total
            )
            validation = Split("held out", [train.pairs[i] for i in sorted(held)])
            train = Split(train.name, [pair for i, pair in enumerate(train.pairs) if i not in held])
        return Corpus(train, validation, self.test, self.tokenised)


def pair_names(pairs: list[Pair]) -> list[str]:
    """Return a hash of each sentence pair, by which a run records its validation pairs."""
    return [digest("\t".join(pair)) for pair in pairs]


def _held_out(pairs: list[Pair], holdout: Holdout) -> set[int]:
    """Return the indices of a tenth of `pairs`, up to `MOST_HELD_OUT`, chosen by their hash."""
    count = min(max(len(pairs) // 10, 1), MOST_HELD_OUT)
    if len(set(pairs)) == 1:
        return set(range(count))
    names = pair_names(pairs)
    return holdout.choose(
        names, lambda: heapq.nsmallest(count, range(len(names)), names.__getitem__)
    )


def make_split(name: str, sources: Sequence[str], targets: Sequence[str], origin: str) -> Split:
    """Pair up `sources` and `targets` as a split, dropping the pairs that have an empty side.

    `origin` names their files in messages.
    """
    pairs = list(zip(sources, targets, strict=True))
    empty = [number for number, pair in enumerate(pairs, 1) if not all(pair)]
    if len(empty) == len(pairs):
        raise InputError(f"{origin}: there is no pair of sentences. Check the data.")
    if empty:
        message = "%s: left out %d of %d pairs with an empty side (the first is number %d)."
        logger.warning(message, origin, len(empty), len(pairs), empty[0])
    return Split(name, [pair for pair in pairs if all(pair)])
