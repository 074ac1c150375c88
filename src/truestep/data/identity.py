"""Detecting that a resumed run's dataset indices refer to other samples than they did before.

No sample is loaded, since `__getitem__` may open files, count its calls or augment at random. The
fingerprints are of what the datasets hold: the indices of each split (a `Subset` or a
`SubsetRandomSampler`), and each "column", which is a list, array or table with an entry for every
sample.
"""

import collections
import copy
import enum
import itertools
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, DataLoader, IterableDataset, Subset, SubsetRandomSampler

from truestep.data.fingerprints import pieces_of
from truestep.data.mixture import Mixture
from truestep.data.parts import has_set_epoch, parts_of
from truestep.state.scope import package_of

MOST_SEARCHED = 100_000
"""How many entries of a column that has changed are searched for the entries that it had."""

_ENTRIES_AT_ONCE = 256


class Difference(enum.Enum):
    """The ways in which resumed data can differ from the data that was trained on."""

    SPLIT = "other samples are in the training part of a split"
    ORDER = "the same indices give other samples"


class DataIdentity:
    """Fingerprints of which samples `data` holds, so that a resume can detect other data.

    They cover the indices of each `Subset` or `SubsetRandomSampler` (a "split"), and each list,
    array or table in a dataset that has an entry for every sample (a "column"). About a hundred
    entries of each are hashed, and no sample is loaded.

    Attributes:
        marks: The fingerprints as plain values, for a checkpoint: a list for each split under
            "splits", and for each column, by path, under "columns". The marks of each source of a
            `Mixture` are under "sources", by name, since a resume may add or drop sources.
    """

    def __init__(self, data: Any) -> None:
        found = parts_of(data, lambda part: not isinstance(part, Mixture))
        parts = [] if isinstance(data, Sequence) else [part for _, part in found]
        self._sources = {
            name: DataIdentity(ConcatDataset([dataset]))
            for part in parts
            if isinstance(part, Mixture)
            for name, dataset in part.datasets.items()
        }
        splits = [p.indices for p in parts if isinstance(p, Subset | SubsetRandomSampler)]
        self._columns = {
            f"{number}{path}": _Column(entries)
            for number, dataset in enumerate(_datasets_among(parts))
            for path, entries in _columns_of(dataset)
        }
        self._is_split = bool(splits)
        self.marks: dict[str, Any] = {
            "splits": [_Column(indices).marks for indices in splits if _is_column(indices)],
            "columns": {path: c.marks for path, c in self._columns.items() if c.names_samples},
        }
        if self._sources:
            self.marks["sources"] = {name: each.marks for name, each in self._sources.items()}

    def difference_from(self, marks: dict[str, Any]) -> Difference | None:
        """Return how the data differs from the fingerprints `marks` of a checkpoint, or None.

        Only another split or a reordering counts. Entries that were edited or appended don't, nor
        does a split that is only longer or shorter.
        """
        differences = {self._own_difference(marks)} | {
            self._sources[name].difference_from(then)
            for name, then in marks.get("sources", {}).items()
            if name in self._sources
        }
        return next((each for each in Difference if each in differences), None)

    def _own_difference(self, marks: dict[str, Any]) -> Difference | None:
        splits = marks.get("splits", []), self.marks["splits"]
        if len(splits[0]) == len(splits[1]) and any(map(_replaced, *splits)):
            return Difference.SPLIT
        for path, then in marks.get("columns", {}).items():
            column = self._columns.get(path)
            if column is None or len(replaced := _replaced(then, column.marks)) < 2:
                continue
            if column.count_found_once(replaced) >= 2:
                is_split = self._is_split or column.is_selection
                return Difference.SPLIT if is_split else Difference.ORDER
            if len(column.entries) > MOST_SEARCHED and 2 * len(replaced) > len(then):
                return Difference.ORDER
        return None


class _Column:
    """A sequence with an entry for each sample, and the fingerprints of some of its entries.

    File paths are hashed relative to their common folder, so that the dataset may be moved.
    """

    def __init__(self, entries: Any) -> None:
        self.entries = entries
        pieces = list(map(pieces_of, _entries_at(entries, list(_marked(len(entries))))))
        paths = [piece for entry in pieces for piece in entry if b"/" in piece and 0 not in piece]
        self._root = _shared_folder(paths)
        self.marks = list(map(self._fingerprint, pieces))

    @property
    def names_samples(self) -> bool:
        """Whether the entries tell the samples apart, which labels or an empty cache don't."""
        return 4 * len(set(self.marks)) > 3 * len(self.marks)

    @property
    def is_selection(self) -> bool:
        """Whether `entries` is a Hugging Face dataset that uses only some rows of its table."""
        return _is_hugging_face(self.entries) and len(self.entries) < self.entries.data.num_rows

    def count_found_once(self, fingerprints: set[int]) -> int:
        """Return how many of `fingerprints` belong to exactly one entry."""
        found: collections.Counter[int] = collections.Counter()
        indices = range(min(len(self.entries), MOST_SEARCHED))
        for start in indices[::_ENTRIES_AT_ONCE]:
            entries = _entries_at(self.entries, list(indices[start : start + _ENTRIES_AT_ONCE]))
            found.update(map(self._fingerprint, map(pieces_of, entries)))
        return sum(found[fingerprint] == 1 for fingerprint in fingerprints)

    def _fingerprint(self, pieces: list[bytes]) -> int:
        return zlib.crc32(b"\0".join(piece.removeprefix(self._root) for piece in pieces))


def _shared_folder(paths: list[bytes]) -> bytes:
    """Return the leading folders that all `paths` share. They may be relative, or URLs."""
    levels = zip(*(path.split(b"/")[:-1] for path in paths), strict=False)
    shared = itertools.takewhile(lambda names: len(set(names)) == 1, levels)
    return b"".join(names[0] + b"/" for names in shared)


def _replaced(then: list[int], now: list[int]) -> set[int]:
    """Return the fingerprints in `then` that differ from the one at the same index of `now`."""
    return {old for old, new in zip(then, now, strict=False) if old != new}


def _marked(length: int) -> Iterator[int]:
    """Yield the indices below `length` to fingerprint, with gaps that grow by about an eighth.

    A longer sequence only adds indices, so the fingerprints still match after data is appended.
    """
    index = 0
    while index < length:
        yield index
        index += 1 + index // 8


def _datasets_among(parts: list[Any]) -> list[Any]:
    """Return the map-style datasets that the loaders, subsets and concatenations in `parts` use."""
    held = [part.dataset for part in parts if isinstance(part, DataLoader | Subset)]
    held += [each for part in parts if isinstance(part, ConcatDataset) for each in part.datasets]
    return [
        dataset
        for dataset in {id(dataset): dataset for dataset in held}.values()
        if hasattr(dataset, "__len__")
        and not isinstance(dataset, Subset | ConcatDataset | IterableDataset | Mixture)
    ]


def _columns_of(dataset: Any) -> Iterator[tuple[str, Any]]:
    """Yield (path, sequence) for each list, array or table in `dataset` with an entry per sample.

    Objects that have a `set_epoch` method are not searched, since it may shuffle their contents.
    """
    try:
        length = len(dataset)
    except (TypeError, NotImplementedError):  # A custom sampler needs no length.
        return

    def is_column(part: Any) -> bool:
        is_group = type(part) is tuple and all(map(_is_column, part[:2]))  # As a TensorDataset's.
        return _is_column(part) and not is_group and len(part) == length

    def enter(part: Any) -> bool:
        is_listed = isinstance(part, Subset | ConcatDataset | Mixture)
        return not (is_listed or is_column(part) or has_set_epoch(part))

    yield from ((path, part) for path, part in parts_of(dataset, enter) if is_column(part))


def _is_hugging_face(part: Any) -> bool:
    return package_of(type(part)) == "datasets" and type(part).__name__ == "Dataset"


def _is_pandas(part: Any) -> bool:
    return package_of(type(part)) == "pandas" and hasattr(type(part), "iloc")


def _is_column(part: Any) -> bool:
    """Return whether `part` is a list, array or table that can be indexed without user code."""
    if type(part) is Tensor:
        is_dense = part.layout == torch.strided and not (part.is_nested or part.is_quantized)
        return is_dense and not part.is_meta and part.ndim > 0
    if isinstance(part, np.ndarray):
        return part.ndim > 0
    return type(part) in (list, tuple, range) or _is_hugging_face(part) or _is_pandas(part)


def _entries_at(column: Any, indices: list[int]) -> list[Any]:
    if not indices:
        return []
    if _is_hugging_face(column):
        column = copy.copy(column)
        column.set_format("arrow")  # This format neither decodes nor transforms.
        return column[indices].to_pylist()
    if _is_pandas(column):
        return column.iloc[indices].to_numpy().tolist()
    if isinstance(column, Tensor | np.ndarray) and column.ndim == 1:
        return column[indices].tolist()
    return [column[index] for index in indices]
