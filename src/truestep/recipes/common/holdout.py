"""Validation items for data that has no validation split."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Sequence

from truestep.recipes.common.files import RunFiles

logger = logging.getLogger("truestep")

FILE_NAME = "holdout.json"


def digest(name: str) -> str:
    """A short hash, by which names are shuffled the same way on every machine."""
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


class Holdout:
    """The names that a run holds out, chosen at its first start and kept with it.

    So no training item ever moves into validation, whatever is removed or added later.
    """

    def __init__(self, files: RunFiles | None = None) -> None:
        self._files = files
        self._names: list[str] | None = None

    def choose(self, names: Sequence[str], first_choice: Callable[[], Iterable[int]]) -> set[int]:
        """The places in `names` to hold out. `first_choice` gives them for a new run."""
        kept = set((self._files and self._files.read_json(FILE_NAME)) or ())
        if held := {place for place, name in enumerate(names) if name in kept}:
            return held
        if kept:
            logger.warning(
                "The data has none of the items that this run held out, so others are chosen. "
                "If the run has trained on them, its scores are too good."
            )
        rule = self._files and self._files.holdout_rule
        self._names = sorted({names[place] for place in (rule(names) if rule else first_choice())})
        chosen = set(self._names)
        return {place for place, name in enumerate(names) if name in chosen}

    def keep(self) -> None:
        if self._files and self._names:
            self._files.keep_json(FILE_NAME, self._names)
