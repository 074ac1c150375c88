"""A lane: the samples that one dataloader worker, or this process, reads from a stream."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from truestep.data.fingerprints import is_milestone, quick_fingerprint
from truestep.data.parts import is_plain
from truestep.data.reading import SeededIterator
from truestep.data.snapshot import DataSnapshot
from truestep.data.source import Cursor, ShardSpec
from truestep.data.states import is_stateful_stream

COMPARED = 4
"""How many samples after a loaded `state_dict` must match the first run's, for it to be trusted."""

Read = Callable[[int], Iterator[Any]]


class Chunk(NamedTuple):
    """Consecutive samples from a lane.

    Attributes:
        place: The first sample's index in the lane.
        after: The lane's cursor after the last sample.
        note_next: Reads ahead if need be, and adds a fingerprint of the next samples to `after`.
            Returns whether the lane ends after this chunk.
    """

    samples: list[Any]
    place: int
    after: Cursor
    note_next: Callable[[], bool] = lambda: False


class Lane:
    """One worker's reader of an iterable dataset, which starts at a cursor and seeds each sample.

    A cursor has "samples", the number read, and "order", the index and fingerprint of one of them.
    For a dataset with a `state_dict` it also has that as "state", and as "next" the number and
    fingerprint of the samples that followed.

    Attributes:
        has_other_order: Whether the samples that were skipped to reach the cursor differed from
            those read before the resume.
    """

    def __init__(
        self, dataset: Any, spec: ShardSpec, epoch: int, worker: int, start: Cursor
    ) -> None:
        self._dataset, self._spec, self._start = dataset, spec, start
        self._epoch, self._worker = epoch, worker
        self._has_state = spec.training and is_stateful_stream(dataset)
        self.has_other_order = False

    def chunks(
        self, count: int, drop_last: bool, enter: Callable[[Read], Iterator[Any]]
    ) -> Iterator[Chunk]:
        """Return an iterator over the lane's samples, in chunks of `count`.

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
        """Return the samples after the cursor, by loading its `state_dict` if that works.

        If other samples follow than at first, as when the state omits a shuffle buffer, the samples
        before the cursor are read again and skipped.
        """
        start = self._start
        if "state" in start:
            before = DataSnapshot(self._dataset)
            self._dataset.load_state_dict(copy.deepcopy(start["state"]))
            samples = self._whole(self._epoch, start["samples"])
            if "next" not in start:
                return samples
            first = list(itertools.islice(samples, max(start["next"][0], 1)))
            if _described(first) == start["next"]:
                return itertools.chain(first, samples)
            before.restore()
        return self._skip(self._whole(self._epoch))

    def _skip(self, samples: Iterator[Any]) -> Iterator[Any]:
        """Advance `samples` to the cursor, checking that they are the same as before the resume."""
        known, fingerprint = self._start.get("order") or (None, None)
        passed = 0
        for sample in itertools.islice(samples, self._start["samples"]):
            self.has_other_order |= passed == known and quick_fingerprint(sample) != fingerprint
            passed += 1
        self.has_other_order |= passed < self._start["samples"]
        return samples

    def _cut(self, samples: Iterator[Any], count: int, drop_last: bool) -> Iterator[Chunk]:
        place, order = self._start["samples"], self._start.get("order")
        saves_state: bool | None = None
        while chunk := list(itertools.islice(samples, count)):
            if drop_last and len(chunk) < count:
                return
            if self._spec.training and is_milestone(place, place + len(chunk)):
                order = [place, quick_fingerprint(chunk[0])]
            after = {"samples": place + len(chunk), "order": order}
            # A dataset that has run out may have started over, so its state is then left out.
            if self._has_state and len(chunk) == count and saves_state is not False:
                state = self._dataset.state_dict()
                if saves_state := saves_state or is_plain(state):
                    after["state"] = copy.deepcopy(state)
            yield Chunk(chunk, place, after)
            place += len(chunk)


def _with_next(chunks: Iterator[Chunk], least: int) -> Iterator[Chunk]:
    """Yield the chunks while they have at least `least` samples, each with its `note_next` set.

    The following chunk is read early only if `note_next` is called.
    """
    ahead: list[Chunk | Exception | None] = []

    def note_next(after: Cursor) -> bool:
        if "next" not in after and not ahead:
            try:
                ahead.append(following := next(chunks, None))
                after["next"] = _described(following.samples if following else [])
            except Exception as error:  # It is raised when that chunk is due.
                ahead.append(error)
        return after.get("next", [1])[0] == 0

    chunk = next(chunks, None)
    while chunk is not None and len(chunk.samples) >= least:
        yield chunk._replace(note_next=functools.partial(note_next, chunk.after))
        following = ahead.pop() if ahead else next(chunks, None)
        if isinstance(following, Exception):
            raise following
        chunk.after["next"] = _described(following.samples if following else [])
        chunk = following


def _described(samples: list[Any]) -> list[int]:
    """Return the number and fingerprint of the first few samples, for a cursor's "next"."""
    return [len(samples[:COMPARED]), quick_fingerprint(samples[:COMPARED])]
