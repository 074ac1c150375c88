"""Counts the samples in a collated batch, and takes some of them out as a smaller batch."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from truestep._support.tree import items_of, map_leaves

_TARGET_NAMES = ("labels", "label", "y", "target", "targets")


def count_samples(batch: Any) -> int:
    """Return the number of samples in a batch.

    That is the length on which the batch's fields, such as inputs and labels, agree. If they
    disagree it is the target's length, or the first field's if there is no target. A batch in which
    nothing has a length counts as 1.
    """
    if type(batch) in (list, tuple, dict):  # A fast path, since every step counts its batches.
        parts = batch.values() if type(batch) is dict else batch
        rows = {part.shape[0] if type(part) is Tensor and part.ndim else None for part in parts}
        if len(rows) == 1 and (length := rows.pop()):
            return length
    lengths = _lengths(batch)
    if agreed := _agreed(lengths):
        return agreed[0]
    target = next((name for name in _TARGET_NAMES if name in lengths), None)
    if target is None and isinstance(batch, list | tuple) and lengths:
        return lengths[max(lengths)][0]
    return lengths.get(target, next(iter(lengths.values()), [1]))[0]


def has_clear_length(batch: Any) -> bool:
    """Return whether the batch's fields agree on a length, so that `count_samples` is no guess."""
    return bool(_agreed(_lengths(batch)))


def _agreed(lengths: Mapping[Any, list[int]]) -> list[int]:
    """Return the sample counts that fit every field of a batch, the likeliest first.

    `lengths` has the possible counts of each field.
    """
    # A part of length 1, such as shared position ids, may be meant for all samples.
    parts = [options for options in lengths.values() if options != [1]] or list(lengths.values())
    return [n for n in parts[0] if all(n in part for part in parts)] if parts else []


def _lengths(batch: Any) -> dict[Any, list[int]]:
    """Return the sample counts that each field of the batch may hold, the likeliest first."""
    items = None if _direct_length(batch) is not None else items_of(batch)
    lengths = {key: _possible_lengths(item) for key, item in items or [(0, batch)]}
    return {key: options for key, options in lengths.items() if options}


def _direct_length(value: Any) -> int | None:
    """Return the sample count of a tensor, packed sequence or graph batch, and otherwise None."""
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim else None
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, list | tuple | dict):
        return None
    # The batches of PyTorch Geometric and DGL have these attributes.
    counts = (getattr(value, name, None) for name in ("num_graphs", "batch_size"))
    return next((count for count in counts if isinstance(count, int)), None)


def _possible_lengths(value: Any) -> list[int]:
    if (length := _direct_length(value)) is not None:
        return [length]
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return _agreed(_lengths(value)) if items_of(value) else []
    leading = {_direct_length(item) for item in value}
    if len(leading) != 1 or (length := leading.pop()) is None:
        return [len(value)] if value else []
    # A list of equally long tensors has one sample in each (images), or all samples in each.
    are_images = getattr(value[0], "ndim", 0) == 3 and length in (1, 3)
    return [len(value), length] if are_images else [length, len(value)]


class CannotSplit(Exception):
    """Raised when samples can't be taken out of a batch, as when a field has no row per sample."""


def take_samples(batch: Any, samples: int, rows: Sequence[int]) -> Any:
    """Return a batch of only the given `rows` of `batch`, which holds `samples` samples.

    Scalars, strings and tensors of length 1 are shared by all samples, and are kept whole. Raises
    `CannotSplit` if any other field doesn't have a row for each sample.
    """

    def is_sample_list(value: Any) -> bool:
        if value is batch or type(value) not in (list, tuple) or len(value) != samples:
            return False
        return not all(_direct_length(item) == samples for item in value)

    def take(leaf: Any) -> Any:
        if isinstance(leaf, PackedSequence):
            sequences = unpack_sequence(leaf)
            return pack_sequence([sequences[row] for row in rows], enforce_sorted=False)
        if isinstance(leaf, list | tuple):
            return type(leaf)(leaf[row] for row in rows)
        if isinstance(leaf, Tensor) and leaf.shape[:1] == (samples,) and not leaf.is_sparse:
            return leaf[list(rows)]
        is_shared = isinstance(leaf, Tensor) and leaf.shape[:1] in ((), (1,))
        if is_shared or isinstance(leaf, numbers.Number | str | None):
            return leaf
        raise CannotSplit

    return map_leaves(take, batch, lambda v: isinstance(v, PackedSequence) or is_sample_list(v))
