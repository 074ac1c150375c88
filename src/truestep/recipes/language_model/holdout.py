"""Choosing the rows to validate on, in data that has no validation split."""

import numpy as np

from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.holdout import FILE_NAME, SAMPLE_FILE_NAME, Holdout, digest
from truestep.recipes.language_model.encoding import Kind

ONE_IN = 20
MOST_HELD_OUT, MOST_SPANS_HELD_OUT = 500, 5000
_SAMPLE_SIZE = 32


class RowHoldout:
    """The documents that a run holds out, which don't depend on the tokenizer or `max_length`.

    A text is held out span by span if there are fewer than `ONE_IN` documents, or if it is over a
    quarter of the data. Copies of a document or a span have the same name, and so go together. So
    do the preference pairs of one prompt, unless all pairs have that prompt.

    `Holdout` takes lists of names as text. It is given only the few names that matter to it, so
    that a start takes no longer on a large corpus.
    """

    def __init__(self, files: RunFiles | None) -> None:
        self._files, self._holdout = files, Holdout(files)
        self._of_sources: dict[str, list[str]] = {}

    def keep(self) -> None:
        """Save the names of the held-out rows in the run's files, unless it has them."""
        self._holdout.keep()
        if self._files:
            for file_name, names in self._of_sources.items():
                self._files.keep_json(file_name, names)

    def remember(self, rows: np.ndarray) -> None:
        """Pick some of the training rows, by which `recognises` knows the data later.

        Call it after `choose`, which picks among names of documents that no row may have.
        """
        self._holdout.remember(_as_text(np.sort(rows["name"])[-_SAMPLE_SIZE:]))

    def recognises(self, rows: np.ndarray) -> bool:
        """Return whether `rows` are the run's training data, perhaps moved or a little edited."""
        names = rows["name"]
        listed = self._listed(FILE_NAME, SAMPLE_FILE_NAME)
        return self._holdout.recognises(
            _as_text(np.append(names[np.isin(names, listed)], names[:1]))
        )

    def choose(self, rows: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
        """Return, for each row, whether it is held out.

        `is_usable` says which rows give an example. It matters only if the usual choice has none.
        """
        documents, first = _names_of_documents(rows), _usable_choice(rows, is_usable)
        listed = self._listed(FILE_NAME)
        present = listed[np.isin(listed, rows["name"]) | np.isin(listed, documents)]
        candidates = np.concatenate([first, present])
        indices = self._holdout.choose(_as_text(candidates), lambda: range(len(first)))
        held = candidates[sorted(indices)]
        return np.isin(rows["name"], held) | np.isin(documents, held)

    def choose_by_source(
        self, rows: np.ndarray, is_usable: np.ndarray, sources: dict[str, np.ndarray]
    ) -> np.ndarray:
        """Return, for each row, whether it is held out, given a mask of each source's rows.

        Each source has a list of its own, so that a resume may add sources. A source that would be
        left with nothing to train on is not held out from.
        """
        documents, held = _names_of_documents(rows), np.zeros(len(rows), bool)
        for source, is_own in sources.items():
            file_name = f"holdout-{digest(source)}.json"
            if not len(names := self._listed(file_name)):
                names = _usable_choice(rows[is_own], is_usable[is_own])
            is_named = np.isin(rows["name"], names) | np.isin(documents, names)
            if (is_own & is_usable & ~is_named).any():
                held |= is_named
                self._of_sources[file_name] = _as_text(names)
        return held

    def is_listed(self) -> bool:
        """Return whether the run has a list of held-out rows."""
        return bool(len(self._listed(FILE_NAME)))

    def is_complete(self, rows: np.ndarray) -> bool:
        """Return whether `rows` have all the names that the run's list holds out."""
        return bool(np.isin(self._listed(FILE_NAME), rows["name"]).all())

    def _listed(self, *file_names: str) -> np.ndarray:
        lists = [self._files.read_json(name) or () for name in file_names] if self._files else []
        return np.array([int(name, 16) for names in lists for name in names], np.uint64)


def _usable_choice(rows: np.ndarray, is_usable: np.ndarray) -> np.ndarray:
    """Return the first choice among all rows, or among the usable rows if that gives no example."""
    first = _first_choice(rows)
    is_chosen = np.isin(rows["name"], first) | np.isin(_names_of_documents(rows), first)
    return first if (is_usable & is_chosen).any() else _first_choice(rows[is_usable])


def _first_choice(rows: np.ndarray) -> np.ndarray:
    """Return the names of a twentieth of the documents or spans: those with the lowest hashes."""
    rows = rows[rows["kind"] != Kind.REJECTED]
    prompts = np.unique(rows["prompt_name"][rows["kind"] == Kind.CHOSEN])
    if len(prompts) > 1:
        return prompts[: _count_held_out(len(prompts))]
    begins = rows["kind"] != Kind.MORE_TEXT
    spans = np.diff(np.flatnonzero(begins), append=len(rows))
    is_whole = np.repeat((4 * spans <= len(rows)) & (len(spans) >= ONE_IN), spans)
    is_candidate = begins | ~is_whole
    names = np.where(is_whole, _sums_of_spans(rows), rows["name"])[is_candidate]
    sizes = np.where(is_whole, np.repeat(spans, spans), 1)[is_candidate]
    lowest = np.argsort(names)[: _count_held_out(len(names))]
    spans_before = np.cumsum(sizes[lowest]) - sizes[lowest]
    return names[lowest[spans_before < MOST_SPANS_HELD_OUT]]


def _count_held_out(total: int) -> int:
    return min(max(total // ONE_IN, 1), MOST_HELD_OUT)


def _names_of_documents(rows: np.ndarray) -> np.ndarray:
    """Return, for each row, the name of its document, or for a pair the name of its prompt."""
    return np.where(rows["kind"] >= Kind.CHOSEN, rows["prompt_name"], _sums_of_spans(rows))


def _sums_of_spans(rows: np.ndarray) -> np.ndarray:
    """Return, for each row, the sum of the names of its document's spans."""
    firsts = np.flatnonzero(rows["kind"] != Kind.MORE_TEXT)
    return np.repeat(np.add.reduceat(rows["name"], firsts), np.diff(firsts, append=len(rows)))


def _as_text(names: np.ndarray) -> list[str]:
    return [f"{name:016x}" for name in names.tolist()]
