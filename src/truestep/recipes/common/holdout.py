"""Choosing validation items in data that has no validation split, wherever that data is."""

import hashlib
import heapq
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles

logger = logging.getLogger("truestep")

FILE_NAME = "holdout.json"
SAMPLE_FILE_NAME = "data_sample.json"
_SAMPLE_SIZE = 32

Contents = Callable[[int], Path | bytes] | None
"""Takes an item's index, and returns its file or its bytes. None: the names are content hashes."""


def digest(name: str) -> str:
    """Return a short hash of `name`. Sorting by it shuffles names alike on every machine."""
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


class Holdout:
    """The training items that a run uses for validation, chosen at its first start.

    Their names are kept in the run's `holdout.json`, so no training item moves into validation when
    files are later added or removed. A name must not depend on where the data is: use a path
    relative to the data folder, or a hash of the contents.

    The run also keeps the content hashes of a few items, by which `recognises` tells the run's data
    in another place from other data with the same file names.
    """

    def __init__(self, files: RunFiles | None = None) -> None:
        self._files = files
        self._names: list[str] | None = None
        self._sample: dict[str, str] = {}

    def remember(self, names: Sequence[str], contents: Contents = None) -> None:
        """Hash the contents of up to 32 training items, by which `recognises` knows the data later.

        `keep` saves the hashes. Nothing is done if the run has saved some already.
        """
        if self._files and not self._files.has(SAMPLE_FILE_NAME):
            chosen = heapq.nsmallest(_SAMPLE_SIZE, range(len(names)), lambda i: digest(names[i]))
            self._sample = {names[index]: _content_hash(contents, index) for index in chosen}

    def recognises(self, names: Sequence[str], contents: Contents = None) -> bool:
        """Return whether these items are the run's training data, perhaps moved or copied.

        They are if over half of the items whose hashes the run has saved are here, unchanged.
        """
        if self._files is None:
            return False
        sample = self._files.read_json(SAMPLE_FILE_NAME)
        if not sample:
            return bool(self._files.data_rule and self._files.data_rule(names))
        places = {name: index for index, name in enumerate(names) if name in sample}
        same = sum(_content_hash(contents, index) == sample[name] for name, index in places.items())
        return 2 * same > len(sample)

    def choose(
        self,
        names: Sequence[str],
        first_choice: Callable[[], Iterable[int]],
        contents: Contents = None,
    ) -> set[int]:
        """Return the indices in `names` of the items to hold out for validation.

        They are the items on the run's saved list. If it has no list yet, or none of the listed
        items is left, `first_choice()` gives the indices. Items with the same name go together.
        """
        self.remember(names, contents)
        kept = self._files and self._files.read_json(FILE_NAME)
        if not kept and self._files and self._files.holdout_rule:
            kept = self._names = sorted(self._files.holdout_rule(names))
        if held := _listed_indices(names, set(kept or ())):
            return held
        if kept:
            logger.warning(
                "The data has none of the items that this run held out, so others are chosen. "
                "If the run has trained on them, its scores are too good."
            )
        self._names = sorted({names[index] for index in first_choice()})
        return _listed_indices(names, set(self._names))

    def keep(self) -> None:
        """Save the held-out names and the content hashes in the run's files, unless it has them."""
        if self._files and self._sample:
            self._files.keep_json(SAMPLE_FILE_NAME, self._sample)
        if self._files and self._names:
            self._files.keep_json(FILE_NAME, self._names)


def _content_hash(contents: Contents, index: int) -> str:
    """Return a hash of an item's contents, or "" if it has none or can't be read."""
    if contents is None:
        return ""
    try:
        item = contents(index)
        if isinstance(item, Path):
            item = item.read_bytes() if item.is_file() else b""
    except (OSError, InputError):
        return ""
    return hashlib.blake2b(item, digest_size=8).hexdigest()


def _listed_indices(names: Sequence[str], listed: set[str]) -> set[int]:
    """Return the indices of the listed items. "NAME#2" lists only the second item called NAME."""
    held, copies = set(), Counter[str]()
    for index, name in enumerate(names):
        copies[name] += 1
        if name in listed or f"{name}#{copies[name]}" in listed:
            held.add(index)
    return held
