"""The hooks through which a trainer calls callbacks, and the list of callbacks that it calls."""

import copy
import difflib
import inspect
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from truestep._support.stateful import SavedState, Stateful
from truestep.step.result import StepResult

T = TypeVar("T")


class Hooks(Generic[T]):
    """The base class of `truestep.Callback`, with its hooks.

    `T` stands for `Trainer`, which can't be named here because its module imports this module.
    """

    def on_attach(self, trainer: T) -> None:
        """Called when a trainer is given this callback, before any saved state is loaded into it.

        A callback that is reused can drop here what it kept from another trainer.

        Args:
            trainer: The trainer whose `train` or `callbacks` was given the callback.
        """

    def on_train_setup(self, trainer: T) -> None:
        """Called before any callback's `on_train_begin`. Restore the trainer's state here.

        Args:
            trainer: The trainer that is running.
        """

    def on_train_begin(self, trainer: T) -> None:
        """Called once before the first step, after any saved state has been restored.

        Args:
            trainer: The trainer that is running. Its `global_step` is above 0 in a resumed run.
        """

    def on_train_ready(self, trainer: T) -> None:
        """Called after every callback's `on_train_begin`, when `trainer.state_dict()` is complete.

        Args:
            trainer: The trainer that is running.
        """

    def on_epoch_begin(self, trainer: T) -> None:
        """Called before an epoch's data is read, and again when a run goes on inside the epoch.

        Make what you change a function of `trainer.epoch`, so that a resume repeats it harmlessly.

        Args:
            trainer: The trainer that is running. Its `epoch` counts the epochs before this one.
        """

    def on_step_begin(self, trainer: T) -> None:
        """Called before a step's data is read. What you change takes effect in that step.

        As in a plain loop, a change to the dataset doesn't reach a loader's running workers. A
        stream without a length shows that it has ended only after one more call.

        Args:
            trainer: The trainer that is running. Its `global_step` counts the steps before this.
        """

    def on_step_end(self, trainer: T, result: StepResult) -> None:
        """Called after each step, whether the step was applied or skipped.

        Args:
            trainer: The trainer that is running.
            result: The step's figures. Reading a value waits for the device unless `result.ready`.
        """

    def on_eval_end(self, trainer: T, scores: dict[str, Any]) -> None:
        """Called after each evaluation that `train` runs, and each `trainer.eval` in `running`.

        See also `trainer.scores_are_provisional`.

        Args:
            trainer: The trainer that is running.
            scores: What `trainer.eval` would return. A score that you add is seen by later
                callbacks, such as `Checkpoint` and `EarlyStopping`, and must be the same on every
                rank.
        """

    def on_epoch_end(self, trainer: T, summary: dict[str, Any]) -> None:
        """Called after an epoch's last step, and after the evaluation that follows that step.

        Args:
            trainer: The trainer that is running.
            summary: The epoch's entry in `trainer.history`.
        """

    def on_step_settled(self, trainer: T) -> None:
        """Called after a step and after all the hooks and evaluation that follow it.

        Save the trainer's state here, since no work of the step is left to do.

        Args:
            trainer: The trainer that is running.
        """

    def on_log(self, trainer: T, name: str, value: float) -> None:
        """Called when a callback calls `trainer.log` from any hook other than `on_step_end`.

        A number that is logged from `on_step_end` goes into the result's `terms` instead.

        Args:
            trainer: The trainer that is running.
            name: The name that was logged.
            value: The number that was logged.
        """

    def on_image(self, trainer: T, name: str, pixels: np.ndarray) -> None:
        """Called when a callback calls `trainer.log_image`.

        Args:
            trainer: The trainer that is running.
            name: The name that was logged.
            pixels: The image, as a uint8 array of shape (H, W, C).
        """

    def on_train_end(self, trainer: T) -> None:
        """Called when training has reached its limit, or `trainer.stop()` has ended it.

        Args:
            trainer: The trainer that is running.
        """

    def on_interrupt(self, trainer: T) -> None:
        """Called in place of `on_train_end` when a signal ends the run.

        The state can be saved here. Signals are caught only after `trainer.catch_signals()`.

        Args:
            trainer: The trainer that is running.
        """

    def on_train_exit(self, trainer: T) -> None:
        """Called last, even after an exception or a signal. Close files here.

        Args:
            trainer: The trainer that is running.
        """


class CallbackList(Stateful, Generic[T]):
    """The callbacks of a call to `train`. It calls their hooks, and saves and restores their state.

    A state can be restored before `train` is given the callbacks, so each callback's state is kept
    pending until that callback arrives.
    """

    def __init__(self, trainer: T, world_size: int) -> None:
        self.trainer, self._world_size = trainer, world_size
        self.callbacks: list[Hooks[T]] = []
        self._pending_states: dict[str, Any] = {}
        self._held: dict[str, tuple[Any, Any]] = {}

    def replace(self, callbacks: Any) -> None:
        """Set the list of callbacks, and load any pending state into them."""
        given: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
        if not all(isinstance(callback, Hooks) for callback in given):
            raise TypeError(f"callbacks must be a list of truestep.Callback, got {callbacks!r}.")
        self.callbacks = given
        for callback in given:
            _warn_of_unknown_hooks(callback)
        self.fire("on_attach")
        self.put_back_states()
        self.load_pending_states()

    def fire(self, hook: str, *args: Any) -> None:
        """Call the method named `hook` on each callback, with the trainer and `args`."""
        for callback in self.callbacks:
            getattr(callback, hook)(self.trainer, *args)

    def has(self, hook: str) -> bool:
        """Return whether any callback overrides the hook of that name."""
        methods = (getattr(callback, hook) for callback in self.callbacks)
        return any(getattr(each, "__func__", None) is not vars(Hooks)[hook] for each in methods)

    def hold_states(self) -> None:
        """Copy the state of each user callback that overrides `on_eval_end`, to undo an evaluation.

        Call it before an evaluation that runs only because `train` ends, and must not affect a run
        that goes on. Checkpoints then save the copies, and the next `train` loads them back.
        """
        self._held = {
            name: (callback, copy.deepcopy(callback.state_dict()))
            for name, callback in self._stateful()
            if _is_users(callback.on_eval_end)
        }

    def put_back_states(self) -> None:
        """Load the copies that `hold_states` made into the callbacks that are still in the list."""
        held, self._held = self._held, {}
        for callback, state in held.values():
            if any(callback is each for each in self.callbacks):
                callback.load_state_dict(state)

    def may_add_scores(self) -> bool:
        """Return whether a user's callback overrides `on_eval_end`, where it could add a score."""
        return self._is_overridden_by_user("on_eval_end")

    def may_read_outputs(self) -> bool:
        """Return whether a user's callback overrides `on_step_end`, where it could read outputs."""
        return self._is_overridden_by_user("on_step_end")

    def _is_overridden_by_user(self, hook: str) -> bool:
        return any(_is_users(getattr(callback, hook)) for callback in self.callbacks)

    def load_pending_states(self) -> None:
        """Load into each callback the restored state that is pending for it, if there is any."""
        for name, callback in self._stateful():
            if name in self._pending_states:
                callback.load_state_dict(self._pending_states.pop(name))

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        """Yield each callback that has a `state_dict`, with a key such as "EarlyStopping 1"."""
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                seen[name] += 1
                yield f"{name} {seen[name]}", callback

    def shared_state(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._stateful()}
        states |= {name: state for name, (_, state) in self._held.items()}
        self._latest = states | self._pending_states
        return {"callbacks": self._latest}

    def rank_state(self) -> dict[str, Any]:
        """Return this rank's callback states, as the preceding `shared_state` collected them."""
        return {"own_callbacks": self._latest} if self._world_size > 1 else {}

    def restore(self, saved: SavedState) -> None:
        self._pending_states, self._held = saved.rank_table("callbacks"), {}


def _is_users(method: Any) -> bool:
    module = getattr(method, "__module__", "") or ""
    return not module.startswith(("truestep.training.", "truestep.callbacks."))


_HOOK_NAMES = [name for name in vars(Hooks) if name.startswith("on_")]
_OUR_WORDS = {
    "start": "begin",
    "batch|iter(ation)?": "step",
    "fit": "train",
    "(val(id(ation)?)?|test|evaluat(e|ion))(_epoch)?": "eval",
    "train_(?=step|epoch)": "",
}
"""How the words in other libraries' names of hooks are put here."""


def _warn_of_unknown_hooks(callback: Any) -> None:
    """Warn of each method that is named like a hook and is none, since nothing would call it."""
    for name in dir(callback):
        if name.startswith("on_") and name not in _HOOK_NAMES:
            if not callable(inspect.getattr_static(callback, name, None)):
                continue
            reworded = name
            for theirs, ours in _OUR_WORDS.items():
                reworded = re.sub(theirs, ours, reworded)
            (nearest,) = difflib.get_close_matches(reworded, _HOOK_NAMES, n=1, cutoff=0)
            warnings.warn(
                f"{type(callback).__name__}.{name} is no hook, so the trainer never calls it. Did "
                f"you mean {nearest!r}?",
                stacklevel=4,
            )
