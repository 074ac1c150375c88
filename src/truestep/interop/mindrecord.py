"""MindRecord files as a map-style dataset."""

import bisect
import itertools
import operator
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from truestep.errors import InputError
from truestep.interop.mindrecord_shard import Shard

StrPath = str | os.PathLike[str]


class MindRecordDataset(Dataset[dict[str, Any]]):
    """A map-style dataset of the rows of MindRecord files, in the order that MindSpore reads them.

    A row is a dict. Its values are NumPy arrays for fields with a shape, and otherwise `int`,
    `float`, `str` or `bytes`. Only the rows' positions are kept in memory (32 bytes a row). No file
    stays open, so the dataset works in dataloader workers under any start method.

    Args:
        path: One file, which stands for all the shards that were written with it, or a list of the
            only shards to read, as in MindSpore's `MindDataset`. Each shard needs its `.db` index
            beside it.

    Attributes:
        schema: Maps each field's name to a dict with its `type`, and its `shape` if it is an array.
        files: The paths of the shards, in the order of their rows.

    Raises:
        InputError: If a shard or an index is missing or damaged, or the `mindspore` extra is not
            installed.
    """

    def __init__(self, path: StrPath | Sequence[StrPath]) -> None:
        if isinstance(path, str | os.PathLike):
            self._shards = Shard(Path(path)).with_siblings()
        else:
            self._shards = [Shard(Path(file)) for file in path]
        if not self._shards:
            raise InputError("MindRecordDataset needs at least one file, and got an empty list.")
        first = self._shards[0]
        for shard in self._shards:
            if shard.schema != first.schema:
                raise InputError(f"{shard.path}: its fields differ from those of {first.path}.")
        self.schema = first.schema
        self.files = [shard.path for shard in self._shards]
        self._starts = [0, *itertools.accumulate(map(len, self._shards))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> dict[str, Any]:
        if not -len(self) <= operator.index(index) < len(self):
            raise IndexError(f"row {index} is outside a dataset of {len(self)} rows")
        row = operator.index(index) % len(self)
        shard = bisect.bisect_right(self._starts, row) - 1
        return self._shards[shard].read(row - self._starts[shard])

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))
