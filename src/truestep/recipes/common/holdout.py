"""Choosing validation items in data that has no validation split."""

import hashlib
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from truestep.recipes.common.files import RunFiles

logger = logging.getLogger("truestep")

FILE_NAME = "holdout.json"


def digest(name: str) -> str:
    """Return a short hash of `name`. Sorting by it shuffles names alike on every machine."""
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


class Holdout:
    """The training items that a run uses for validation, chosen at its first start.

    Their names are kept in the run's `holdout.json`, so no training item moves into validation when
    files are later added or removed. A name must not depend on where the data is: use a path
    relative to the data folder, or a hash of the contents.
    """

    def __init__(self, files: RunFiles | None = None) -> None:
        self._files = files
        self._names: list[str] | None = None

    def choose(self, names: Sequence[str], first_choice: Callable[[], Iterable[int]]) -> set[int]:
        """Return the indices in `names` of the items to hold out.

        `first_choice` returns such indices. It is called only if the run has no list yet, or none
        of the listed items is left. Items with the same name are held out together.
        """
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
        """Write the names that `choose` picked to the run's files, unless the run has a list."""
        if self._files and self._names:
            self._files.keep_json(FILE_NAME, self._names)


def _listed_indices(names: Sequence[str], listed: set[str]) -> set[int]:
    """Return the indices of the listed items. "NAME#2" lists only the second item called NAME."""
    held, copies = set(), Counter[str]()
    for index, name in enumerate(names):
        copies[name] += 1
        if name in listed or f"{name}#{copies[name]}" in listed:
            held.add(index)
    return held
