"""Hashes that show whether two readings of the data gave the same values."""

import hashlib
import itertools
import numbers
import os
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep._support.tree import items_of, tensors_in

SAMPLED = 32


def fingerprint(value: Any) -> str:
    """Return a hash of every byte of every tensor in `value`."""
    digest = hashlib.blake2b(digest_size=6)
    for tensor in tensors_in(value):
        digest.update(_bytes_of(tensor.to_dense()))
    return digest.hexdigest()


def quick_fingerprint(value: Any, start: int = 0) -> int:
    """Return a CRC of a bounded number of values from all over `value`, continuing from `start`.

    Checkpoints hold these results, so the algorithm must never change.
    """
    for piece in itertools.islice(_pieces(value), SAMPLED**2):
        start = zlib.crc32(piece, start)
    return start


def pieces_of(value: Any) -> list[bytes]:
    """Return up to 1,024 evenly spaced parts of the nested `value` as bytes, for hashing.

    Unlike `quick_fingerprint`, this includes `os.PathLike` values.
    """
    return list(itertools.islice(_pieces(value, with_paths=True), SAMPLED**2))


def is_milestone(start: int, end: int) -> bool:
    """Return whether a power of two or a multiple of 4,096 lies in the interval (start, end].

    The data's order is fingerprinted only at those indices, to keep the cost low.
    """
    return start.bit_length() != end.bit_length() or start >> 12 != end >> 12


def _pieces(value: Any, with_paths: bool = False) -> Iterator[bytes]:
    if isinstance(value, Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_meta):
            yield _bytes_of(_thinned(value.reshape(-1)))
    elif isinstance(value, np.ndarray):
        yield from _pieces(_thinned(value.reshape(-1)).tolist())
    elif isinstance(value, numbers.Number | str | bytes):
        yield str(_thinned(value) if isinstance(value, bytes) else value).encode(errors="replace")
    elif with_paths and isinstance(value, os.PathLike):
        yield os.fsencode(value)
    elif isinstance(value, list | tuple):
        for item in _thinned(value):
            yield from _pieces(item, with_paths)
    else:
        for _, item in items_of(value) or ():
            yield from _pieces(item, with_paths)


def _thinned(values: Any) -> Any:
    # An odd stride doesn't stay in one column of a table whose width is a power of two.
    return values[:: len(values) // SAMPLED | 1]


def _bytes_of(tensor: Tensor) -> bytes:
    values = tensor.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return values.view(torch.uint8).numpy().tobytes()
