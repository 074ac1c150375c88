"""What the sources that can only be read in order share.

Every rank reads the whole stream, and keeps its share.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader

from truestep.data import workers
from truestep.data.fingerprints import fingerprint
from truestep.data.source import BatchSource, Cursor, StepBatches, with_last
from truestep.devices.randomness import Seeds

KEPT_STEPS = 3
"""The step that is running, one that the loop has read ahead, and one to see if that is last."""


class Seeded(Iterator[Any]):
    """The items of `source`, each made with the random numbers of its place.

    It is no generator, since an error in `source` would end one for good.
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


class Placed(NamedTuple):
    """An item of a stream, with the number of samples before it and in it."""

    start: int
    size: int
    item: Any


class Reading:
    """Takes a stream a step at a time, and can go back over the steps that were read ahead.

    Attributes:
        place: How many samples lie before the next step.
        has_failed: Whether the stream has raised.
    """

    def __init__(
        self, items: Iterator[Any], size_of: Callable[[Any], int], start: int, per_step: int
    ) -> None:
        self.place, self.has_failed = start, False
        self._items, self._size_of, self._per_step = items, size_of, per_step
        self._taken: deque[Placed] = deque(maxlen=KEPT_STEPS * per_step)
        self._waiting: deque[Placed] = deque()

    def take(self) -> list[Placed]:
        """The next step's items: fewer at the end, and then none."""
        waiting, end = self._waiting, object()
        had_failed, self.has_failed = self.has_failed, True
        while len(waiting) < self._per_step and (item := next(self._items, end)) is not end:
            start = waiting[-1].start + waiting[-1].size if waiting else self.place
            waiting.append(Placed(start, self._size_of(item), item))
        self.has_failed = had_failed
        step = [waiting.popleft() for _ in range(min(self._per_step, len(waiting)))]
        self._taken.extend(step)
        self.place += sum(each.size for each in step)
        return step

    def go_back_to(self, place: int) -> bool:
        """Whether that was possible."""
        if place != self.place and all(each.start != place for each in self._taken):
            return False
        while self.place != place:
            self._waiting.appendleft(self._taken.pop())
            self.place = self._waiting[0].start
        return True


class StreamSource(BatchSource):
    """A source of which each rank reads every step whole, and keeps its own batches."""

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        """Each step with the batches of all ranks."""
        raise NotImplementedError

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        compare = self.spec.ranks > 1
        for whole, last in with_last(self._whole_steps(epoch, cursor)):
            yield StepBatches(
                self.spec.own(whole.batches),
                whole.cursor,
                last,
                fingerprint=fingerprint(whole.batches) if compare else None,
                sizes=self.spec.own(whole.sizes) if whole.sizes_are_known else (),
                pool=whole.pool,
            )
            compare = False

    def _reading(self, epoch: int, place: int, step: int, begin: Callable[[], Reading]) -> Reading:
        """The one that an earlier `train` has left near `place`, or else `begin()`.

        `step` is the size of a step, in any unit: a reading serves only steps of the same.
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
