"""Each parameter group's learning rate, at each update."""

import contextlib
import dataclasses
import functools
import math
import numbers
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from truestep._support.checks import check_choice, check_number
from truestep._support.floats import widest_float_dtype
from truestep._support.stateful import Change, SavedState, Stateful, Write
from truestep.errors import CheckpointError, InputError
from truestep.optim.saved import configuration
from truestep.optim.schedulers import Scheduler, TimmScheduler, is_scheduler, wrap_scheduler
from truestep.schedules import Schedule

RateSource = Sequence[float] | Schedule | LRScheduler | Sequence[LRScheduler] | Any
"""What `lr_schedule` accepts. `Any` stands for timm's schedulers."""

TABLE_SIZE = 256
"""The length of the device's table of rates. The host is never this many steps ahead."""

MANY_STEPS = 10
"""A run that ends with at least this many steps at a rate of 0 gets a warning."""


@dataclasses.dataclass
class StepCount:
    """An answer of `Trainer.count_steps`, from which a script may have built a schedule.

    Attributes:
        steps: The answer: the step at which `epochs` epochs end.
        steps_per_epoch: The length of an epoch of the data that was counted.
        is_stale: Whether a state has been loaded since, whose steps the answer didn't consider.
    """

    epochs: int
    steps: int
    steps_per_epoch: int
    is_stale: bool = False


def schedulers_in(schedule: RateSource | None) -> list[Any]:
    """Return the PyTorch or timm schedulers in `schedule`, or [] if it is of another kind."""
    each = list(schedule) if isinstance(schedule, list | tuple) else [schedule]
    return each if all(map(is_scheduler, each)) else []


class LearningRates(Stateful):
    """The learning rate of each parameter group at each update, as `lr_schedule` sets it.

    A skipped step must not advance the schedule, but the host learns of skips only some steps
    later. So for a function or a list of rates, the host writes the rate of update n to slot `n %
    TABLE_SIZE` of a table on the device as soon as that update may be next. The device indexes the
    table by its count of applied updates. Scheduler objects are stepped by the host instead. A
    function of the fraction of the run that is done ignores skips, so its rate fills the table.

    A schedule built from `count_steps` before a resume assumes that all steps had the present size.
    If earlier ones had another, the schedule is read at an offset from the update number.

    Attributes:
        kind: The schedulers' class names, "function", or None without a schedule.
        follows_scores: Whether a plateau scheduler needs the evaluation's scores.
        follows_metric: Whether that scheduler follows a metric rather than the loss.
        needs_host: Whether a scheduler steps at each update, so that the host must learn of each
            skip at once.
        follows_progress: Whether the schedule is a function of the share of the run that is done.
        share: That share before the coming step. The loop sets it, and it is None outside a run.
        count: What `count_steps` last answered before a schedule in updates was set, or None.
        keeps_offset: Whether the offset of the loaded state holds, since an epoch's length is the
            same.
        last_update: The number of updates at which `train` ends, or None if that is unknown.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], interval: str, device: torch.device
    ) -> None:
        self._optimizers = optimizers
        interval = check_choice("lr_schedule_interval", interval, ("update", "epoch", "progress"))
        self._per_epoch, self._by_progress = interval == "epoch", interval == "progress"
        self.share: float | None = None
        self.last_update: int | None = None
        self._last_share = 0.0
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        self._table = torch.ones(TABLE_SIZE, dtype=widest_float_dtype(device), device=device)
        self._epochs, self._written = 0, -1
        self._configurations = list(map(configuration, optimizers))
        self.follow(None, updates=0)

    def follow(
        self,
        schedule: RateSource | None,
        updates: int,
        first_group: dict[str, Any] | None = None,
        count: StepCount | None = None,
    ) -> None:
        """Use `schedule` from now on, given that `updates` updates have been applied already.

        The schedule gives the rate of `first_group`, by default the first optimizer's first group.
        The other groups keep their ratio to that group.
        """
        schedulers = schedulers_in(schedule)
        if not all(any(s.optimizer is o for o in self._optimizers) for s in schedulers):
            raise InputError("lr_schedule was built on another optimizer than the one given.")
        if self._by_progress and schedule is not None and not callable(schedule):
            given = type(schedulers[0] if schedulers else schedule).__name__
            raise InputError(
                "With lr_schedule_interval='progress', lr_schedule must be a function of the share "
                f"of the run, such as schedules.cosine(lr, 1), got a {given}."
            )
        self._function = None if schedulers or schedule is None else _as_function(schedule)
        self._schedulers = [wrap_scheduler(scheduler, self._per_epoch) for scheduler in schedulers]
        self._first_group = first_group
        self.kind = ", ".join(s.name for s in self._schedulers) or (self._function and "function")
        self.follows_progress = self._by_progress and schedule is not None
        self.follows_scores = any(s.follows_scores for s in self._schedulers)
        self.follows_metric = any(s.follows_metric for s in self._schedulers)
        self.needs_host = any(s.moves_each_update for s in self._schedulers)
        by_update = self.needs_host or (self._function and not self._per_epoch)
        has_position = self._by_progress or hasattr(self._function, "load_state_dict")
        self.count = count if by_update and not has_position else None
        self._offset, self.keeps_offset = 0, False
        self._zeros, self._has_warned = 0, False

        self._factors: list[float] = []
        self._device_factors = self._table[:0]
        self._move_to(updates)
        if schedule is not None:
            self._ratios()
        if self._function:
            self._at(0)

    def set_offset(self, offset: int, updates: int) -> None:
        """Read the schedule at the update number plus `offset`. `updates` is the present number."""
        if offset != self._offset:
            for scheduler in self._schedulers:
                scheduler.move(offset - self._offset, max(updates + offset, 0))
            self._offset, self._written = offset, -1
        self.catch_up()

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _ratios(self) -> list[float]:
        """Return each group's initial rate divided by the first group's."""
        groups = self._groups()
        first, *rates = (
            float(group.setdefault("initial_lr", group["lr"]))
            for group in (self._first_group or groups[0], *groups)
        )
        if first == 0 and any(rates):
            raise InputError(
                "lr_schedule gives the first parameter group's rate and keeps the others' ratios "
                "to it, but that group's lr is 0. Give it a rate above 0."
            )
        return [rate / first if first else 1.0 for rate in rates]

    def _at(self, position: Any) -> float:
        """Call the schedule function, and check that its rate is a finite number of at least 0.

        `position` is an update number, an epoch or the share of the run that is done.
        """
        assert self._function is not None
        rate = self._function(position)
        rate = float(rate) if isinstance(rate, Tensor) else rate
        return check_number(f"The rate that lr_schedule gives at {position}", rate, least=0)

    def prepare(self, updates: int, epoch: int) -> None:
        """Set the groups' `lr` for the coming step, and copy the rates to the device.

        `updates` is the host's count, which may include recent steps that turn out to be skipped.
        """
        self.catch_up()
        groups = self._groups()
        if self._function:
            rate = self._at(position := self._position(updates, epoch))
            self._zeros = 0 if rate else self._zeros + 1
            if self._zeros and not self._has_warned:
                self._warn_if_ended(position, updates)
            factors = [
                ratio * _scale_of(g) for ratio, g in zip(self._ratios(), groups, strict=True)
            ]
            for group, ratio in zip(groups, factors, strict=True):
                group["lr"] = rate * ratio
            if self._per_epoch:
                factors = [group["lr"] for group in groups]
            elif self._by_progress:
                self._table.fill_(rate)
            elif updates > self._written:
                self._table[updates % TABLE_SIZE].fill_(rate)
                self._written = updates
        else:
            if self._schedulers and len(self._optimizers) > 1:
                self._follow_first_scheduler()
            for group in groups if not self._schedulers else ():
                if "lr_scale" in group and "initial_lr" not in group:  # Applied once, as in timm.
                    group["initial_lr"], group["lr"] = group["lr"], group["lr"] * group["lr_scale"]
            with self.scaled_in_groups():
                factors = [float(group["lr"]) for group in groups]
        if factors != self._factors:
            if len(factors) != len(self._device_factors):
                self._device_factors = self._table.new_empty(len(factors))
            self._device_factors.copy_(
                torch.tensor(factors, dtype=self._table.dtype), non_blocking=True
            )
            self._factors = factors  # Last, so that a copy which fails is made again.

    def _warn_if_ended(self, position: float, updates: int) -> None:
        """Warn if the function, which gives 0 at `position`, does so for many steps to the end.

        Later positions are sampled, at distances that double.
        """
        left = None if self.last_update is None else self.last_update - updates - 1
        if self._zeros + (left or 0) < MANY_STEPS:
            return
        most = 2**20 if left is None else max(left, 0)
        distances = [most >> shift for shift in range(most.bit_length())]
        scale = (1 - position) / max(most, 1) if self._by_progress else 1
        try:
            if any(self._at(position + scale * distance) for distance in distances):
                return
        except Exception:  # The user's function may not reach that far.
            return
        self._has_warned = True
        unit = "epochs" if self._per_epoch else "updates"
        cause = (
            "Its lengths must be shares of a run of length 1"
            if self._by_progress
            else f"It has fewer {unit} than the run. Lengthen it, or if its lengths are shares of "
            "the run, pass lr_schedule_interval='progress'"
        )
        warnings.warn(
            f"lr_schedule gives a rate of 0 from update {updates + 1 - self._zeros} to the end of "
            f"the run, so those steps train nothing. {cause}.",
            stacklevel=2,
        )

    def _position(self, updates: int, epoch: int) -> float:
        """Return the argument of the schedule's function for the coming step."""
        if not self._by_progress:
            return epoch if self._per_epoch else max(updates + self._offset, 0)
        if self.share is None:
            raise InputError(
                "lr_schedule_interval='progress' needs the length of the run. Call trainer.step "
                "inside trainer.running(max_steps=...), or make lr_schedule a function of the "
                "update number."
            )
        self._last_share = self.share
        return self.share

    def scaled_in_groups(self) -> contextlib.AbstractContextManager[None]:
        """Return a context in which rates from a PyTorch scheduler are multiplied by `lr_scale`.

        Outside it they stay unscaled, because such a scheduler derives each rate from the last.
        """
        unscaled = (s.optimizer for s in self._schedulers if not isinstance(s, TimmScheduler))
        groups = [g for optimizer in unscaled for g in optimizer.param_groups if "lr_scale" in g]
        return _scaled(groups) if groups else contextlib.nullcontext()

    def _follow_first_scheduler(self) -> None:
        """Scale the rates of optimizers without a scheduler in step with the first scheduler."""
        leader = self._schedulers[0].optimizer.param_groups[0]
        for optimizer in self._optimizers:
            if not any(scheduler.optimizer is optimizer for scheduler in self._schedulers):
                for group in optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * leader["lr"] / leader["initial_lr"]

    def current(self) -> Tensor:
        """Return each parameter group's rate for this step, as a 1-D tensor on the device."""
        if self._function is None or self._per_epoch:
            return self._device_factors
        return self._table.take(self._updates % TABLE_SIZE) * self._device_factors

    def writes(self, applied: Tensor, updates: int) -> list[Write]:
        """Return the calls that advance the schedule by one update if the step was `applied`.

        The step makes them together with its other changes of state. `updates` is the count before
        this step. For scheduler objects, the calls only queue a step, which `catch_up` then runs.
        """
        if self._function:
            return [functools.partial(self._updates.add_, applied)]
        if self.needs_host and applied:
            position = max(updates + 1 + self._offset, 0)
            return [functools.partial(self._add_pending, "end_update", position)]
        return []

    def end_epoch(self) -> None:
        """Count a finished epoch, and step the schedulers that go by epochs."""
        self._epochs += 1
        self._add_pending("end_epoch", self._epochs)
        self.catch_up()

    def end_evaluation(self, scores: Mapping[str, Any]) -> None:
        """Give an evaluation's scores to the plateau schedulers."""
        for scheduler in self._schedulers:
            scheduler.end_evaluation(scores, self._epochs)

    def require_score(self, scores: Mapping[str, Any]) -> None:
        """Raise if `scores` lacks the score that a plateau scheduler follows."""
        for scheduler in self._schedulers:
            if scheduler.follows_scores:
                scheduler.followed(scores)

    def _add_pending(self, event: str, count: int) -> None:
        """Queue a scheduler step for `catch_up`, on each scheduler that hasn't queued it already.

        `event` is "end_update" or "end_epoch", and `count` is the number of updates or epochs done.
        """
        for scheduler in self._schedulers:
            if (event, count) not in scheduler.pending:
                scheduler.pending.append((event, count))

    def catch_up(self) -> None:
        """Run the scheduler steps that finished updates and epochs have queued.

        A scheduler may be the user's code. If a step raises, it stays queued for the next call.
        """
        for scheduler in self._schedulers:
            scheduler.catch_up()

    def _move_to(self, updates: int) -> None:
        """Set the device's count of updates, and mark the table of rates as stale."""
        self._updates.fill_(updates)
        self._written = -1

    def _last_rate(self, updates: int, epochs: int, share: float) -> float | None:
        """Return the function's rate at the last step, or None if there is no function.

        It is saved, so that a resume can tell the user that the function has changed.
        """
        position = max((epochs if self._per_epoch else updates) - 1, 0)
        return self._at(share if self._by_progress else position) if self._function else None

    def shared_state(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        updates = int(self._updates)
        last_rate = self._last_rate(updates + self._offset, self._epochs, self._last_share)
        more: dict[str, Any] = {"other_schedulers": states[1:]} if states[1:] else {}
        more |= {"rate_updates": updates} if self._function else {}
        more |= {"rate_share": self._last_share} if self.follows_progress else {}
        more |= {"rate_offset": self._offset} if self._offset else {}
        more |= {"rate_epoch_steps": self.count.steps_per_epoch} if self.count else {}
        return {"scheduler": next(iter(states), None), "last_rate": last_rate} | more

    def changes(self, saved: SavedState) -> Iterator[Change]:
        may_move = self._may_move(saved)
        if self._schedulers:
            self._require_same_first_rates(saved.entries["optimizers"])
            states = _scheduler_states(saved)
            if len(states) < len(self._schedulers) and saved.steps:
                raise CheckpointError(
                    "it has no state for the PyTorch scheduler in this run's lr_schedule"
                )
            for scheduler, state in zip(self._schedulers, states, strict=False):
                for key, then, now in scheduler.changes(state, may_move):
                    self._require_sole_scheduler(scheduler, key)
                    yield Change(f"lr_schedule's {key}", then, now)
        then, share = saved.entries["last_rate"], saved.entries.get("rate_share", 0.0)
        now = self._last_rate(_updates(saved) + self._saved_offset(saved), saved.epochs, share)
        has_state = hasattr(self._function, "load_state_dict")  # That state is not loaded yet.
        if None not in (then, now) and then != now and not (has_state or may_move):
            yield Change("the lr that lr_schedule gives here", then, now)

    def _may_move(self, saved: SavedState) -> bool:
        """Return whether the schedule was built for epochs of another length than in `saved`."""
        then = saved.entries.get("rate_epoch_steps")
        return self.count is not None and self.count.steps_per_epoch != then

    def _saved_offset(self, saved: SavedState) -> int:
        """Return the offset in `saved`, or 0 if this schedule doesn't come from `count_steps`."""
        return saved.entries.get("rate_offset", 0) if self.count else 0

    def _require_sole_scheduler(self, changed: Scheduler, option: str) -> None:
        """Raise if a scheduler whose `option` has changed on resume shares its optimizer.

        The rates under the new option are found by replaying one scheduler from the start, which
        would miss the effect of another scheduler on the same rates.
        """
        if sum(each.optimizer is changed.optimizer for each in self._schedulers) > 1:
            raise CheckpointError(
                f"its {changed.name} had another {option}, and shares its optimizer with another "
                "scheduler"
            )

    def _require_same_first_rates(self, optimizers: list[dict[str, Any]]) -> None:
        """Raise if `lr` has changed since the save, which a restored scheduler would ignore."""
        for state, groups in zip(optimizers, self._configurations, strict=False):
            for then, now in zip(state["configuration"], groups, strict=False):
                if then["lr"] != now["lr"]:
                    raise CheckpointError(
                        f"its lr is {then['lr']}, from which a PyTorch scheduler has worked out "
                        f"the later rates, and this run's lr is {now['lr']}"
                    )

    def restore(self, saved: SavedState) -> None:
        self._offset, may_move = self._saved_offset(saved), self._may_move(saved)
        for scheduler, state in zip(self._schedulers, _scheduler_states(saved), strict=False):
            scheduler.load_state_dict(state, saved.updates + self._offset, saved.epochs, may_move)
        if self.count:
            self.count.is_stale, self.keeps_offset = True, not may_move
        self._epochs, self._last_share = saved.epochs, saved.entries.get("rate_share", 0.0)
        self._move_to(_updates(saved))


def _scale_of(group: dict[str, Any]) -> float:
    """Return the group's `lr_scale`, a factor on its rate that timm's layer decay sets, or 1."""
    return float(group.get("lr_scale", 1.0))


@contextlib.contextmanager
def _scaled(groups: list[dict[str, Any]]) -> Iterator[None]:
    """Multiply each group's `lr` by its `lr_scale` inside the block."""
    rates = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * _scale_of(group)
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def _updates(saved: SavedState) -> int:
    """Return the number of updates by which the schedule had advanced when `saved` was written.

    With several objectives that update in turn, it can exceed the run's count by one: this
    objective may have updated before a later one raised.
    """
    return saved.entries.get("rate_updates", saved.updates)


def _scheduler_states(saved: SavedState) -> list[dict[str, Any]]:
    first = saved.entries["scheduler"]
    return [first, *saved.entries.get("other_schedulers", ())] if first else []


def _as_function(schedule: Any) -> Schedule:
    """Return a function or a sequence of rates as a function. Past its end, the last rate stays."""
    if callable(schedule):
        return schedule
    rates = schedule.tolist() if isinstance(schedule, Tensor | np.ndarray) else schedule
    if not isinstance(rates, Sequence) or isinstance(rates, str):
        raise TypeError(
            "lr_schedule must be a sequence of rates, a function of the update number, a scheduler "
            f"of PyTorch's or timm's, or a list of schedulers, got {schedule!r}."
        )
    if not rates:
        raise InputError("lr_schedule is empty. Give at least one rate.")
    for position, rate in enumerate(rates):
        if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf):
            check_number(f"lr_schedule[{position}]", rate, least=0)
    table = list(rates)
    return lambda position: table[min(position, len(table) - 1)]
