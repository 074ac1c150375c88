"""Which samples a step has, worked out from the order without loading any."""

import bisect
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
    """Finds the steps of a run, past and coming, in the order of its data.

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
        """Those that the sampler gave for that step. For a rank's own share, only this rank's."""
        source, history = self._source, self._progress.history
        epoch = bisect.bisect_left(history, step, key=itemgetter("step"))
        number = step - 1 - self._steps_before(epoch)
        with source.orders_aside() as draw:
            while True:
                order = draw(epoch)
                self._require_the_runs_steps(order, epoch)
                places, count = self._find(order, epoch, number)
                if places or source.spec.own_share_of is not None:
                    return plain_keys(order.keys_at(places))
                if not count:
                    raise InputError(f"data gives no step in epoch {epoch + 1}.")
                epoch, number = epoch + 1, number - count
                if source.steady and (count := source.count_steps(epoch) or 0):
                    epoch, number = epoch + number // count, number % count

    def named(self, step: int) -> list[tuple[Any, str | None]]:
        return [(key, name_of(self._source.dataset, key)) for key in self.keys(step)]

    def _steps_before(self, epoch: int) -> int:
        return self._progress.history[epoch - 1]["step"] if epoch else 0

    def _stretches(self, epoch: int) -> list[tuple[int, Division]]:
        """Each place in the epoch from which its steps had, or will have, another size."""
        source, progress = self._source, self._progress
        if epoch > progress.epoch:
            return [(0, source.division)]
        if epoch < progress.epoch:
            return source.divisions_in(epoch)
        place = progress.cursor.get("samples", 0)
        past = [each for each in source.divisions_in(epoch) if each[0] < place]
        return [*past, (place, source.division)]

    def _find(self, order: EpochOrder, epoch: int, number: int) -> tuple[range, int]:
        """The places of the step after `number` others, or none and the epoch's count of steps."""
        stretches, passed = self._stretches(epoch), 0
        for (start, division), (end, _) in itertools.pairwise(stretches):
            count = order.count_steps(start, end, division)
            if number < passed + count:
                break
            passed += count
        else:
            start, division = stretches[-1]
        places = order.places_of_step(number - passed, start, division)
        return places, 0 if places else passed + order.count_steps(start, None, division)

    def _require_the_runs_steps(self, order: EpochOrder, epoch: int) -> None:
        progress = self._progress
        if epoch > progress.epoch or self._source.spec.own_share_of is not None:
            return
        is_finished = epoch < progress.epoch
        done = self._steps_before(epoch + 1) if is_finished else self._steps_done
        done -= self._steps_before(epoch)
        stretches: list[tuple[Any, Any]] = [*self._stretches(epoch)]
        stretches += [(None, None)] if is_finished else []
        counted = sum(
            order.count_steps(start, end, division)
            for (start, division), (end, _) in itertools.pairwise(stretches)
        )
        if counted != done:
            raise InputError(
                f"The run took {done} steps in epoch {epoch + 1}, where this data gives {counted}. "
                "Pass the data that it was trained on. Steps made by trainer.step have no indices."
            )
