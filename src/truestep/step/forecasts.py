"""Starting a step on the counts that the ranks sent during the step before."""

import functools
from collections.abc import Callable
from typing import NamedTuple

from truestep.data.source import StepBatches
from truestep.parallel.ranks import RankStatus
from truestep.step.runner import StepRunner, WeighedStep
from truestep.step.weighing import OwnCounts


class WrongForecast(Exception):
    """The step was undone, since a rank's status was not as forecast. Weigh it again."""


class _Forecast(NamedTuple):
    own: OwnCounts
    statuses: list[RankStatus]


class Forecasts:
    """Weighs the steps of one epoch, so that the ranks need not wait for each other to start one.

    Each step sends a rank's status, and a forecast of its next. If every rank has made one, the
    next step's passes start from the forecasts while the true statuses are on their way. Those are
    compared before the update. They differ if a hook has called `stop()`, for example.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._ranks = runner, runner.engine.ranks
        self._next: _Forecast | None = None

    def weigh(
        self, data: StepBatches, following: StepBatches | None, stop: bool, exit_code: int
    ) -> WeighedStep:
        """`following` is the next step's data, if that has been read."""
        if self._ranks.size == 1:
            return self._runner.weigh(data, stop, exit_code)
        forecast, self._next = self._next, None
        own = self._runner.count(data, stop, exit_code)
        receive = self._send(own, self._count_ahead(following) if following else None)
        if forecast is not None:
            confirm = functools.partial(self._confirm, forecast.statuses, receive)
            if own.status == forecast.statuses[self._ranks.rank]:
                return self._weighed(data, own, forecast.statuses, confirm)
            if any(map(RankStatus.__eq__, receive(), forecast.statuses)):
                # Those ranks have begun their passes, in whose collectives this one is needed.
                return self._weighed(data, forecast.own, forecast.statuses, confirm)
        if any(status.in_doubt for status in receive()):
            self._next = None  # What is measured now may change how batches are counted.
            return self._runner.weigh(data, stop, exit_code)
        return self._weighed(data, own, receive(), None)

    def _count_ahead(self, data: StepBatches) -> OwnCounts | None:
        try:
            counts = self._runner.count(data, is_early=True)
        except Exception:  # It is raised when that step comes.
            return None
        return None if counts.status.in_doubt or not data.batches else counts

    def _send(self, own: OwnCounts, coming: OwnCounts | None) -> Callable[[], list[RankStatus]]:
        """Returns a function that waits for every rank's status, and notes their forecasts."""
        numbers = own.status.as_numbers()
        forecast = (coming or own).status.as_numbers()
        arrival = self._ranks.start_gather([*numbers, *forecast, coming is not None])

        @functools.cache
        def receive() -> list[RankStatus]:
            rows, end = arrival(), len(numbers)
            if coming is not None and all(row[-1] for row in rows):
                self._next = _Forecast(coming, [RankStatus.of(row[end:-1]) for row in rows])
            return [RankStatus.of(row[:end]) for row in rows]

        return receive

    def _confirm(self, assumed: list[RankStatus], receive: Callable[[], list[RankStatus]]) -> None:
        if receive() != assumed:
            self._next = None
            raise WrongForecast
        assumed[:] = receive()  # For their clocks.

    def _weighed(
        self,
        data: StepBatches,
        own: OwnCounts,
        statuses: list[RankStatus],
        confirm: Callable[[], None] | None,
    ) -> WeighedStep:
        by_phase = own.weighed(self._ranks.by_data_rank(statuses))
        return WeighedStep(data.batches, statuses, by_phase, confirm)
