"""Keeping the examples that are trained on apart from the examples that are scored."""

import logging

import numpy as np

from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles
from truestep.recipes.language_model.cache import Entry
from truestep.recipes.language_model.encoding import Kind
from truestep.recipes.language_model.examples import Examples

logger = logging.getLogger("truestep")

FILE_NAME = "held_out_names.npy"


class Overlap:
    """The rows that a run leaves out, since its training files and its scored files share them.

    What the validation and test files have at the run's first start is never trained on. The run
    may have trained on what those files gain later, so that is left out of the scores instead.

    Args:
        files: The run's files, which keep the names of the scored rows of the first start.
        entries: The encoded files of each split.

    Attributes:
        rows: For each split, whether each row is left out.
    """

    def __init__(self, files: RunFiles, entries: dict[str, Entry]) -> None:
        self._files, self._entries = files, entries
        scored = {split: entry.arrays.rows for split, entry in entries.items()}
        train = scored.pop("train")
        self._names = self._saved() if files.has(FILE_NAME) else _names_of(*scored.values())
        self.rows = {"train": _is_among(train, self._names)}
        for split, rows in scored.items():
            self.rows[split] = ~np.isin(rows["name"], self._names)
            if self.rows[split].any():
                self.rows[split] &= _is_among(rows, _names_of(train[~self.rows["train"]]))

    def keep(self) -> None:
        """Save the names of the scored rows in the run's files, unless it has them."""
        self._files.keep(FILE_NAME, lambda path: np.save(path, self._names))

    def removed_from(self, split: str, examples: Examples, max_length: int) -> Examples:
        """Return the split's `examples` without the shared rows, and say how many those are."""
        entry, is_shared = self._entries[split], self.rows[split]
        if not is_shared.any():
            return examples
        why, repair = "the run may have trained on them", "Give that split other data."
        if split == "train":
            why = "the validation or test data has them too"
            repair = "Give those splits other data, or remove them to have a part held out."
        first, rest = entry.origin(int(is_shared.argmax())), Examples(entry, max_length, ~is_shared)
        if not len(rest):
            raise InputError(
                f"all the examples of the {split} split are left out, since {why}. The first is "
                f"{first}. {repair}"
            )
        logger.warning(
            "%s split: %d of %d examples are left out, since %s. The first is %s.",
            *(split, len(Examples(entry, max_length, is_shared)), len(examples), why, first),
        )
        return rest

    def _saved(self) -> np.ndarray:
        path = self._files.path(FILE_NAME)
        try:
            return np.load(path, allow_pickle=False)
        except (ValueError, EOFError):
            raise InputError(f"{path} is damaged. Copy the run again.") from None


def _names_of(*splits: np.ndarray) -> np.ndarray:
    """Return the names of the rows in `splits`, and the names of their pairs' prompts."""
    prompts = [rows["prompt_name"][rows["kind"] == Kind.CHOSEN] for rows in splits]
    return np.concatenate([np.empty(0, np.uint64), *(rows["name"] for rows in splits), *prompts])


def _is_among(rows: np.ndarray, names: np.ndarray) -> np.ndarray:
    """Return, for each row, whether `names` has the row or, for a pair, its prompt.

    If `names` has all the prompts, as when all pairs have the same prompt, only whole pairs count.
    """
    has_prompt = np.isin(rows["prompt_name"], names)
    return np.isin(rows["name"], names) | (has_prompt & ~has_prompt.all())
