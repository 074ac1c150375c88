"""Encoding sentence pairs, and grouping them into batches of similar length."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import Sampler

from truestep.errors import InputError
from truestep.recipes.translate.corpus import Split
from truestep.recipes.translate.tokens import END, PAD, START
from truestep.recipes.translate.vocabulary import Vocabulary

logger = logging.getLogger("truestep")


class Example(NamedTuple):
    """A sentence pair as token ids, with the target's text for BLEU."""

    source: list[int]
    target: list[int]
    reference: str


def encode(
    split: Split, vocabularies: Sequence[Vocabulary], max_length: int, *, training: bool
) -> list[Example]:
    """Convert a split's pairs to token ids.

    A pair longer than `max_length` is dropped if `training`. Otherwise its ids are truncated, and
    its reference text for BLEU stays whole.
    """
    source_vocabulary, target_vocabulary = vocabularies
    examples, too_long = [], 0
    for sentence, reference in split.pairs:
        source, target = source_vocabulary.encode(sentence), target_vocabulary.encode(reference)
        fits = max(len(source), len(target)) <= max_length
        too_long += not fits
        if fits or not training:
            examples.append(Example(source[:max_length], target[:max_length], reference))
    if not examples:
        raise InputError(
            f"all {too_long} pairs of the {split.name} split are longer than "
            f"max_length={max_length} tokens. Raise it, or write one sentence a line."
        )
    if too_long:
        message = "%s split: %s %d of %d pairs that are longer than max_length=%d tokens."
        action = "left out" if training else "cut"
        logger.warning(message, split.name, action, too_long, len(split.pairs), max_length)
    return examples


class LengthBatches(Sampler[list[int]]):
    """A batch sampler that groups examples of similar length, to minimise padding.

    A batch has at most `sentences` examples and, padding included, at most `tokens` tokens. With
    `shuffle`, the order of equally long examples and of the batches comes from the global
    generator, which the trainer seeds for each epoch. The batch boundaries depend only on the
    lengths, so every epoch has the same number of batches.
    """

    def __init__(
        self, examples: Sequence[Example], sentences: int, tokens: int | None, *, shuffle: bool
    ) -> None:
        self.lengths = [(len(each.target) + 1, len(each.source) + 1) for each in examples]
        self.shuffle = shuffle
        cuts, longest = [0], 0
        for index, lengths in enumerate(sorted(self.lengths)):
            size, longest = index - cuts[-1] + 1, max(longest, *lengths)
            if size > sentences or (size > 1 and tokens is not None and size * longest > tokens):
                cuts.append(index)
                longest = max(lengths)
        self.spans = list(itertools.pairwise([*cuts, len(examples)]))

    def __len__(self) -> int:
        return len(self.spans)

    def __iter__(self) -> Iterator[list[int]]:
        order = torch.randperm if self.shuffle else torch.arange
        ranked = sorted(order(len(self.lengths)).tolist(), key=self.lengths.__getitem__)
        return iter([ranked[slice(*self.spans[i])] for i in order(len(self.spans)).tolist()])


def pad(sentences: Sequence[list[int]]) -> Tensor:
    longest = max(map(len, sentences))
    return torch.tensor([ids + [PAD] * (longest - len(ids)) for ids in sentences])


def collate(examples: Sequence[Example], beam_size: int | None = None) -> tuple[Any, ...]:
    """Return a padded batch: the arguments of `Translator.forward`, followed by the target.

    The target is a dict of "ids" for the loss and, with a `beam_size`, reference "text" for BLEU.
    """
    source = pad([[*each.source, END] for each in examples])
    previous = pad([[START, *each.target] for each in examples])
    target: dict[str, Any] = {"ids": pad([[*each.target, END] for each in examples])}
    if beam_size is None:
        return source, previous, target
    return source, previous, beam_size, target | {"text": [each.reference for each in examples]}
