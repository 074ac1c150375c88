"""Stepping, saving and restoring the scheduler objects of PyTorch and timm."""

import copy
import functools
import inspect
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, LRScheduler, MultiplicativeLR, ReduceLROnPlateau

from truestep._support import private
from truestep._support.tree import leaves_in
from truestep.errors import CheckpointError, InputError
from truestep.optim.saved import comparable

_HELD = "held object"
"""In a saved state, the key of a placeholder for an object that the script builds again."""


def is_scheduler(value: Any) -> bool:
    return isinstance(value, LRScheduler) or _is_timms(value)


def _is_timms(value: Any) -> bool:
    return hasattr(value, "step_update") and hasattr(value, "optimizer")


def wrap_scheduler(scheduler: Any, per_epoch: bool) -> "Scheduler":
    return TimmScheduler(scheduler) if _is_timms(scheduler) else Scheduler(scheduler, per_epoch)


class Scheduler:
    """A wrapper that steps a PyTorch scheduler when it is due, and saves and restores its state.

    If the script has changed an option since the save, a resume gives the rates that the scheduler
    would have had from the start. A plateau scheduler has no such curve: it keeps its rate, and the
    option applies from there.

    Attributes:
        follows_scores: Whether it is a plateau scheduler, which steps after each evaluation.
        follows_metric: Whether it is a plateau scheduler with `mode="max"`.
        moves_each_update: Whether it steps after each applied update.
        pending: The calls yet to be made, each as "end_update" or "end_epoch" with its argument,
            or as "replay" with the distance from the present position.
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
        self._first_groups = self._group_options()
        self.pending: list[tuple[str, int]] = []
        self._replayed: tuple[dict[str, Any], list[dict[str, Any]]] | None = None
        self._is_movable = False

    def move(self, distance: int, position: int) -> None:
        """Queue a move of a loaded scheduler by `distance` updates, to the update `position`.

        A scheduler whose options are as they were saved doesn't depend on the run's length, and
        stays where it is.
        """
        if self._is_movable and self.moves_each_update:
            distance += sum(count for event, count in self.pending if event == "replay")
            others = [call for call in self.pending if call[0] != "replay"]
            self.pending = [("replay", distance), *others]

    def catch_up(self) -> None:
        """Run the steps queued in `pending`. One that raises is undone, and stays queued."""
        while self.pending:
            (event, count), before = self.pending[0], (self._state(), self._group_options())
            try:
                if event == "replay":
                    target = before[0] | {"last_epoch": before[0]["last_epoch"] + count}
                    self._take(*self._replay(target, "length"))
                else:
                    (self.end_epoch if event == "end_epoch" else self.end_update)(count)
            except BaseException:
                self._put_back(*before)
                raise
            del self.pending[0]

    def _group_options(self) -> list[dict[str, Any]]:
        """Return a copy of each parameter group's options, such as `lr`, without its parameters.

        Tensors are cloned, because a scheduler changes a tensor `lr` in place.
        """
        return [
            {k: v.clone() if isinstance(v, Tensor) else v for k, v in g.items() if k != "params"}
            for g in self.optimizer.param_groups
        ]

    def _put_back(self, state: dict[str, Any], groups: list[dict[str, Any]]) -> None:
        self._load(state)
        for group, options in zip(self.optimizer.param_groups, groups, strict=False):
            group.update(options)

    def _take(self, state: dict[str, Any], groups: list[dict[str, Any]]) -> None:
        """Adopt a result of `_replay`: the state, and the groups' options that a scheduler sets."""
        moved = ("lr", *(("momentum", "betas") if state.get("cycle_momentum") else ()))
        self._put_back(state, [{k: g[k] for k in moved if k in g} for g in groups])

    def end_update(self, updates: int) -> None:
        """Step the scheduler if it advances at each update. `updates` counts those applied."""
        if self.moves_each_update:
            self._scheduler.step()

    def end_epoch(self, epochs: int) -> None:
        """Step the scheduler if it advances at each epoch. `epochs` counts those finished."""
        if not (self.moves_each_update or self.follows_scores):
            self._scheduler.step()

    def end_evaluation(self, scores: Mapping[str, Any], epochs: int) -> None:
        if self.follows_scores:
            self._scheduler.step(self.followed(scores))

    def followed(self, scores: Mapping[str, Any]) -> float:
        """Return the score for a plateau scheduler: the loss, or the first metric if maximizing."""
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
        """The object whose state is saved: the scheduler, or the plateau scheduler inside it."""
        # The state of timm's plateau scheduler lacks the count of epochs without improvement.
        return self._plateau or self._scheduler

    def _state(self) -> dict[str, Any]:
        return _as_values(self._stateful.state_dict(), (self._stateful,))

    def _load(self, state: dict[str, Any]) -> None:
        self._stateful.load_state_dict(_with_objects(state, self._stateful.state_dict()))

    def state_dict(self) -> dict[str, Any]:
        state = self._state()
        saved = {"class": self.name, "configuration": self._configuration, "state_dict": state}
        optional = {"factors": self._factors(state), "owed": list(self.pending)}
        return {**saved, **{key: value for key, value in optional.items() if value}}

    def _factors(self, state: dict[str, Any]) -> list[float]:
        """Return a `MultiplicativeLR`'s factors at its first step and at `state`, or else [].

        Its state omits the functions, so only their values can show that they have changed.
        """
        if not isinstance(self._scheduler, MultiplicativeLR):
            return []
        steps = 1, max(state["last_epoch"], 1)
        return [float(factor(step)) for factor in self._scheduler.lr_lambdas for step in steps]

    def changes(self, saved: dict[str, Any], may_move: bool) -> list[tuple[str, Any, Any]]:
        """Return (option, saved value, present value) for each changed option.

        Raises `CheckpointError` if the scheduler's class, or a scheduler nested in it, has changed,
        or if it can't reach the saved position with its present options. If `may_move`, a call of
        `move` may follow, so the saved position is not tried yet.
        """
        if saved["class"] != self.name:
            raise CheckpointError(
                f"its lr_schedule is {saved['class']}, and this run's is {self.name}"
            )
        old, moving = saved["configuration"], private.SCHEDULER_PROGRESS
        changes = [
            (key, old[key], value)
            for key, value in self._configuration.items()
            if key in old and key not in moving and comparable(old[key]) != comparable(value)
        ]
        if (then := saved.get("factors")) and then != (now := self._factors(saved["state_dict"])):
            changes.append(("factors", then, now))
        nested = private.NESTED_SCHEDULERS
        if any(key == nested or _holds_scheduler(value) for key, _, value in changes):
            raise CheckpointError(
                f"the schedulers inside its lr_schedule, {self.name}, had other options"
            )
        is_replayed = changes and self._has_curve and not may_move
        self._replayed = self._replay(saved["state_dict"], changes[0][0]) if is_replayed else None
        return changes

    @property
    def _has_curve(self) -> bool:
        """Whether the rates under a changed option are found by `_replay`."""
        return not (self.follows_scores or _is_timms(self._scheduler))

    def _replay(self, saved: dict[str, Any], option: str) -> tuple[dict[str, Any], list[Any]]:
        """Step the scheduler from its start to the `saved` position, under its present options.

        Returns the resulting state and the groups' options, and then undoes the steps. Most of
        PyTorch's schedulers derive each rate from the last, so no shortcut is general. `option`
        names a changed option, for the error message.
        """
        before = self._state(), self._group_options()
        try:
            if len(saved[private.LAST_RATES]) != len(self._first_groups):
                raise ValueError("parameter groups were added on the way")
            self._put_back(*copy.deepcopy((self._configuration, self._first_groups)))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*`(lr_scheduler|optimizer).step")
                for _ in range(self._configuration["last_epoch"], saved["last_epoch"]):
                    self._scheduler.step()
            return self._state(), self._group_options()
        except Exception as error:  # A scheduler may be the user's code.
            raise CheckpointError(
                f"its {self.name} had another {option}, and this run's can't be stepped to the "
                f"same place ({error})"
            ) from error
        finally:
            self._put_back(*before)

    def load_state_dict(
        self, saved: dict[str, Any], updates: int, epochs: int, may_move: bool
    ) -> None:
        """Restore the scheduler's position from `saved`, while keeping any option that has changed.

        Call `changes` first. `updates` and `epochs` are the saved run's counts, from which a timm
        scheduler with a changed option recomputes its rates. If `may_move`, a replay is queued.
        """
        scheduler, saved_rates = self._scheduler, saved["state_dict"].get(private.LAST_RATES)
        self.pending = list(saved.get("owed", ()))
        if self._replayed is not None:
            self._take(*self._replayed)
            return
        changed = {key: value for key, _, value in self.changes(saved, may_move)}
        options = {key: value for key, value in changed.items() if key in self._configuration}
        self._load(copy.deepcopy(saved["state_dict"] | options))
        self._is_movable = bool(changed) or isinstance(scheduler, LambdaLR)
        if changed and self._has_curve:
            self.pending.insert(0, ("replay", 0))
        elif changed and not self.follows_scores:  # timm computes each rate from the count alone.
            self.end_epoch(epochs)
            self.end_update(updates)
        elif type(scheduler) is LambdaLR and (rates := self._lambda_rates()) != saved_rates:
            self._put_back(
                self._state() | {private.LAST_RATES: rates}, [{"lr": rate} for rate in rates]
            )

    def _lambda_rates(self) -> list[float]:
        """Compute a `LambdaLR`'s rates at its current step, from the functions that it has now.

        Its saved state omits the functions, so only the rates can show that they have changed.
        """
        scheduler = self._scheduler
        pairs = zip(scheduler.base_lrs, scheduler.lr_lambdas, strict=False)
        return [base * function(scheduler.last_epoch) for base, function in pairs]


class TimmScheduler(Scheduler):
    """The wrapper for a timm scheduler, whose `t_in_epochs` says if it counts epochs or updates."""

    def __init__(self, scheduler: Any) -> None:
        super().__init__(scheduler, per_epoch=getattr(scheduler, "t_in_epochs", True))

    def move(self, distance: int, position: int) -> None:
        self.pending.append(("end_update", position))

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
    """Return a scheduler's state in a form that a checkpoint can store.

    A nested scheduler is replaced by its state. Functions, the optimizer and `holders` (the
    enclosing schedulers) are replaced by a placeholder, since the script builds them again.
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
    """Reverse `_as_values`: replace each placeholder in `saved` by its counterpart in `live`.

    A nested scheduler in `live` is loaded with its saved state on the way.
    """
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
    """Return whether a result of `_as_values` has a placeholder, as for a nested scheduler."""

    def is_held(node: Any) -> bool:
        return isinstance(node, dict) and _HELD in node

    return any(map(is_held, leaves_in(value, is_held)))
