"""Each parameter group's learning rate, at each update."""

import contextlib
import functools
import math
import numbers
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
from truestep.optim.schedulers import TimmScheduler, drive, is_scheduler
from truestep.schedules import Schedule

RateSource = Sequence[float] | Schedule | LRScheduler | Sequence[LRScheduler] | Any
"""What `lr_schedule` accepts. `Any` stands for timm's schedulers."""

RING = 256
"""Rates kept on the device. More than the steps by which the host can be ahead of it."""


def schedulers_in(schedule: RateSource | None) -> list[Any]:
    """The scheduler objects that `lr_schedule` is, or none for any other kind of schedule."""
    each = list(schedule) if isinstance(schedule, list | tuple) else [schedule]
    return each if all(map(is_scheduler, each)) else []


class LearningRates(Stateful):
    """The rates of a schedule, followed without knowing whether the latest steps were skipped.

    The host writes the rate of update n to slot `n % RING` as soon as that update may be next,
    and the device picks the slot by its own count of updates.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], interval: str, device: torch.device
    ) -> None:
        self._optimizers = optimizers
        self._per_epoch = (
            check_choice("lr_schedule_interval", interval, ("update", "epoch")) == "epoch"
        )
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        self._ring = torch.ones(RING, dtype=widest_float_dtype(device), device=device)
        self._epochs, self._written = 0, -1
        self._configurations = list(map(configuration, optimizers))
        self.follow(None, updates=0)

    def follow(
        self, schedule: RateSource | None, updates: int, first_group: dict[str, Any] | None = None
    ) -> None:
        """Take the rates from this schedule, after that many updates.

        It gives the rate of `first_group`, by default our own first. Others keep their ratios.
        """
        schedulers = schedulers_in(schedule)
        if not all(any(s.optimizer is o for o in self._optimizers) for s in schedulers):
            raise InputError("lr_schedule was built on another optimizer than the one given.")
        self._function = None if schedulers or schedule is None else _as_function(schedule)
        self._schedulers = [drive(scheduler, self._per_epoch) for scheduler in schedulers]
        self._first_group = first_group
        self.kind = ", ".join(s.name for s in self._schedulers) or (self._function and "function")
        self.follows_scores = any(s.follows_scores for s in self._schedulers)
        self.follows_metric = any(s.follows_metric for s in self._schedulers)
        self.needs_host = any(s.moves_each_update for s in self._schedulers)

        self._factors: list[float] = []
        self._device_factors = self._ring[:0]
        self._move_to(updates)
        if schedule is not None:
            self._ratios()
        if self._function:
            self._at(0)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _ratios(self) -> list[float]:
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

    def _at(self, position: int) -> float:
        assert self._function is not None
        rate = self._function(position)
        rate = float(rate) if isinstance(rate, Tensor) else rate
        return check_number(f"The rate that lr_schedule gives at {position}", rate, least=0)

    def prepare(self, updates: int, epoch: int) -> None:
        """Before a step. `updates` may count as updates some steps that turn out skipped."""
        self.catch_up()
        groups = self._groups()
        if self._function:
            rate = self._at(epoch if self._per_epoch else updates)
            factors = [
                ratio * _scale_of(g) for ratio, g in zip(self._ratios(), groups, strict=True)
            ]
            for group, ratio in zip(groups, factors, strict=True):
                group["lr"] = rate * ratio
            if self._per_epoch:
                factors = [group["lr"] for group in groups]
            elif updates > self._written:
                self._ring[updates % RING].fill_(rate)
                self._written = updates
        else:
            if self._schedulers and len(self._optimizers) > 1:
                self._follow_first_scheduler()
            for group in groups if not self._schedulers else ():
                if "lr_scale" in group and "initial_lr" not in group:  # Once, and as timm does.
                    group["initial_lr"], group["lr"] = group["lr"], group["lr"] * group["lr_scale"]
            with self.scaled_in_groups():
                factors = [float(group["lr"]) for group in groups]
        if factors != self._factors:
            if len(factors) != len(self._device_factors):
                self._device_factors = self._ring.new_empty(len(factors))
            self._device_factors.copy_(
                torch.tensor(factors, dtype=self._ring.dtype), non_blocking=True
            )
            self._factors = factors  # Last, so that a copy which fails is made again.

    def scaled_in_groups(self) -> contextlib.AbstractContextManager[None]:
        """Inside, rates that a PyTorch scheduler has set have their groups' `lr_scale` applied."""
        unscaled = (s.optimizer for s in self._schedulers if not isinstance(s, TimmScheduler))
        groups = [g for optimizer in unscaled for g in optimizer.param_groups if "lr_scale" in g]
        return _scaled(groups) if groups else contextlib.nullcontext()

    def _follow_first_scheduler(self) -> None:
        """An optimizer without a scheduler of its own keeps its ratio to the first that has one."""
        leader = self._schedulers[0].optimizer.param_groups[0]
        for optimizer in self._optimizers:
            if not any(scheduler.optimizer is optimizer for scheduler in self._schedulers):
                for group in optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * leader["lr"] / leader["initial_lr"]

    def current(self) -> Tensor:
        """The rate of each group for this step, on the device."""
        if self._function is None or self._per_epoch:
            return self._device_factors
        return self._ring.take(self._updates % RING) * self._device_factors

    def writes(self, applied: Tensor, updates: int) -> list[Write]:
        """Counting this step, before which that many updates were made. Then call `catch_up`."""
        if self._function:
            return [functools.partial(self._updates.add_, applied)]
        if self.needs_host and applied:
            return [functools.partial(self._owe, "end_update", updates + 1)]
        return []

    def end_epoch(self) -> None:
        self._epochs += 1
        self._owe("end_epoch", self._epochs)
        self.catch_up()

    def end_evaluation(self, scores: Mapping[str, Any]) -> None:
        for scheduler in self._schedulers:
            scheduler.end_evaluation(scores, self._epochs)

    def require_score(self, scores: Mapping[str, Any]) -> None:
        """Refuse an evaluation that lacks what a plateau schedule follows."""
        for scheduler in self._schedulers:
            if scheduler.follows_scores:
                scheduler.followed(scores)

    def _owe(self, move: str, count: int) -> None:
        for scheduler in self._schedulers:
            if (move, count) not in scheduler.owed:
                scheduler.owed.append((move, count))

    def catch_up(self) -> None:
        """Move the schedulers. They run the user's code, so a move that raises stays owed."""
        for scheduler in self._schedulers:
            scheduler.catch_up()

    def _move_to(self, updates: int) -> None:
        self._updates.fill_(updates)
        self._written = -1

    def _last_rate(self, updates: int, epochs: int) -> float | None:
        """The rate that was last used, which shows on resume whether the function has changed."""
        position = epochs if self._per_epoch else updates
        return self._at(max(position - 1, 0)) if self._function else None

    def shared_state(self) -> dict[str, Any]:
        states = [scheduler.state_dict() for scheduler in self._schedulers]
        last_rate = self._last_rate(updates := int(self._updates), self._epochs)
        more: dict[str, Any] = {"other_schedulers": states[1:]} if states[1:] else {}
        more |= {"rate_updates": updates} if self._function else {}
        return {"scheduler": next(iter(states), None), "last_rate": last_rate} | more

    def changes(self, saved: SavedState) -> Iterator[Change]:
        if self._schedulers:
            self._require_same_first_rates(saved.entries["optimizers"])
            states = _scheduler_states(saved)
            if len(states) < len(self._schedulers) and saved.steps:
                raise CheckpointError(
                    "it has no state for the PyTorch scheduler in this run's lr_schedule"
                )
            for scheduler, state in zip(self._schedulers, states, strict=False):
                for key, then, now in scheduler.changes(state):
                    yield Change(f"lr_schedule's {key}", then, now)
        then, now = saved.entries["last_rate"], self._last_rate(_updates(saved), saved.epochs)
        if None not in (then, now) and then != now:
            yield Change("the lr that lr_schedule gives here", then, now)

    def _require_same_first_rates(self, optimizers: list[dict[str, Any]]) -> None:
        for state, groups in zip(optimizers, self._configurations, strict=False):
            for then, now in zip(state["configuration"], groups, strict=False):
                if then["lr"] != now["lr"]:
                    raise CheckpointError(
                        f"its lr is {then['lr']}, from which a PyTorch scheduler has worked out "
                        f"the later rates, and this run's lr is {now['lr']}"
                    )

    def restore(self, saved: SavedState) -> None:
        for scheduler, state in zip(self._schedulers, _scheduler_states(saved), strict=False):
            scheduler.load_state_dict(state)
        self._epochs = saved.epochs
        self._move_to(_updates(saved))


def _scale_of(group: dict[str, Any]) -> float:
    """timm's layer decay puts this factor in each group, and leaves it to the schedule."""
    return float(group.get("lr_scale", 1.0))


@contextlib.contextmanager
def _scaled(groups: list[dict[str, Any]]) -> Iterator[None]:
    rates = [group["lr"] for group in groups]
    try:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate * _scale_of(group)
        yield
    finally:
        for group, rate in zip(groups, rates, strict=True):
            group["lr"] = rate


def _updates(saved: SavedState) -> int:
    """One more than the count, for a phase that was done when a later one of its step raised."""
    return saved.entries.get("rate_updates", saved.updates)


def _scheduler_states(saved: SavedState) -> list[dict[str, Any]]:
    first = saved.entries["scheduler"]
    return [first, *saved.entries.get("other_schedulers", ())] if first else []


def _as_function(schedule: Any) -> Schedule:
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
