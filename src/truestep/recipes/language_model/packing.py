"""Collating examples into rows of tokens, either padded or packed.

A batch holds the same examples either way, so packing does not change any update.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.recipes.language_model.encoding import Example
from truestep.recipes.language_model.examples import Preference

IGNORED = -100
_LENGTHS_PER_WIDTH = 4
"""At a row length of this many hidden sizes, attention costs as much as the rest of a layer."""

Batch = dict[str, Any]


def padded(examples: Sequence[Example], pad: int) -> Batch:
    """Return a batch with one row per example, padded on the right with the token `pad`."""
    batch = _tokens_and_labels([[example] for example in examples], pad)
    lengths = torch.tensor([len(example.tokens) for example in examples])
    places = torch.arange(batch["input_ids"].shape[1])
    return batch | {"attention_mask": (places < lengths[:, None]).long()}


def paired(pairs: Sequence[Preference], pad: int) -> Batch:
    """Return `{"chosen": ..., "rejected": ...}`, each a padded batch with one row per pair."""
    return {
        "chosen": padded([pair.chosen for pair in pairs], pad),
        "rejected": padded([pair.rejected for pair in pairs], pad),
    }


def packed(examples: Sequence[Example], pad: int, max_length: int, width: int) -> Batch:
    """Return a batch in which several examples are concatenated in each row.

    `width` is the model's hidden size, which is used to choose the cheapest number of rows.
    """
    lengths = [len(example.tokens) for example in examples]
    rows = cheapest_rows(lengths, max_length, width)
    return packed_in([[examples[index] for index in row] for row in rows], pad)


def packed_in(rows: Sequence[Sequence[Example]], pad: int) -> Batch:
    """Return a batch in which each row is the concatenation of the examples in one of `rows`.

    The position ids restart at each example and at the row's padding. From these a Hugging Face
    model builds a mask that keeps the examples apart, but only if it is given no `attention_mask`
    and uses no cache.
    """
    batch = _tokens_and_labels(rows, pad)
    positions = []
    for row in rows:
        lengths = [len(example.tokens) for example in row]
        lengths.append(batch["input_ids"].shape[1] - sum(lengths))
        positions.append(torch.cat([torch.arange(length) for length in lengths]))
    return batch | {"position_ids": torch.stack(positions)}


def cheapest_rows(lengths: Sequence[int], max_length: int, width: int) -> list[list[int]]:
    """Group the indices of `lengths` into the rows that cost a model the least computation.

    Fewer rows leave less padding, but attention's work grows with the square of a row's length. One
    row per example is among the candidates, so packing never adds work.
    """
    best, least = [[index] for index in range(len(lengths))], math.inf
    for count in range(math.ceil(sum(lengths) / max_length), len(lengths) + 1):
        rows, longest = _even_rows(lengths, count)
        work = count * longest * (_LENGTHS_PER_WIDTH * width + longest)
        if longest <= max_length and work < least:
            best, least = rows, work
        if longest == max(lengths):  # Further rows would be no shorter.
            break
    return best


def learnt_tokens(batch: Batch) -> Tensor:
    """Return the number of tokens over which the batch's loss is averaged."""
    return (batch["labels"] != IGNORED).sum()


def _even_rows(lengths: Sequence[int], count: int) -> tuple[list[list[int]], int]:
    """Distribute the indices of `lengths` over `count` rows of about equal total length.

    Each example, longest first, goes into the row that is shortest so far. Return the rows and the
    length of the longest.
    """
    rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        length, row = rows[0]
        heapq.heapreplace(rows, (length + lengths[index], [*row, index]))
    return [row for _, row in rows], max(rows)[0]


def _tokens_and_labels(rows: Sequence[Sequence[Example]], pad: int) -> Batch:
    longest = max(sum(len(example.tokens) for example in row) for row in rows)
    tokens = torch.full((len(rows), longest), pad)
    is_learnt = torch.zeros_like(tokens, dtype=torch.bool)
    for number, row in enumerate(rows):
        end = 0
        for example in row:
            start, end = end, end + len(example.tokens)
            tokens[number, start:end] = torch.from_numpy(example.tokens)
            is_learnt[number, start:end] = torch.from_numpy(example.is_learnt)
    return {"input_ids": tokens, "labels": tokens.where(is_learnt, IGNORED), "use_cache": False}
