"""Choosing validation items in data that has no validation split."""

import hashlib
import logging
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
        kept = set((self._files and self._files.read_json(FILE_NAME)) or ())
        if held := {index for index, name in enumerate(names) if name in kept}:
            return held
        if kept:
            logger.warning(
                "The data has none of the items that this run held out, so others are chosen. "
                "If the run has trained on them, its scores are too good."
            )
        rule = self._files and self._files.holdout_rule
        self._names = sorted({names[index] for index in (rule(names) if rule else first_choice())})
        chosen = set(self._names)
        return {index for index, name in enumerate(names) if name in chosen}

    def keep(self) -> None:
        """Write the names that `choose` picked to the run's files, unless the run has a list."""
        if self._files and self._names:
            self._files.keep_json(FILE_NAME, self._names)
