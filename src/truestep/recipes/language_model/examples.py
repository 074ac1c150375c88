"""A dataset of examples of at most `max_length` tokens, cut from rows in the cache."""

import copy
from typing import NamedTuple, Self

import numpy as np
from torch.utils.data import Dataset

from truestep.recipes.common.holdout import digest
from truestep.recipes.language_model.cache import Entry
from truestep.recipes.language_model.encoding import Example, Kind


class Preference(NamedTuple):
    """The examples of a better and a worse answer to the same prompt."""

    chosen: Example
    rejected: Example


class Examples(Dataset[Example | Preference]):
    """The examples in some rows of an entry. Only their places are held in memory.

    A text that is longer than `max_length` becomes several examples, which overlap by one token so
    that the loss covers each token once. Any other row is truncated, and is left out if none of its
    answer remains.

    Args:
        entry: The encoded rows.
        max_length: The most tokens in an example.
        chosen: For each row, whether to use it. None: all rows.

    Attributes:
        names: A hash for each example, by which a resume notices that the order has changed.
    """

    def __init__(self, entry: Entry, max_length: int, chosen: np.ndarray | None = None) -> None:
        self._entry, self._max_length = entry, max_length
        rows = entry.arrays.rows
        kinds = rows["kind"]
        chosen = (kinds != Kind.REJECTED) & (True if chosen is None else chosen)
        # Adjacent spans of a text form one stretch. A stretch in the middle of its text begins with
        # the token before it, as the context of its first token.
        continues = chosen & np.roll(chosen, 1) & (kinds == Kind.MORE_TEXT)
        first = np.flatnonzero(chosen & ~continues)
        last = np.flatnonzero(chosen & ~np.roll(continues, -1))
        starts = rows["start"][first] - (kinds[first] == Kind.MORE_TEXT)
        ends = rows["start"][last] + rows["length"][last]
        targets, stride = np.maximum(ends - starts - 1, 0), max_length - 1
        windows = (targets + stride - 1) // stride
        is_text = kinds[first] <= Kind.MORE_TEXT
        counts = np.where(is_text, windows, has_answer(rows, max_length)[first])

        window = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        self._places = np.repeat(np.stack([first, starts, ends]), counts, axis=1)
        self._places[1] += window * stride
        self.names = rows["name"][self._places[0]] + window.astype(np.uint64)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, index: int) -> Example | Preference:
        row, start, end = self._places[:, index].tolist()
        example, rows = self._example(start, end), self._entry.arrays.rows
        if rows[row]["kind"] != Kind.CHOSEN:
            return example
        return Preference(example, self._example(end, end + int(rows[row + 1]["length"])))

    def sample_name(self, index: int) -> str:
        """Return the example's file and line, for `truestep explain` and the report."""
        return self._entry.origin(self._places[0, index])

    def sides(self, index: int) -> list[Example]:
        """Return the example at `index` in a list, or a pair's chosen and rejected examples."""
        item = self[index]
        return list(item) if isinstance(item, Preference) else [item]

    def of_files(self, files: list[int]) -> Self:
        """Return a dataset of the examples that come from the entry's files at these indices."""
        kept = np.isin(self._entry.arrays.rows["file"][self._places[0]], files)
        part = copy.copy(self)
        part._places, part.names = self._places[:, kept], self.names[kept]
        return part

    def lengths(self) -> np.ndarray:
        """Return each example's number of tokens. Both sides of a pair count."""
        rows, (row, starts, ends) = self._entry.arrays.rows, self._places
        rejected = np.where(rows["kind"] == Kind.CHOSEN, np.roll(rows["length"], -1), 0)[row]
        return np.minimum(ends - starts, self._max_length) + np.minimum(rejected, self._max_length)

    def count_learnt(self) -> int:
        """Return the number of tokens that the loss covers. It reads all the examples."""
        sides = (side for index in range(len(self)) for side in self.sides(index))
        return sum(int(np.count_nonzero(side.is_learnt)) for side in sides)

    def fingerprint(self) -> str:
        """Return a hash of the examples, to check that two scores come from the same data."""
        pairs = zip(self.names.tolist(), self.lengths().tolist(), strict=True)
        return digest(" ".join(f"{name:016x}:{length}" for name, length in pairs))

    def _example(self, start: int, end: int) -> Example:
        arrays, part = self._entry.arrays, slice(start, min(end, start + self._max_length))
        is_learnt = arrays.is_learnt[part].copy()
        is_learnt[:1] = False
        return Example(arrays.tokens[part].copy(), is_learnt)


def has_answer(rows: np.ndarray, max_length: int) -> np.ndarray:
    """Return, for each row, whether its first `max_length` tokens have any to learn.

    The chosen row of a pair has none if the rejected row has none.
    """
    has = np.maximum(rows["given"], 1) < np.minimum(rows["length"], max_length)
    return has & (np.roll(has, -1) | (rows["kind"] != Kind.CHOSEN))
