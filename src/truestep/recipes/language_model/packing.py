"""A batch of examples as rows of tokens.

A batch holds the same examples whether it is packed or not, so packing changes no step.
"""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.recipes.language_model.encoding import Example

IGNORED = -100
_LENGTHS_PER_WIDTH = 4
"""Attention costs about as much as the rest of a layer in a row of this many times its width."""

Batch = dict[str, Any]


def padded(examples: Sequence[Example], pad: int) -> Batch:
    """A row for each example."""
    batch = _tokens_and_labels([[example] for example in examples], pad)
    lengths = torch.tensor([len(example.tokens) for example in examples])
    places = torch.arange(batch["input_ids"].shape[1])
    return batch | {"attention_mask": (places < lengths[:, None]).long()}


def packed(examples: Sequence[Example], pad: int, max_length: int, width: int) -> Batch:
    """Several examples in a row, for a model whose layers are `width` wide."""
    lengths = [len(example.tokens) for example in examples]
    rows = cheapest_rows(lengths, max_length, width)
    return packed_in([[examples[place] for place in row] for row in rows], pad)


def packed_in(rows: Sequence[Sequence[Example]], pad: int) -> Batch:
    """Positions start again with each example, and with a row's padding.

    From that a Hugging Face model makes a mask that keeps them apart, but only if it is given no
    `attention_mask` and uses no cache.
    """
    batch = _tokens_and_labels(rows, pad)
    positions = []
    for row in rows:
        lengths = [len(example.tokens) for example in row]
        lengths.append(batch["input_ids"].shape[1] - sum(lengths))
        positions.append(torch.cat([torch.arange(length) for length in lengths]))
    return batch | {"position_ids": torch.stack(positions)}


def cheapest_rows(lengths: Sequence[int], max_length: int, width: int) -> list[list[int]]:
    """The places in `lengths` that each row holds.

    Few rows leave little padding, but attention's work grows with the square of a row's length.
    One row for each example is among the choices, so packing never adds work.
    """
    best, least = [[place] for place in range(len(lengths))], math.inf
    for count in range(math.ceil(sum(lengths) / max_length), len(lengths) + 1):
        rows, longest = _even_rows(lengths, count)
        work = count * longest * (_LENGTHS_PER_WIDTH * width + longest)
        if longest <= max_length and work < least:
            best, least = rows, work
        if longest == max(lengths):  # Further rows would be no shorter.
            break
    return best


def learnt_tokens(batch: Batch) -> Tensor:
    """How many tokens the batch's loss is the mean of."""
    return (batch["labels"] != IGNORED).sum()


def _even_rows(lengths: Sequence[int], count: int) -> tuple[list[list[int]], int]:
    """Longest first, each into the row that is shortest so far. Also the longest row's length."""
    rows: list[tuple[int, list[int]]] = [(0, []) for _ in range(count)]
    for place in sorted(range(len(lengths)), key=lambda place: -lengths[place]):
        length, row = rows[0]
        heapq.heapreplace(rows, (length + lengths[place], [*row, place]))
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
