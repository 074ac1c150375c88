"""The length of a run in steps, and the fraction of it that is done."""

import dataclasses
from typing import Any

from truestep.data.source import BatchSource, RestOfEpoch
from truestep.errors import InputError
from truestep.optim.rates import StepCount
from truestep.parallel.ranks import Ranks
from truestep.step.counters import StepCounters
from truestep.training.progress import Progress

MOST_EPOCHS_COUNTED = 1000
"""If epochs may differ in length, `total_steps` counts the steps of at most this many epochs."""


@dataclasses.dataclass(eq=False)
class Extent:
    """Computes how many steps a run on the data `source` takes, and what fraction of it is done.

    A resume may change the number of samples in a step. So past steps count as they were taken, and
    future ones at the present number. If each rank has separate data, every rank must call the
    methods.
    """

    source: BatchSource
    progress: Progress
    counters: StepCounters
    ranks: Ranks

    def __post_init__(self) -> None:
        self._next: tuple[int, int] | None = None
        """The finished epochs and steps that `share_before_step` expects at its next call."""
        self._done = self._length = 0
        """How much of the current epoch is done, and its length."""
        self._is_in_samples = True
        """Whether `_done` and `_length` count samples, or steps because those are unknown."""

    def steps_per_epoch(self) -> int | None:
        return self._sum_of_longest([self.source.count_steps(0)])

    def steps_until(self, epochs: int) -> int | None:
        """Return the step with which `epochs` epochs end, or None if that is unknown."""
        source, epoch = self.source, self.progress.epoch
        if epochs <= epoch:
            return self.progress.history[epochs - 1]["step"] if epochs else 0
        whole, later = source.count_steps(epoch), range(epoch + 1, epochs)
        counts = [whole and whole * len(later)] if source.steady else map(source.count_steps, later)
        if whole is not None and self.progress.cursor:
            whole = 0 if self.progress.exhausted else self._rest().steps
        left = self._sum_of_longest([whole, *counts])
        return None if left is None else self.counters.steps + left

    def total_steps(self, epochs: int | None, max_steps: int | None) -> int | None:
        """Return the step at which training ends, or None if that is unknown or costly to count."""
        is_countable = epochs is not None and (self.source.steady or epochs <= MOST_EPOCHS_COUNTED)
        total = self.steps_until(epochs or 0) if is_countable else None
        return min((steps for steps in (total, max_steps) if steps is not None), default=None)

    def offset_of(self, count: StepCount | None, epochs: int | None, max_steps: int | None) -> int:
        """Return by how many steps a `count` from before a resume overestimates the run's length.

        A schedule that was built from the count, and is read that far ahead, ends with the run. The
        result is 0 for a count of other data, and for a run whose length is not set in `epochs`.
        """
        if count is None or not count.is_stale or epochs is None:
            return 0
        if count.steps_per_epoch != self.steps_per_epoch():
            return 0
        until = max(count.epochs, self.progress.epoch + 1)  # The script may have counted one epoch.
        counted = count.steps + (until - count.epochs) * count.steps_per_epoch
        offset = counted - (self.steps_until(until) or counted)
        return max(offset, 0) if max_steps == count.steps else offset

    def share_before_step(
        self, epochs: int | None, max_steps: int | None, max_items: float | None, samples: int
    ) -> float:
        """Return the fraction of the run that is done before the coming step, which has `samples`.

        It is measured in items under `max_items`, in steps under `max_steps` alone, and otherwise
        in epochs and samples. `samples` only advances a running count for the next call.
        """
        epoch, steps = self.progress.epoch, self.counters.steps
        if max_items is not None:
            return self.counters.items / max_items
        if epochs is None:
            return steps / (max_steps or 1)
        if self._next != (epoch, steps):
            self._measure_epoch()
        done, length = min(self._done, self._length), max(self._length, 1)
        self._next = epoch, steps + 1
        self._done += samples if self._is_in_samples else 1
        return (epoch * length + done) / (epochs * length)

    def _measure_epoch(self) -> None:
        steps = self._sum_of_longest([self.source.count_steps(self.progress.epoch)])
        if steps is None:
            raise InputError(
                "With lr_schedule_interval='progress', a run of some number of epochs needs data "
                "with a length. Give the data a __len__, or pass epochs=None with max_steps or "
                "max_items."
            )
        rests: list[RestOfEpoch] = self._of_each_rank(self._rest())
        self._is_in_samples = all(rest.samples is not None for rest in rests)
        if self._is_in_samples:
            self._done = sum(rest.samples_done for rest in rests)
            self._length = self._done + sum(rest.samples or 0 for rest in rests)
        else:
            self._length, self._done = steps, max(steps - max(rest.steps for rest in rests), 0)

    def _rest(self) -> RestOfEpoch:
        """Return how many steps and samples are left in the current epoch, of data with a length.

        If the source can't tell that from its position, the steps done are subtracted from a whole
        epoch's, and the samples are unknown.
        """
        epoch = self.progress.epoch
        if rest := self.source.rest_of_epoch(epoch, self.progress.cursor):
            return rest
        done = self.counters.steps - (self.progress.history[-1]["step"] if epoch else 0)
        return RestOfEpoch(max((self.source.count_steps(epoch) or 0) - done, 0))

    def _of_each_rank(self, value: Any) -> list[Any]:
        """Return each rank's `value` if the user has sharded the data, and otherwise `[value]`."""
        is_presharded = self.source.spec.presharded_rank is not None
        return self.ranks.data.gather(value) if is_presharded else [value]

    def _sum_of_longest(self, counts: list[int | None]) -> int | None:
        """Return the total steps of some epochs, given this rank's count for each. None if unknown.

        If the ranks have separate data, an epoch has as many steps as the rank with the most.
        """
        shares = self._of_each_rank(counts)
        if any(None in share for share in shares):
            return None
        return sum(max(epoch) for epoch in zip(*shares, strict=True))
