"""Ready-made batches, from a list, an iterator or a custom loader."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import DataLoader

from truestep._support.private_loaders import renew_workers
from truestep._support.samples import CannotSplit, count_samples, take_samples
from truestep.data.fingerprints import is_milestone, quick_fingerprint
from truestep.data.memory import DataMemory
from truestep.data.parts import parts_of
from truestep.data.reading import SeededIterator, StepReader, StreamSource
from truestep.data.source import Cursor, RestOfEpoch, ShardSpec, StepBatches, rest_after, steps_in
from truestep.errors import CheckpointError


class ReadyBatchesSource(StreamSource):
    """The `BatchSource` for any iterable of batches. A resume rereads and skips the used batches.

    The saved position (the cursor) has "samples", the number used so far. Its "order" has the first
    sample's index, the size and the fingerprint of one used batch, which a resume checks. Its
    "share" is the fraction of the batches that were used, if their number is known.
    """

    def __init__(self, batches: Iterable[Any], spec: ShardSpec, memory: DataMemory) -> None:
        super().__init__(batches, spec, memory)
        self._batches = batches
        self._drop_last = spec.training and getattr(batches, "drop_last", False) is True

    def count_steps(self, epoch: int) -> int | None:
        if self.spec.samples:
            samples = self._count_samples()
            return samples and steps_in(samples, self.spec.samples, self._drop_last)
        length = self._length()
        return length and steps_in(length, self.spec.batches, self._drop_last)

    def rest_of_epoch(self, epoch: int, cursor: Cursor) -> RestOfEpoch | None:
        done, samples, length = cursor.get("samples", 0), self._count_samples(), self._length()
        if self.spec.samples:
            return rest_after(done, samples, self.spec.samples, False) if samples else None
        if length is None or (samples is None and cursor and cursor.get("share") is None):
            return None
        if samples is None:
            left = max(length - round(cursor.get("share", 0) * length), 0)
            return RestOfEpoch(steps_in(left, self.spec.batches, self._drop_last))
        left = sum(end > done for end in itertools.accumulate(map(count_samples, self._batches)))
        return RestOfEpoch(steps_in(left, self.spec.batches, False), max(samples - done, 0), done)

    def _length(self) -> int | None:
        try:
            return len(self._batches)  # type: ignore[arg-type]
        except TypeError:
            return None

    def _count_samples(self) -> int | None:
        """Return the number of samples in a list or tuple, and None for any other iterable."""
        is_list = type(self._batches) in (list, tuple)
        return sum(map(count_samples, self._batches)) if is_list else None

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        return {"the number of steps": self.count_steps(epoch)}

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        size_of_step, by_samples = self.spec.samples_in_step(1), bool(self.spec.samples)

        def begin() -> StepReader:
            start, passed, batches = self._after(epoch, cursor)
            return StepReader(
                batches, count_samples, start, size_of_step, by_samples=by_samples, passed=passed
            )

        reading = self._reading(epoch, cursor.get("samples", 0), size_of_step, begin)
        order = cursor.get("order")
        while step := reading.take():
            if self._drop_last and not reading.is_full(step):
                return
            start, size, _ = step[0]
            if self.spec.training and is_milestone(start, reading.place):
                order = [start, size, quick_fingerprint(step[0].item)]
            length, least = (
                self._length(),
                size_of_step if self._drop_last and not by_samples else 1,
            )
            share = reading.taken / length if length else None
            after = {"samples": reading.place, "order": order, "share": share}
            is_last = not reading.is_full(step) or (
                length is not None and 0 <= length - reading.taken < least
            )
            yield StepBatches([each.item for each in step], after, is_last, is_cut=reading.has_cut)

    def _whole_pass(self, epoch: int, cursor: Cursor) -> Iterator[Any]:
        reader = self._epoch_reader(self._begin_pass, loads_samples=True)
        if isinstance(self._batches, Sequence | Iterator):  # It is stateless, or read only once.
            return reader.read(epoch)
        return self._read(reader, epoch, cursor)

    def _begin_pass(self, epoch: int) -> Iterator[Any]:
        if isinstance(self._batches, Sequence):
            return iter(self._batches)
        self._end_workers()
        return SeededIterator(self._batches, self.spec.seeds("batch", epoch))

    def _end_workers(self) -> None:
        """Stop any persistent workers, which would miss `set_epoch` and keep their random state."""
        if self.spec.training and not isinstance(self._batches, Sequence):
            for _, part in parts_of(self._batches):
                if isinstance(part, DataLoader):
                    renew_workers(part)

    def close(self) -> None:
        super().close()
        self._end_workers()

    def _after(self, epoch: int, cursor: Cursor) -> tuple[int, int, Iterator[Any]]:
        """Skip the batches before the saved position `cursor`, warning if they have changed.

        Returns the numbers of samples and whole batches skipped, and an iterator over the rest.
        """
        batches, order = self._whole_pass(epoch, cursor), cursor.get("order")
        left, passed, count = cursor.get("samples", 0), 0, 0
        while left and (batch := next(batches, None)) is not None:
            size = count_samples(batch)
            if order and order[:2] == [passed, size] and order[2] != quick_fingerprint(batch):
                self._memory.warn_of_other_order(epoch)
            if left < size:  # The batch size has changed.
                return passed + left, count, itertools.chain([_rest_of(batch, size, left)], batches)
            left, passed, count = left - size, passed + size, count + 1
        if left:
            self._memory.warn_of_other_order(epoch)
        return passed, count, batches


def _rest_of(batch: Any, size: int, start: int) -> Any:
    try:
        return take_samples(batch, size, range(start, size))
    except CannotSplit:
        raise CheckpointError(
            "The run stopped inside what is now one batch, and that can't be split into "
            "its samples. Finish that epoch with the same batches."
        ) from None
