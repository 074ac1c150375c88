"""The points at which a trainer calls user code, and the list of callbacks that it calls."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

import numpy as np

from truestep._support.stateful import SavedState, Stateful
from truestep.step.result import StepResult

T = TypeVar("T")


class Hooks(Generic[T]):
    """The methods of `truestep.Callback`. `T` is the trainer, whose module imports this one."""

    def on_train_setup(self, trainer: T) -> None:
        """Before any `on_train_begin`: the place to restore the trainer's state."""

    def on_train_begin(self, trainer: T) -> None:
        """Before the first step. `trainer.global_step` is above 0 in a resumed run."""

    def _before_first_step(self, trainer: T) -> None:
        """After every `on_train_begin`, when each callback has its state."""

    def on_step_end(self, trainer: T, result: StepResult) -> None:
        """After each step, skipped or not."""

    def on_eval_end(self, trainer: T, scores: dict[str, Any]) -> None:
        """After each evaluation that `train` runs. Later callbacks see a score that it adds."""

    def on_epoch_end(self, trainer: T, summary: dict[str, Any]) -> None:
        """After an epoch's last step and its evaluation."""

    def on_step_settled(self, trainer: T) -> None:
        """After all the hooks and evaluation that follow a step: the place to save state."""

    def on_log(self, trainer: T, name: str, value: float) -> None:
        """When a callback calls `trainer.log`, but for `on_step_end`, where the result gets it."""

    def on_image(self, trainer: T, name: str, pixels: np.ndarray) -> None:
        """When a callback calls `trainer.log_image`. `pixels` is uint8, (H, W, C)."""

    def on_train_end(self, trainer: T) -> None:
        """When training has finished, or `trainer.stop()` has ended it."""

    def on_interrupt(self, trainer: T) -> None:
        """In place of `on_train_end`, when a signal ends the process: see `catch_signals`."""

    def on_train_exit(self, trainer: T) -> None:
        """Last of all, after an error or a signal too: the place to close files."""


class CallbackList(Stateful, Generic[T]):
    """The callbacks of a call to `train`, and the saved states of those yet to be given."""

    def __init__(self, trainer: T, ranks: int) -> None:
        self.trainer, self._ranks = trainer, ranks
        self.callbacks: list[Hooks[T]] = []
        self._unclaimed: dict[str, Any] = {}

    def replace(self, callbacks: Any) -> None:
        given: list[Any] = list(callbacks) if isinstance(callbacks, Iterable) else [None]
        if not all(isinstance(callback, Hooks) for callback in given):
            raise TypeError(f"callbacks must be a list of truestep.Callback, got {callbacks!r}.")
        self.callbacks = given
        self.hand_out_states()

    def fire(self, hook: str, *args: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(self.trainer, *args)

    def may_add_scores(self) -> bool:
        """Whether a callback of the user's own gets the scores of an evaluation."""
        return self._has_users("on_eval_end")

    def may_read_outputs(self) -> bool:
        """Whether a callback of the user's own gets the result of a step."""
        return self._has_users("on_step_end")

    def _has_users(self, hook: str) -> bool:
        hooks = (getattr(getattr(callback, hook), "__module__", "") for callback in self.callbacks)
        ours = ("truestep.training.", "truestep.callbacks.")
        return not all((module or "").startswith(ours) for module in hooks)

    def hand_out_states(self) -> None:
        """Give each callback the state that was restored for it."""
        for name, callback in self._stateful():
            if name in self._unclaimed:
                callback.load_state_dict(self._unclaimed.pop(name))

    def _stateful(self) -> Iterator[tuple[str, Any]]:
        """Each by its class and its number among those of that class."""
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                seen[name] += 1
                yield f"{name} {seen[name]}", callback

    def shared_state(self) -> dict[str, Any]:
        states = {name: callback.state_dict() for name, callback in self._stateful()}
        self._latest = self._unclaimed | states
        return {"callbacks": self._latest}

    def rank_state(self) -> dict[str, Any]:
        """It follows `shared_state`, so that each callback is asked only once."""
        return {"own_callbacks": self._latest} if self._ranks > 1 else {}

    def restore(self, saved: SavedState) -> None:
        self._unclaimed = saved.own_table("callbacks")
