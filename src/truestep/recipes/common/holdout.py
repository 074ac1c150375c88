"""Choosing validation items in data that has no validation split, wherever that data is."""

import hashlib
import heapq
import itertools
import logging
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from truestep.errors import InputError
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.common.members import Location, Member

logger = logging.getLogger("truestep")

FILE_NAME = "holdout.json"
SIGNATURES_FILE_NAME = "holdout_signatures.json"
SAMPLE_FILE_NAME = "data_sample.json"
SIZE_FILE_NAME = "data_size.json"
_SAMPLE_SIZE = 32
_MOST_COPIES_COMPARED = 16
_PROBES = 8

Contents = Callable[[int], Location | bytes] | None
"""Takes an item's index, and returns its file or its bytes. None: the names are content hashes."""


def digest(name: str) -> str:
    """Return a short hash of `name`. Sorting by it shuffles names alike on every machine."""
    return hashlib.blake2b(name.encode(errors="replace"), digest_size=8).hexdigest()


class Holdout:
    """The training items that a run uses for validation, chosen at its first start.

    Their names are kept in the run's `holdout.json`, so no training item moves into validation when
    files are later added or removed. A name is a path relative to the data folder, a row's number,
    or a hash of the contents.

    The run also keeps the size and the content hash (the "signature") of each held-out item, and of
    a few other items. By these it finds its items under other names, and tells its data from other
    data with the same names.
    """

    def __init__(self, files: RunFiles | None = None) -> None:
        self._files = files
        self._names: list[str] | None = None
        self._unsaved: dict[str, Callable[[], object]] = {}

    @property
    def needs_items(self) -> bool:
        """Whether `remember` has anything to do."""
        files = self._files
        return bool(files and (files.conflicts or not files.has(SAMPLE_FILE_NAME)))

    def remember(self, names: Sequence[str], contents: Contents = None) -> None:
        """Pick up to 32 of the training items, by whose signatures the data is known later.

        `keep` saves the signatures, unless the run has saved some already. If the reading has
        conflicts, this also finds out whether the items are the run's own, with none added.
        """
        if (files := self._files) is None:
            return
        has_grown = len(names) > (files.read_json(SIZE_FILE_NAME) or len(names))
        if files.conflicts and not (files.has_own_data or has_grown):
            files.has_own_data = _is_data_of(files, _found_of_sample(files, names, contents), names)
        if not files.has(SAMPLE_FILE_NAME):
            chosen = heapq.nsmallest(_SAMPLE_SIZE, range(len(names)), lambda i: digest(names[i]))
            sample = _signatures(names, contents, chosen)
            count = len(names)
            self._unsaved |= {SAMPLE_FILE_NAME: lambda: sample, SIZE_FILE_NAME: lambda: count}

    def recognises(self, names: Sequence[str], contents: Contents = None) -> bool:
        """Return whether these items are the run's training data, perhaps renamed or reordered.

        They are if over half of the items that `remember` picked are here, unchanged. If fewer are
        here, and the run has trained on any of those, a warning says so.
        """
        if (files := self._files) is None:
            return False
        found = _found_of_sample(files, names, contents)
        files.has_own_data = _is_data_of(files, found, names)
        if not files.has_own_data and found - set(files.read_json(FILE_NAME) or ()):
            logger.warning("The run has trained on some of this data, so its scores are too good.")
        return files.has_own_data

    def was_chosen_from(self, names: Sequence[str], contents: Contents = None) -> bool:
        """Return whether these items are the run's training data, and it has held some out."""
        if not (self._files and self.recognises(names, contents)):
            return False
        if self._files.has(SAMPLE_FILE_NAME) and not self._files.has(FILE_NAME):
            logger.warning("The run has trained on this data, so its scores are too good.")
            return False
        return True

    def choose(
        self,
        names: Sequence[str],
        first_choice: Callable[[], Iterable[int]],
        contents: Contents = None,
    ) -> set[int]:
        """Return the indices in `names` of the items to hold out for validation.

        They are the items on the run's saved list, under whatever names they have. If it has no
        list yet, or none of the listed items is left, `first_choice()` gives the indices. Items
        with the same name go together.
        """
        self.remember(names, contents)
        # Rank 0 writes the list before the sample, so the other ranks look in the opposite order.
        has_sample = self._files and self._files.has(SAMPLE_FILE_NAME)
        kept = self._files and self._files.read_json(FILE_NAME)
        if not kept and self._files and self._files.holdout_rule:
            kept = sorted(self._files.holdout_rule(names))
        self._names = kept or None
        if held := self._renamed(names, contents):
            self._names = sorted(names[index] for index in held)
        elif not (held := _listed_indices(names, set(kept or ()))):
            if kept or has_sample:
                self._refuse_trained(kept or [], names, contents)
            self._names = sorted({names[index] for index in first_choice()})
            held = _listed_indices(names, set(self._names))
        if contents:
            self._unsaved[SIGNATURES_FILE_NAME] = partial(_signatures, names, contents, held)
        return held

    def _refuse_trained(self, kept: list[str], names: Sequence[str], contents: Contents) -> None:
        """Refuse to choose anew among items that the run has trained on, or seems to have.

        A run without signatures can only tell by the last parts of the `kept` names.
        """
        assert self._files is not None
        if self._files.read_json(SAMPLE_FILE_NAME):
            is_trained = bool(_found_of_sample(self._files, names, contents))
        else:
            present = {name.rpartition("/")[2] for name in names}
            is_trained = all(name.rpartition("/")[2] in present for name in kept)
        if is_trained:
            raise InputError(
                "the data has none of the items that this run validates on, so items that it has "
                "trained on would be scored. Put those back under their names, or add a val split."
            )
        logger.info("The data has none of the run's validation items, so others are chosen.")

    def _renamed(self, names: Sequence[str], contents: Contents) -> set[int]:
        """Return the indices of the held-out items if any of them has another name, or else none.

        While all the names are there, only the first 32 items are read, to check their contents.
        A row's number says nothing about its contents, so every item with such a name is read.
        """
        signatures = self._files and self._files.read_json(SIGNATURES_FILE_NAME)
        if not (signatures and contents):
            return set()
        first = {
            name: signature
            for place, (name, signature) in enumerate(signatures.items())
            if place < _SAMPLE_SIZE or name.rpartition("/")[2].isdecimal()
        }
        has_names = signatures.keys() <= set(names)
        if has_names and len(_found_by_name(first, names, contents)) == len(first):
            return set()
        found = _found_anywhere(signatures, names, contents)
        moved = [name for name, index in found.items() if names[index] != name]
        if not moved:
            return set()
        # If most names still hold, an item that was not found has been edited, not renamed.
        edited = signatures.keys() - found.keys() if 2 * len(moved) < len(found) else set()
        return {*found.values(), *_listed_indices(names, edited)}

    def lend(self) -> None:
        """Give the run's other readers what `keep` would save, in memory."""
        if self._files:
            self._files.unsaved |= {name: sign() for name, sign in self._unsaved.items()}
            self._files.unsaved[FILE_NAME] = self._names

    def keep(self) -> None:
        """Save the held-out names and the signatures in the run's files, unless it has them."""
        if self._files is None:
            return
        if self._names:
            self._files.keep_json(FILE_NAME, self._names)
        for name, sign in self._unsaved.items():
            if is_main_process() and not self._files.has(name):
                self._files.keep_json(name, sign())
        self._unsaved.clear()


def _found_of_sample(files: RunFiles, names: Sequence[str], contents: Contents) -> set[str]:
    """Return the saved names of the items that `remember` picked, as far as they are here."""
    sample = files.read_json(SAMPLE_FILE_NAME) or {}
    found = _found_by_name(sample, names, contents)
    if contents and 2 * len(found) <= len(sample):
        found = _found_anywhere(sample, names, contents)
    return set(found)


def _is_data_of(files: RunFiles, found: set[str], names: Sequence[str]) -> bool:
    if sample := files.read_json(SAMPLE_FILE_NAME):
        return 2 * len(found) > len(sample)
    return bool(files.data_rule and files.data_rule(names))


def _signatures(names: Sequence[str], contents: Contents, indices: Iterable[int]) -> dict[str, str]:
    """Return the signatures of the items at `indices`, by name, in a shuffled but fixed order."""
    shuffled = sorted(indices, key=lambda index: digest(names[index]))
    return {names[index]: _signature(contents, index) for index in shuffled}


def _signature(contents: Contents, index: int) -> str:
    """Return "SIZE:HASH" of an item's contents, or "" if it has none or can't be read."""
    if contents is None:
        return ""
    try:
        return signature_of(contents(index))
    except (OSError, InputError):
        return ""


def signature_of(item: Location | bytes) -> str:
    """Return "SIZE:HASH" of a file's or a member's contents, or "" if it has none."""
    if not isinstance(item, bytes):
        item = item.read_bytes() if _size(item) else b""
    return f"{len(item)}:{hashlib.blake2b(item, digest_size=8).hexdigest()}" if item else ""


def _size(item: Location | bytes) -> int:
    if isinstance(item, Path):
        return item.stat().st_size if item.is_file() else 0
    return item.size if isinstance(item, Member) else len(item)


def _found_by_name(
    signatures: dict[str, str], names: Sequence[str], contents: Contents
) -> dict[str, int]:
    """Return the index of each item in `signatures` that has kept both its name and contents."""
    places = {name: index for index, name in enumerate(names) if name in signatures}
    return {name: i for name, i in places.items() if _signature(contents, i) == signatures[name]}


def _found_anywhere(
    signatures: dict[str, str], names: Sequence[str], contents: Callable[[int], Location | bytes]
) -> dict[str, int]:
    """Return an index with the same contents for each name in `signatures` that has any.

    Only the files with the size of a missing item are read. Among copies with the same contents,
    the copy whose name has the longest ending in common with the old name is taken.
    """
    found = _found_by_name(signatures, names, contents)
    missing = {name: each for name, each in signatures.items() if each and name not in found}
    probes = range(min(len(names), _PROBES))
    if not missing or any(_signature(contents, i) != _signature(contents, i) for i in probes):
        return found  # A data set that augments at random would be searched in vain.
    wanted = set(missing.values())
    sizes = {int(signature.partition(":")[0]) for signature in wanted}
    taken, copies = set(found.values()), defaultdict[str, deque[int]](deque)
    for index in (i for i in range(len(names)) if i not in taken):
        with suppress(OSError, InputError):
            item = contents(index)
            if _size(item) in sizes and (signature := signature_of(item)) in wanted:
                copies[signature].append(index)
    for name, signature in missing.items():
        if indices := copies[signature]:
            compared = itertools.islice(indices, _MOST_COPIES_COMPARED)
            found[name] = max(compared, key=lambda index: _shared_ending(name, names[index]))
            indices.remove(found[name])
    return found


def _shared_ending(first: str, second: str) -> int:
    """Return the number of characters that are the same at the ends of both names."""
    same = map(str.__eq__, reversed(first), reversed(second))
    return sum(itertools.takewhile(bool, same))


def _listed_indices(names: Sequence[str], listed: set[str]) -> set[int]:
    """Return the indices of the listed items. "NAME#2" lists only the second item called NAME."""
    held, copies = set(), Counter[str]()
    for index, name in enumerate(names):
        copies[name] += 1
        if name in listed or f"{name}#{copies[name]}" in listed:
            held.add(index)
    return held
