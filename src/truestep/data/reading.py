"""The code shared by the batch sources for streams, which can only be read in order.

Every rank reads the whole stream, and keeps its share.
"""

import dataclasses
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from truestep._support.samples import CannotSplit, take_samples
from truestep.data import workers
from truestep.data.fingerprints import fingerprint
from truestep.data.source import BatchSource, Cursor, StepBatches
from truestep.devices.randomness import Seeds
from truestep.errors import InputError

KEPT_STEPS = 2
"""How many steps a `StepReader` can rewind: the running step, and one that was read ahead."""


class SeededIterator(Iterator[Any]):
    """An iterator over `source` that seeds the global generators from each item's index.

    It is not a Python generator, because an exception in `source` would end one for good.
    """

    def __init__(self, source: Iterable[Any], seeds: Seeds, start: int = 0) -> None:
        seeds.apply(-1)
        self._items = workers.start(source) if isinstance(source, DataLoader) else iter(source)
        self._seeds, self._place = seeds, start

    def __next__(self) -> Any:
        self._seeds.apply(self._place)
        item = next(self._items)
        self._place += 1
        return item


class StreamItem(NamedTuple):
    """An item of a stream, with the number of samples before it (`start`) and in it (`size`)."""

    start: int
    size: int
    item: Any


class StepReader:
    """A reader that groups a stream's items into steps, and can rewind the steps it read ahead.

    Args:
        size_of: Returns the number of samples in an item.
        start: How many samples of the epoch lie before `items`.
        per_step: How many items a step has, or with `by_samples` how many samples.
        passed: How many whole items of the epoch lie before `items`.

    Attributes:
        place: How many samples lie before the next step.
        taken: How many whole items lie before the next step.
        has_failed: Whether the stream has raised an exception.
        has_cut: Whether the latest step ends inside an item.
    """

    def __init__(
        self,
        items: Iterator[Any],
        size_of: Callable[[Any], int],
        start: int,
        per_step: int,
        *,
        by_samples: bool = False,
        passed: int = 0,
    ) -> None:
        self.place, self._read, self.has_failed, self.has_cut = start, passed, False, False
        self._items, self._size_of, self._per_step = items, size_of, per_step
        self._by_samples = by_samples
        self._taken: deque[list[StreamItem]] = deque(maxlen=KEPT_STEPS)
        self._waiting: deque[StreamItem] = deque()

    @property
    def taken(self) -> int:
        return self._read - len(self._waiting)

    def is_full(self, step: Sequence[StreamItem]) -> bool:
        if self._by_samples:
            return bool(step) and step[-1].start + step[-1].size - step[0].start >= self._per_step
        return len(step) >= self._per_step

    def take(self) -> list[StreamItem]:
        """Return the next step's items. The last step may have fewer, and later calls give none."""
        waiting, end = self._waiting, object()
        had_failed, self.has_failed = self.has_failed, True
        while not self.is_full(waiting) and (item := next(self._items, end)) is not end:
            start = waiting[-1].start + waiting[-1].size if waiting else self.place
            waiting.append(StreamItem(start, self._size_of(item), item))
            self._read += 1
        self.has_failed, self.has_cut = had_failed, False
        step: list[StreamItem] = []
        while waiting and not self.is_full(step):
            if (
                self._by_samples
                and waiting[0].start + waiting[0].size > self.place + self._per_step
            ):
                self._cut_first(self.place + self._per_step)
            step.append(waiting.popleft())
        self._taken.extend([step] if step else [])
        self.place += sum(each.size for each in step)
        return step

    def _cut_first(self, place: int) -> None:
        """Split the first waiting batch in two at the sample index `place`."""
        start, size, batch = self._waiting[0]
        try:
            parts = [
                StreamItem(start + rows.start, len(rows), take_samples(batch, size, rows))
                for rows in (range(place - start, size), range(place - start))
            ]
        except CannotSplit:
            raise InputError(
                f"samples_per_step ends a step inside a batch of {size}, which can't be split into "
                "its samples. Make the batches' size divide it."
            ) from None
        self._waiting.popleft()
        self._waiting.extendleft(parts)
        self.has_cut = True

    def go_back_to(self, place: int) -> bool:
        """Rewind to the step that starts at sample index `place`, and return whether it could."""
        if place != self.place and all(step[0].start != place for step in self._taken):
            return False
        while self.place != place:
            self._waiting.extendleft(reversed(self._taken.pop()))
            self.place = self._waiting[0].start
        return True


class StreamSource(BatchSource):
    """A `BatchSource` in which each rank reads all batches of a step, and keeps its share."""

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        """Yield each step from the position `cursor` on, with the batches of all ranks.

        A step's `last` is only an expectation here, which `_with_last` checks.
        """
        raise NotImplementedError

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        compare = self.spec.ranks > 1
        for whole, last in self._with_last(self._whole_steps(epoch, cursor)):
            yield dataclasses.replace(
                whole,
                batches=self.spec.for_this_rank(whole.batches),
                last=last,
                fingerprint=fingerprint(whole.batches) if compare else None,
                sizes=self.spec.for_this_rank(whole.sizes) if whole.sizes_are_known else (),
            )
            compare = False

    def _with_last(self, steps: Iterator[StepBatches]) -> Iterator[tuple[StepBatches, bool]]:
        """Yield each step, and whether it is known to be the last.

        Knowing that takes reading one step ahead. But a stream that is read in this process may
        depend on the model's weights, as a policy's episodes do. So training reads ahead in such a
        stream only after a step that is expected to be the last. If the stream has no length, its
        end is found when the next step is due.
        """
        always = self.may_be_read_ahead or not self.spec.training
        step = next(steps, None)
        while step is not None:
            if always or step.last:
                following = next(steps, None)
                yield step, following is None
            else:
                yield step, False
                following = next(steps, None)
            step = following

    def _reading(
        self, epoch: int, place: int, step: int, begin: Callable[[], StepReader]
    ) -> StepReader:
        """Return a `StepReader` that is positioned at sample index `place` of `epoch`.

        Training reuses the reader of an earlier `train` call, if that has the same step size `step`
        and can rewind to `place`. Otherwise `begin()` makes a new one.
        """
        if not self.spec.training:
            return begin()
        data = self.ordered_by
        reading = self._memory.opened(data, (epoch, step))
        is_ended = reading is None or (reading.has_failed and not isinstance(data, Iterator))
        if is_ended or not reading.go_back_to(place):
            reading = begin()
            self._memory.keep_open(data, (epoch, step), reading)
        return reading
