"""Each parameter group's learning rate, at each update."""

import math
import numbers
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from truestep._support.checks import check_choice, check_number
from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError, InputError
from truestep.optim.saved import SavedScheduler, configuration
from truestep.schedules import Schedule

RateSource = Sequence[float] | Schedule | LRScheduler
"""What `lr_schedule` accepts."""

RING = 256
"""Rates kept on the device. More than the steps by which the host can be ahead of it."""


class LearningRates(Stateful):
    """The rates of a schedule, followed without knowing whether the latest steps were skipped.

    The host writes the rate of update n to slot `n % RING` as soon as that update may be next,
    and the device picks the slot by its own count of updates.
    """

    def __init__(
        self,
        optimizers: Sequence[Optimizer],
        schedule: RateSource | None,
        interval: str,
        device: torch.device,
    ) -> None:
        self._optimizers = optimizers
        self.per_epoch = (
            check_choice("lr_schedule_interval", interval, ("update", "epoch")) == "epoch"
        )
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        self._ring = torch.ones(RING, dtype=torch.float64, device=device)
        self._epochs, self._written = 0, -1
        self._configurations = list(map(configuration, optimizers))
        self.follow(schedule, updates=0)

    def follow(self, schedule: RateSource | None, updates: int) -> None:
        """Take the rates from this schedule, after that many updates."""
        scheduler = schedule if isinstance(schedule, LRScheduler) else None
        if scheduler and not any(scheduler.optimizer is o for o in self._optimizers):
            raise InputError("lr_schedule was built on another optimizer than the one given.")
        self.function = None if scheduler or schedule is None else _as_function(schedule)
        self.scheduler = scheduler
        self._saved_scheduler = SavedScheduler(scheduler) if scheduler else None
        self.kind = type(schedule).__name__ if scheduler else self.function and "function"
        self.follows_scores = isinstance(schedule, ReduceLROnPlateau)
        self.needs_host = bool(scheduler) and not (self.per_epoch or self.follows_scores)
        """A PyTorch scheduler is moved by the host, which must then know of each skip at once."""

        self._factors: list[float] = []
        self._device_factors = self._ring[:0]
        self._move_to(updates)
        if schedule is not None:
            self._ratios()
        if self.function:
            self.at(0)

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._optimizers for group in optimizer.param_groups]

    def _ratios(self) -> list[float]:
        first, *rest = (float(g.setdefault("initial_lr", g["lr"])) for g in self._groups())
        if first == 0 and any(rest):
            raise InputError(
                "lr_schedule gives the first parameter group's rate and keeps the others' ratios "
                "to it, but that group's lr is 0. Give it a rate above 0."
            )
        return [1.0, *(rate / first if first else 1.0 for rate in rest)]

    def at(self, position: int) -> float:
        assert self.function is not None
        rate = self.function(position)
        rate = float(rate) if isinstance(rate, Tensor) else rate
        return check_number(f"The rate that lr_schedule gives at {position}", rate, least=0)

    def prepare(self, updates: int, epoch: int) -> None:
        """Before a step. `updates` may count as updates some steps that turn out skipped."""
        groups = self._groups()
        if self.function:
            rate = self.at(epoch if self.per_epoch else updates)
            factors = self._ratios()
            for group, ratio in zip(groups, factors, strict=True):
                group["lr"] = rate * ratio
            if self.per_epoch:
                factors = [group["lr"] for group in groups]
            elif updates > self._written:
                self._ring[updates % RING].fill_(rate)
                self._written = updates
        else:
            if self.scheduler and len(self._optimizers) > 1:
                self._follow_scheduler()
            factors = [float(group["lr"]) for group in groups]
        if factors != self._factors:
            if len(factors) != len(self._factors):
                self._device_factors = self._ring.new_empty(len(factors))
            self._factors = factors
            self._device_factors.copy_(
                torch.tensor(factors, dtype=torch.float64), non_blocking=True
            )

    def _follow_scheduler(self) -> None:
        """A PyTorch scheduler moves one optimizer; the others keep their ratios to it."""
        assert self.scheduler is not None
        leader = self.scheduler.optimizer.param_groups[0]
        for optimizer in self._optimizers:
            if optimizer is not self.scheduler.optimizer:
                for group in optimizer.param_groups:
                    group["lr"] = group["initial_lr"] * leader["lr"] / leader["initial_lr"]

    def current(self) -> Tensor:
        """The rate of each group for this step, on the device."""
        if self.function is None or self.per_epoch:
            return self._device_factors
        return self._ring.take(self._updates % RING) * self._device_factors

    def advance(self, applied: Tensor) -> None:
        if self.function:
            self._updates.add_(applied)
        elif self.needs_host and applied:
            assert self.scheduler is not None
            self.scheduler.step()

    def end_epoch(self) -> None:
        self._epochs += 1
        if self.scheduler and self.per_epoch and not self.follows_scores:
            self.scheduler.step()

    def end_evaluation(self, scores: dict[str, float]) -> None:
        """`ReduceLROnPlateau` follows the loss, or with `mode="max"` the first metric."""
        if isinstance(self.scheduler, ReduceLROnPlateau):
            metrics = [value for name, value in scores.items() if name != "loss"]
            self.scheduler.step(metrics[0] if self.scheduler.mode == "max" else scores["loss"])

    def _move_to(self, updates: int) -> None:
        self._updates.fill_(updates)
        self._written = -1

    def _last_rate(self, updates: int, epochs: int) -> float | None:
        """The rate that was last used, which shows on resume whether the function has changed."""
        return (
            self.at(max((epochs if self.per_epoch else updates) - 1, 0)) if self.function else None
        )

    def shared_state(self) -> dict[str, Any]:
        return {
            "scheduler": self._saved_scheduler.state_dict() if self._saved_scheduler else None,
            "last_rate": self._last_rate(int(self._updates), self._epochs),
        }

    def changes(self, saved: SavedState) -> Iterator[Change]:
        if self._saved_scheduler:
            self._require_same_first_rates(saved.entries["optimizers"])
            if state := saved.entries["scheduler"]:
                for key, then, now in self._saved_scheduler.changes(state):
                    yield Change(f"lr_schedule's {key}", then, now)
            elif saved.steps:
                raise CheckpointError(
                    "it has no state for the PyTorch scheduler in this run's lr_schedule"
                )
        then, now = saved.entries["last_rate"], self._last_rate(saved.updates, saved.epochs)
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
        if self._saved_scheduler and saved.entries["scheduler"]:
            self._saved_scheduler.load_state_dict(saved.entries["scheduler"])
        self._epochs = saved.epochs
        self._move_to(saved.updates)


def _as_function(schedule: Any) -> Schedule:
    if callable(schedule):
        return schedule
    rates = schedule.tolist() if isinstance(schedule, Tensor | np.ndarray) else schedule
    if not isinstance(rates, Sequence) or isinstance(rates, str):
        raise TypeError(
            "lr_schedule must be a sequence of rates, a function of the update number or a "
            f"PyTorch scheduler, got {schedule!r}."
        )
    if not rates:
        raise InputError("lr_schedule is empty. Give at least one rate.")
    for position, rate in enumerate(rates):
        if not (isinstance(rate, numbers.Real) and 0 <= float(rate) < math.inf):
            check_number(f"lr_schedule[{position}]", rate, least=0)
    table = list(rates)
    return lambda position: table[min(position, len(table) - 1)]
