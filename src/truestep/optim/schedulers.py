"""Scheduler objects, PyTorch's and timm's, which write their rates into an optimizer."""

import copy
import functools
import inspect
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from truestep._support.tree import leaves_in
from truestep.errors import CheckpointError, InputError
from truestep.optim.saved import comparable

_HELD = "held object"


def is_scheduler(value: Any) -> bool:
    return isinstance(value, LRScheduler) or _is_timms(value)


def _is_timms(value: Any) -> bool:
    return hasattr(value, "step_update") and hasattr(value, "optimizer")


def drive(scheduler: Any, per_epoch: bool) -> "Scheduler":
    return TimmScheduler(scheduler) if _is_timms(scheduler) else Scheduler(scheduler, per_epoch)


class Scheduler:
    """Moves one of PyTorch's schedulers when it is due, and saves its state.

    On resume, an option that the user has changed since wins over the saved one.

    Attributes:
        follows_scores: Whether evaluations move it.
        moves_each_update: If so, the host must know of each skip at once.
        owed: The moves that it has yet to make, each as a method's name and its argument.
    """

    def __init__(self, scheduler: Any, per_epoch: bool) -> None:
        self._scheduler, self.optimizer = scheduler, scheduler.optimizer
        self.name = type(scheduler).__name__
        # timm's plateau schedule wraps PyTorch's.
        inner = getattr(scheduler, "lr_scheduler", scheduler)
        self._plateau = inner if isinstance(inner, ReduceLROnPlateau) else None
        self.follows_scores = self._plateau is not None
        self.follows_metric = self._plateau is not None and self._plateau.mode == "max"
        self.moves_each_update = not (per_epoch or self.follows_scores)
        self._configuration = copy.deepcopy(self._state())
        self.owed: list[tuple[str, int]] = []

    def catch_up(self) -> None:
        """Make the moves that are owed. One that raises is taken back, and stays owed."""
        while self.owed:
            (move, count), groups = self.owed[0], self.optimizer.param_groups
            state, options = self._state(), list(map(dict.copy, groups))
            try:
                (self.end_epoch if move == "end_epoch" else self.end_update)(count)
            except BaseException:
                self._load(state)
                for group, before in zip(groups, options, strict=False):
                    group.update(before)
                raise
            del self.owed[0]

    def end_update(self, updates: int) -> None:
        """`updates` have been made, this one included."""
        if self.moves_each_update:
            self._scheduler.step()

    def end_epoch(self, epochs: int) -> None:
        if not (self.moves_each_update or self.follows_scores):
            self._scheduler.step()

    def end_evaluation(self, scores: Mapping[str, Any], epochs: int) -> None:
        if self.follows_scores:
            self._scheduler.step(self.followed(scores))

    def followed(self, scores: Mapping[str, Any]) -> float:
        """The loss, or with `mode="max"` the first metric."""
        assert self._plateau is not None
        mode = self._plateau.mode
        for name, value in scores.items():
            if isinstance(value, float) and (name == "loss") == (mode == "min"):
                return value
        raise InputError(
            f"lr_schedule is a {self.name} with mode={mode!r}, which follows "
            f"{'the loss' if mode == 'min' else 'the first metric'}, and the evaluation has none. "
            "Pass metrics to create_trainer, or choose the other mode."
        )

    @property
    def _stateful(self) -> Any:
        # The state of timm's plateau schedule leaves out how long it has been waiting.
        return self._plateau or self._scheduler

    def _state(self) -> dict[str, Any]:
        return _as_values(self._stateful.state_dict(), (self._stateful,))

    def _load(self, state: dict[str, Any]) -> None:
        self._stateful.load_state_dict(_with_objects(state, self._stateful.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        return {
            "class": self.name,
            "configuration": self._configuration,
            "state_dict": self._state(),
        } | ({"owed": list(self.owed)} if self.owed else {})

    def changes(self, saved: dict[str, Any]) -> list[tuple[str, Any, Any]]:
        """(option, then, now) for each change. Raises if the state can't be used."""
        if saved["class"] != self.name:
            raise CheckpointError(
                f"its lr_schedule is {saved['class']}, and this run's is {self.name}"
            )
        old, moving = saved["configuration"], ("last_epoch", "_last_lr", "_step_count")
        changes = [
            (key, old[key], value)
            for key, value in self._configuration.items()
            if key in old and key not in moving and comparable(old[key]) != comparable(value)
        ]
        if any(key == "_schedulers" or _holds_scheduler(value) for key, _, value in changes):
            raise CheckpointError(
                f"the schedulers inside its lr_schedule, {self.name}, had other options"
            )
        return changes

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        changed = {key: value for key, _, value in self.changes(saved)}
        self._load(copy.deepcopy(saved["state_dict"] | changed))
        self.owed = list(saved.get("owed", ()))


class TimmScheduler(Scheduler):
    """Moves one of timm's schedulers, which knows itself whether it counts epochs or updates."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler, per_epoch=getattr(scheduler, "t_in_epochs", True))

    def end_update(self, updates: int) -> None:
        if self.moves_each_update:
            self._scheduler.step_update(updates)

    def end_epoch(self, epochs: int) -> None:
        if not self.follows_scores:
            self._scheduler.step(epochs)

    def end_evaluation(self, scores: Mapping[str, Any], epochs: int) -> None:
        if self.follows_scores:
            self._scheduler.step(epochs + 1, self.followed(scores))


def _as_values(value: Any, holders: tuple[Any, ...]) -> Any:
    """A scheduler's state, with the state of each scheduler that it holds in that one's place.

    Functions, the optimizer and the holders get a mere mark. The script builds those again.
    """
    if type(value) in (int, float, bool, str, type(None)):
        return value
    if isinstance(value, dict) and type(value) is not Counter:
        return {key: _as_values(item, holders) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(_as_values(item, holders) for item in value)
    is_code = inspect.isroutine(value) or isinstance(value, type | functools.partial)
    if is_code or isinstance(value, Optimizer) or any(value is each for each in holders):
        return {_HELD: None}
    if all(hasattr(value, name) for name in ("optimizer", "state_dict", "load_state_dict")):
        return {_HELD: _as_values(value.state_dict(), (*holders, value))}
    return value


def _with_objects(saved: Any, live: Any) -> Any:
    """The reverse. Each held scheduler is the live one, which is given its state here."""
    if isinstance(saved, dict) and _HELD in saved:
        if saved[_HELD] is not None:
            live.load_state_dict(_with_objects(saved[_HELD], live.state_dict()))
        return live
    if type(saved) is dict and isinstance(live, dict):
        return {key: _with_objects(item, live.get(key)) for key, item in saved.items()}
    if type(saved) in (list, tuple) and type(live) is type(saved) and len(saved) == len(live):
        return type(saved)(map(_with_objects, saved, live))
    return saved


def _holds_scheduler(value: Any) -> bool:
    def is_held(node: Any) -> bool:
        return isinstance(node, dict) and _HELD in node

    return any(map(is_held, leaves_in(value, is_held)))
