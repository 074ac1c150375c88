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
    """Random access to the rows of a MindRecord dataset, in the order MindSpore reads them.

    As with MindSpore's `MindDataset`, one path stands for all the shards written with that file,
    and a list for only those named. Each needs its `.db` index beside it.

    A row is a dict: NumPy arrays for fields with a shape, and otherwise `int`, `float`, `str` or
    `bytes`. Only the rows' positions are kept in memory (32 bytes a row), and no file stays open,
    so the dataset works in loader workers however they are started.

    Attributes:
        schema: each field's `type`, and `shape` if it is an array.
        files: the shards, in order.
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
