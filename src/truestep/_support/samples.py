"""The samples inside a ready batch: how many there are, and a batch of some of them."""

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_sequence, unpack_sequence

from truestep._support.tree import items_of, map_leaves

_TARGET_NAMES = ("labels", "label", "y", "target", "targets")


def count_samples(batch: Any) -> int:
    """The length that the batch's parts agree on. Failing that, its target's, or else 1."""
    if type(batch) in (list, tuple):  # The usual batch, which each step counts.
        rows = {len(part) if type(part) is Tensor and part.ndim else None for part in batch}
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
