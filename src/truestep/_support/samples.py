"""The samples inside a ready batch: how many there are, and a batch of some of them."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from truestep._support.tree import items_of, map_leaves, rebuilt_with

_TARGET_NAMES = ("labels", "label", "y", "target", "targets")


def count_samples(batch: Any) -> int:
    """The length that the batch's parts agree on. Failing that, its target's, or else 1."""
    lengths = _lengths(batch)
    if agreed := _agreed(lengths):
        return agreed[0]
    target = next((name for name in _TARGET_NAMES if name in lengths), None)
    if target is None and isinstance(batch, list | tuple) and lengths:
        return lengths[max(lengths)][0]
    return lengths.get(target, next(iter(lengths.values()), [1]))[0]


def has_clear_length(batch: Any) -> bool:
    """Whether `count_samples` is more than a guess."""
    return bool(_agreed(_lengths(batch)))


def _agreed(lengths: Mapping[Any, list[int]]) -> list[int]:
    # A part of length 1, such as shared position ids, may be meant for all samples.
    parts = [own for own in lengths.values() if own != [1]] or list(lengths.values())
    return [n for n in parts[0] if all(n in own for own in parts)] if parts else []


def _lengths(batch: Any) -> dict[Any, list[int]]:
    """For each part of the batch, the numbers of samples that it may hold, likeliest first."""
    items = None if _own_length(batch) is not None else items_of(batch)
    return {key: own for key, item in items or [(0, batch)] if (own := _possible_lengths(item))}


def _own_length(value: Any) -> int | None:
    if isinstance(value, Tensor):
        return value.shape[0] if value.ndim else None
    if isinstance(value, PackedSequence):
        return int(value.batch_sizes[0])
    if isinstance(value, list | tuple | dict):
        return None
    # As PyTorch Geometric's and DGL's batches have.
    counts = (getattr(value, name, None) for name in ("num_graphs", "batch_size"))
    return next((count for count in counts if isinstance(count, int)), None)


def _possible_lengths(value: Any) -> list[int]:
    if (length := _own_length(value)) is not None:
        return [length]
    if not isinstance(value, list | tuple) or hasattr(value, "_fields"):
        return _agreed(_lengths(value)) if items_of(value) else []
    leading = {_own_length(item) for item in value}
    if len(leading) != 1 or (length := leading.pop()) is None:
        return [len(value)] if value else []
    # Tensors of one length: a sample each, as pictures are, or several views of all samples.
    are_pictures = getattr(value[0], "ndim", 0) == 3 and length in (1, 3)
    return [len(value), length] if are_pictures else [length, len(value)]


class SamplePool(NamedTuple):
    """Samples that can be made into batches anew.

    Attributes:
        size: How many there are.
        batch_size: How many of them a batch is known to have room for.
        batch_of: Makes the batch of the samples at those places.
    """

    size: int
    batch_size: int
    batch_of: Callable[[Sequence[int]], Any]


class CannotSplit(Exception):
    """A batch has a part that is not laid out a sample to a row."""


def take_samples(batch: Any, samples: int, rows: Sequence[int]) -> Any:
    """The batch of those of its `samples` rows. Raises `CannotSplit`."""

    def is_sample_list(value: Any) -> bool:
        if value is batch or type(value) not in (list, tuple) or len(value) != samples:
            return False
        return not all(_own_length(item) == samples for item in value)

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


def pool_of_rows(batches: Sequence[Any]) -> SamplePool:
    """The rows of these batches. Those of several can be joined only if their shapes agree."""
    sizes = list(map(count_samples, batches))
    places = [(number, row) for number, size in enumerate(sizes) for row in range(size)]

    def batch_of(taken: Sequence[int]) -> Any:
        if len(batches) == 1:
            return take_samples(batches[0], sizes[0], taken)
        rows = (places[place] for place in taken)
        return _joined([take_samples(batches[n], sizes[n], [row]) for n, row in rows], top=True)

    return SamplePool(len(places), max(sizes), batch_of)


def _joined(values: list[Any], *, top: bool = False) -> Any:
    first = values[0]
    if any(type(value) is not type(first) for value in values) or isinstance(first, PackedSequence):
        raise CannotSplit
    if isinstance(first, Tensor) and first.ndim:
        if len({(value.shape[1:], value.dtype, value.device) for value in values}) > 1:
            raise CannotSplit
        return torch.cat(values)
    if type(first) in (list, tuple) and len(first) == 1 and not top:
        return type(first)(item for value in values for item in value)
    each = [dict(items_of(value) or ()) for value in values]
    if any(items.keys() != each[0].keys() for items in each):
        raise CannotSplit
    joined = [_joined([items[key] for items in each]) for key in each[0]]
    return rebuilt_with(first, joined) if joined else first
