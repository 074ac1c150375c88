"""Resumable reading of an `IterableDataset`, in one dataloader worker or in this process.

The sequence of samples that one such reader gets is called a lane.
"""

import copy
import enum
import functools
import itertools
import logging
import numbers
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from truestep.data.fingerprints import is_milestone, quick_fingerprint
from truestep.data.parts import SHORT, is_plain, parts_of
from truestep.data.reading import SeededIterator
from truestep.data.snapshot import DataSnapshot
from truestep.data.source import Cursor, ShardSpec
from truestep.data.states import is_stateful_stream

logger = logging.getLogger("truestep")

COMPARED = 4
"""How many samples after a loaded `state_dict` must match the first run's, for it to be trusted."""

Read = Callable[[int], Iterator[Any]]


class Mismatch(enum.Enum):
    """The ways in which a stream's samples after a resume can differ from those before it."""

    OTHER_ORDER = "the samples that were skipped to reach the cursor are not those that were read"
    CHANGED_STREAM = "the stream was changed, and continues from its `state_dict`"


class Chunk(NamedTuple):
    """Consecutive samples that a `Lane` has read from an iterable dataset, for a batch or a step.

    Attributes:
        place: How many samples the lane read in this epoch before these.
        after: The position after the last sample, from which a resume continues. See `Lane`.
        note_next: For a dataset with a `state_dict`, reads the following chunk early and stores a
            fingerprint of its first samples in `after`, so that a resume can check the restored
            state. Returns whether no samples follow. With `may_read=False` it reads nothing.
    """

    samples: list[Any]
    place: int
    after: Cursor
    note_next: Callable[..., bool] = lambda may_read=True: False


class Lane:
    """One worker's reader of an iterable dataset, which starts at a cursor and seeds each sample.

    A cursor has "samples", the number read, and "order", the index and fingerprint of one of them.
    For a dataset with a `state_dict` it also has:

    - "state": that `state_dict`.
    - "next": the number and fingerprint of the samples that followed, or None if a hook could
      still change them.
    - "earlier": the "order" at each power of two.
    - "constants": the stream's short lists of numbers, such as a mixture's weights, that reading
      has left as they were at the start of the epoch.
    - "is_changed": whether a resume has changed the stream, so that no replay reaches the cursor.

    Attributes:
        mismatch: How the lane differs from what it was before the resume, or None.
    """

    def __init__(
        self, dataset: Any, spec: ShardSpec, epoch: int, worker: int, start: Cursor
    ) -> None:
        self._dataset, self._spec, self._start = dataset, spec, start
        self._epoch, self._worker = epoch, worker
        self._has_state = spec.training and is_stateful_stream(dataset)
        self._constants: dict[str, int] = {}
        self._is_changed = start.get("is_changed", False)
        self.mismatch: Mismatch | None = None

    def chunks(
        self, count: int, drop_last: bool, enter: Callable[[Read], Iterator[Any]]
    ) -> Iterator[Chunk]:
        """Return an iterator over the samples after the start position, in groups of `count`.

        Args:
            enter: Called with a function `read(epoch)`. It brings the dataset to the start of this
                epoch, and returns `read`'s samples for it.
        """
        if not self._has_state:
            return self._cut(self._skip(enter(self._whole)), count, drop_last)
        samples = enter(lambda epoch: self._rest() if epoch == self._epoch else self._whole(epoch))
        return _with_next(self._cut(samples, count, drop_last=False), count if drop_last else 0)

    def _whole(self, epoch: int, start: int = 0) -> Iterator[Any]:
        """Return an iterator over the dataset, whose first sample is seeded as index `start`."""
        return SeededIterator(self._dataset, self._spec.seeds("sample", epoch, self._worker), start)

    def _rest(self) -> Iterator[Any]:
        """Return the samples after the saved position, using the dataset's saved `state_dict`.

        If the samples that follow the loaded state are not those of the original run, either the
        state is incomplete (it may omit a shuffle buffer), or the user has changed the stream. For
        an incomplete state, the stream is read again from the epoch's start up to the position. For
        a changed stream, only the state can give the position, so it is used anyway. The stream
        counts as changed if its constants, such as mixture weights, or the reread samples differ.
        """
        start, self._constants = self._start, _lists_of_numbers(self._dataset)
        if "state" not in start:
            return self._skip(self._whole(self._epoch))
        before = DataSnapshot(self._dataset)
        try:
            samples, is_same = self._from_state()
        except Exception as error:  # A shuffled Hugging Face stream can't load a worker's state.
            if self._is_changed:
                raise
            logger.info("Reading the stream again, since its state_dict led to %r.", error)
            before.restore()
            return self._skip(self._whole(self._epoch))
        if is_same:
            return samples
        constants = start.get("constants", {}).items()
        if not self._is_changed and all(self._constants.get(k, v) == v for k, v in constants):
            del samples  # An abandoned generator's `finally` must run before the data is restored.
            before.restore()
            if (replayed := self._replayed()) is not None:
                return replayed
            before.restore()
            samples, _ = self._from_state()
        self._is_changed, self.mismatch = True, start["next"] and Mismatch.CHANGED_STREAM
        return samples

    def _from_state(self) -> tuple[Iterator[Any], bool]:
        """Load the saved `state_dict` into the dataset, and return an iterator over what follows.

        Also returns whether the first few samples match those that followed in the original run.
        """
        start = self._start
        self._dataset.load_state_dict(copy.deepcopy(start["state"]))
        samples = self._whole(self._epoch, start["samples"])
        if "next" not in start:
            return samples, True
        if start["next"] is None:
            return samples, False
        first = list(itertools.islice(samples, max(start["next"][0], 1)))
        return itertools.chain(first, samples), _described(first) == start["next"]

    def _replayed(self) -> Iterator[Any] | None:
        """Reread the epoch up to the saved position, and return an iterator over the rest.

        Returns None as soon as a sample differs from the original run's.
        """
        samples = self._whole(self._epoch)
        return samples if all(self._comparisons(samples)) else None

    def _skip(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Discard `samples` up to the saved position, and return the iterator.

        Sets `mismatch` if the discarded samples are not those of the original run.
        """
        if False in list(self._comparisons(samples)):
            self.mismatch = Mismatch.OTHER_ORDER
        return samples

    def _comparisons(self, samples: Iterator[Any]) -> Iterator[bool]:
        """Discard `samples` up to the saved position, yielding whether each check passes.

        Each sample that has a saved fingerprint is checked, and finally that there were enough.
        """
        start, passed = self._start, 0
        known = dict(filter(None, [*start.get("earlier", ()), start.get("order")]))
        for sample in itertools.islice(samples, start["samples"]):
            if passed in known:
                yield quick_fingerprint(sample) == known[passed]
            passed += 1
        yield passed == start["samples"]

    def _cut(self, samples: Iterator[Any], count: int, drop_last: bool) -> Iterator[Chunk]:
        place, order = self._start["samples"], self._start.get("order")
        earlier = self._start.get("earlier", [])
        saves_state: bool | None = None
        while chunk := list(itertools.islice(samples, count)):
            if drop_last and len(chunk) < count:
                return
            end = place + len(chunk)
            if self._spec.training and is_milestone(place, end):
                order = [place, quick_fingerprint(chunk[0])]
                if self._has_state and place.bit_length() != end.bit_length():
                    earlier, now = [*earlier, order], _lists_of_numbers(self._dataset)
                    self._constants = {k: v for k, v in self._constants.items() if now.get(k) == v}
            after = {"samples": end, "order": order}
            if self._has_state:
                after |= {"earlier": earlier, "constants": self._constants}
                after["is_changed"] = self._is_changed
            # A dataset that has run out may have started over, so its state is then left out.
            if self._has_state and len(chunk) == count and saves_state is not False:
                state = self._dataset.state_dict()
                if saves_state := saves_state or is_plain(state):
                    after["state"] = copy.deepcopy(state)
            yield Chunk(chunk, place, after)
            place += len(chunk)


def _with_next(chunks: Iterator[Chunk], least: int) -> Iterator[Chunk]:
    """Yield `chunks`, storing in each one's position a fingerprint of the samples that follow it.

    A resume uses that fingerprint to check that the dataset's `state_dict` restored the position.
    It is stored when the following chunk is read, and calling a chunk's `note_next` reads that one
    early. Iteration ends at the first chunk with fewer than `least` samples, as for `drop_last`.
    """
    ahead: list[Chunk | Exception | None] = []

    def note_next(after: Cursor, may_read: bool = True) -> bool:
        if not may_read:
            after.setdefault("next", None)
        if "next" not in after and not ahead:
            try:
                ahead.append(following := next(chunks, None))
                after["next"] = _described(following.samples if following else [])
            except Exception as error:  # It is raised when that chunk is due.
                ahead.append(error)
        return (after.get("next") or [1])[0] == 0

    chunk = next(chunks, None)
    while chunk is not None and len(chunk.samples) >= least:
        yield chunk._replace(note_next=functools.partial(note_next, chunk.after))
        following = ahead.pop() if ahead else next(chunks, None)
        if isinstance(following, Exception):
            raise following
        chunk.after["next"] = _described(following.samples if following else [])
        chunk = following


def _lists_of_numbers(stream: Any) -> dict[str, int]:
    """Return the fingerprint of each short list, array or dict of numbers in `stream`, by path."""
    found = {}
    for path, part in parts_of(stream):
        is_vector = isinstance(part, Tensor | np.ndarray) and part.ndim == 1
        if (is_vector or isinstance(part, list | tuple | dict)) and 1 < len(part) <= SHORT:
            values = part.tolist() if is_vector else part
            values = list(values.values() if isinstance(values, dict) else values)
            # A Hugging Face stream keeps its position in an attribute, from the previous epoch.
            if all(isinstance(v, numbers.Real) for v in values) and "state_dict" not in path:
                found[path] = quick_fingerprint(values)
    return found


def _described(samples: list[Any]) -> list[int]:
    """Return [count, fingerprint] of the first `COMPARED` samples, which a resume compares."""
    return [len(samples[:COMPARED]), quick_fingerprint(samples[:COMPARED])]
