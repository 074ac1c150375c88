"""A recipe's learning-rate schedule, which follows the data consumed and not the step count."""

import bisect
import logging
import math
from collections.abc import Callable, Iterable
from operator import itemgetter
from typing import Any

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe

logger = logging.getLogger("truestep")

STEP_SIZE_FILE = "items_per_step.json"


class RunSchedule(ts.Callback):
    """A learning-rate schedule that is stretched when a resume changes the samples per step.

    The recipe's schedule (the curve) is always built for the samples per step with which the run
    began, so a setting such as `warmup_steps` keeps its meaning. A piecewise-linear function maps
    the run's steps to positions on that curve. Until a change, a step's position is its number.

    Creating it sets the trainer's schedule. It must also be among the callbacks of `train`.

    Args:
        build: Returns the curve, given the steps in an epoch and in the whole run.

    Attributes:
        steps_per_epoch: The number of steps in an epoch, at the present samples per step.
        epochs, max_items: The arguments of `train` that end the run.
    """

    max_items = None

    def __init__(
        self,
        build: Callable[[int, int], Any],
        trainer: ts.Trainer,
        epochs: int,
        data: Iterable[Any],
    ) -> None:
        self._build, self._trainer, self.epochs, self._data = build, trainer, epochs, data
        self._total = trainer.count_steps(epochs, data)
        if not self._total:
            raise InputError("the data doesn't fill one step. Lower batch_size, or add data.")
        self.steps_per_epoch = math.ceil(self._total / epochs)
        self._first_size = self._total, epochs
        """The steps and the epochs that the run was to have when it began."""
        self._knots: list[tuple[float, float]] = []
        """(Step, position on the curve) pairs to interpolate. The last line is extrapolated."""
        self._saved_rate: float | None = None
        self._curve = build(self.steps_per_epoch, self._total)
        # A recipe's own scheduler object, or function of the epoch, is used as it is.
        by_update = trainer.settings["lr_schedule_interval"] == "update"
        self._is_used = callable(self._curve) and by_update
        trainer.set_lr_schedule(self if self._is_used else self._curve)

    def __call__(self, update: int) -> float:
        """Return the learning rate of an update, from its position on the recipe's schedule."""
        return _rate_at(self._curve, self.position(update))

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        if not self._is_used:
            return
        if (total := self._end_of(self.epochs)) != self._total:
            self._curve, self._total = self._build(math.ceil(total / self.epochs), total), total
        end = trainer.count_steps(self.epochs, self._data)
        if end > trainer.global_step and abs(self.position(end) - total) > 1e-6:
            self._aim_at(end)
        self._knots = self._knots or [(0, 0), (1, 1)]
        then, self._saved_rate = self._saved_rate, None
        if then is not None and then != (now := self._last_rate()) and trainer.rank == 0:
            logger.warning("Changed the learning rate at this step from %.4g to %.4g.", then, now)

    def _aim_at(self, end: int) -> None:
        """Remap the remaining steps, so that the run's last step `end` reaches the schedule's end.

        The current step keeps its position on the schedule, and the next two ends of epochs get the
        positions that they had under the original step count.
        """
        trainer, step = self._trainer, self._trainer.global_step
        coming = range(trainer.epoch + 1, min(trainer.epoch + 3, self.epochs))
        ahead = [
            (trainer.count_steps(epochs, self._data), self._end_of(epochs)) for epochs in coming
        ]
        ahead.append((end, self._total))
        if self._knots:
            position = self.position(step)
        else:  # The checkpoint has no record of this schedule, so count back from the epoch's end.
            position = max(ahead[0][1] - (ahead[0][0] - step), 0)
        past = [knot for knot in self._knots or [(0, 0)] if knot[0] < step]
        between = [knot for knot in ahead[:-1] if step < knot[0] < end and knot[1] > position]
        self._knots = [*past, (step, position), *between, ahead[-1]]

    def _end_of(self, epochs: int) -> int:
        """Return the step at which `epochs` epochs would end at the original samples per step."""
        first_steps, first_epochs = self._first_size
        return max(round(first_steps * epochs / first_epochs), 1)

    def position(self, step: int) -> float:
        """Return the position of a step on the curve."""
        knots = self._knots
        if not knots:
            return step
        index = min(bisect.bisect(knots, step, lo=1, key=itemgetter(0)), len(knots) - 1)
        (start, first), (end, last) = knots[index - 1 : index + 1]
        return first + (last - first) * (step - start) / (end - start)

    def _last_rate(self) -> float | None:
        return float(self(max(self._trainer.global_step - 1, 0))) if self._is_used else None

    def state_dict(self) -> dict[str, Any]:
        return {"first_size": self._first_size, "knots": self._knots, "rate": self._last_rate()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._first_size, self._knots = state["first_size"], list(state["knots"])
        self._saved_rate = state["rate"]


class BudgetSchedule(ts.Callback):
    """The learning-rate schedule of a run whose length is a number of items, such as tokens.

    The recipe's schedule (the curve) is built for steps of the mean number of items that a step had
    at the run's first start. A step's position on it follows from the items before that step. So it
    doesn't move when a resume changes the batch size, the ranks or the data.

    It has the public members of a `RunSchedule`. The whole run counts as one epoch.
    """

    epochs = None

    def __init__(
        self, recipe: Recipe[Any], trainer: ts.Trainer, max_items: int, items_per_sample: float
    ) -> None:
        batches = trainer.settings["gradient_accumulation_steps"] * trainer.data_ranks
        samples = trainer.settings["samples_per_step"] or recipe.settings.batch_size * batches
        recipe.files.keep_json(STEP_SIZE_FILE, samples * items_per_sample)
        total = max_items / recipe.files.read_json(STEP_SIZE_FILE)
        curve = recipe.build_schedule(math.ceil(total), math.ceil(total))
        trainer.set_lr_schedule(lambda share: _rate_at(curve, share * total))
        self.max_items = max_items
        self.steps_per_epoch = math.ceil(max_items / (samples * items_per_sample))


def schedule_of(
    recipe: Recipe[Any], trainer: ts.Trainer, data: Iterable[Any]
) -> RunSchedule | BudgetSchedule:
    """Give the trainer the schedule of a recipe's run, and set the recipe's `schedule_position`."""
    if budget := recipe.budget():
        return BudgetSchedule(recipe, trainer, *budget)
    schedule = RunSchedule(recipe.build_schedule, trainer, recipe.settings.epochs, data)
    recipe.schedule_position = schedule.position
    return schedule


def _rate_at(curve: Callable[[int], float], position: float) -> float:
    """Return the rate between two of the curve's steps: interpolated, except at a stair's drop."""
    whole, part = divmod(max(position, 0), 1)
    rate = curve(step := int(whole))
    if not part or (step and rate == curve(step - 1)):
        return rate
    return rate + part * (curve(step + 1) - rate)
