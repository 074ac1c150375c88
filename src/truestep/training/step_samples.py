"""Computes which samples a step has from the order of the data, without loading any."""

import bisect
import contextlib
import itertools
from operator import itemgetter
from typing import Any

from truestep.data.indexed import IndexedSource
from truestep.data.naming import name_of, plain_keys
from truestep.data.order import Division, EpochOrder
from truestep.data.source import BatchSource
from truestep.errors import InputError
from truestep.training.progress import Progress


class StepSamples:
    """Finds the dataset indices of any step of a run, past or future.

    Args:
        steps_done: The run's `global_step`.
    """

    def __init__(self, source: BatchSource, progress: Progress, steps_done: int) -> None:
        if not isinstance(source, IndexedSource):
            raise InputError(
                "samples_of needs a plain DataLoader over a dataset that is indexed. A stream, a "
                "list of batches or a loader with its own __iter__ has no indices to give."
            )
        self._source, self._progress, self._steps_done = source, progress, steps_done

    def keys(self, step: int) -> list[Any]:
        """Return the dataset indices that the sampler gives for a step, which counts from 1.

        They are those of all ranks, or only this rank's if each rank has separate data.
        """
        source, history = self._source, self._progress.history
        epoch = bisect.bisect_left(history, step, key=itemgetter("step"))
        number = step - 1 - self._steps_before(epoch)
        with source.orders_aside() as draw:
            while True:
                order = draw(epoch)
                if epoch == self._progress.epoch and not order.original:
                    order = source.continued(order, epoch, self._progress.cursor)
                self._require_same_step_count(order, epoch)
                places, count = self._find(order, epoch, number)
                if places or source.spec.presharded_rank is not None:
                    return plain_keys(order.keys_at(places))
                if not count:
                    raise InputError(f"data gives no step in epoch {epoch + 1}.")
                epoch, number = epoch + 1, number - count
                if source.steady and (count := source.count_steps(epoch) or 0):
                    epoch, number = epoch + number // count, number % count

    def named(self, step: int) -> list[tuple[Any, str | None]]:
        """Return the dataset index and the name (or None) of each sample of a step."""
        return [(key, name_of(self._source.dataset, key)) for key in self.keys(step)]

    def _steps_before(self, epoch: int) -> int:
        return self._progress.history[epoch - 1]["step"] if epoch else 0

    def _segments(self, epoch: int) -> list[tuple[int, Division]]:
        """Split an epoch into stretches in which all full steps have the same number of samples.

        Each is (its first position in the epoch's order, its rule for forming steps and batches).
        There are several if the run was resumed during the epoch with another batch size or ranks.
        """
        source, progress = self._source, self._progress
        if epoch > progress.epoch:
            return [(0, source.division)]
        if epoch < progress.epoch:
            return source.divisions_in(epoch)
        place = progress.cursor.get("samples", 0)
        past = [each for each in source.divisions_in(epoch) if each[0] < place]
        return [*past, (place, source.division)]

    def _find(self, order: EpochOrder, epoch: int, number: int) -> tuple[range, int]:
        """Locate step `number` (from 0) of an epoch in that epoch's order of samples.

        Returns the positions of the step's samples, and 0. If the epoch has fewer steps, it returns
        an empty range and the epoch's number of steps, so that the caller can go on to the next.
        """
        segments, passed = self._segments(epoch), 0
        for (start, division), (end, _) in itertools.pairwise(segments):
            count = order.count_steps(start, end, division)
            if number < passed + count:
                break
            passed += count
        else:
            start, division = segments[-1]
        places = order.places_of_step(number - passed, start, division)
        return places, 0 if places else passed + order.count_steps(start, None, division)

    def _require_same_step_count(self, order: EpochOrder, epoch: int) -> None:
        """Raise unless this data gives as many steps in the epoch as the run really took."""
        progress = self._progress
        if epoch > progress.epoch or self._source.spec.presharded_rank is not None:
            return
        is_finished = epoch < progress.epoch
        done = self._steps_before(epoch + 1) if is_finished else self._steps_done
        done -= self._steps_before(epoch)
        segments: list[tuple[Any, Any]] = [*self._segments(epoch)]
        segments += [(None, None)] if is_finished else []
        counted = sum(
            order.count_steps(start, end, division)
            for (start, division), (end, _) in itertools.pairwise(segments)
        )
        if counted != done:
            raise InputError(
                f"The run took {done} steps in epoch {epoch + 1}, where this data gives {counted}. "
                "Pass the data that it was trained on. Steps made by trainer.step have no indices."
            )


def named_samples(
    source: BatchSource | None, progress: Progress, steps_done: int, step: int
) -> list[tuple[Any, str | None]]:
    """Return the dataset index and the name (or None) of each sample of a step.

    The list is empty if the data has no indices, differs by rank, or doesn't fit the run's steps.
    """
    with contextlib.suppress(InputError):
        if source is not None and source.spec.presharded_rank is None:
            return StepSamples(source, progress, steps_done).named(step)
    return []
