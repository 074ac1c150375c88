"""The points at which a trainer calls user code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from truestep.step.result import StepResult
    from truestep.training.trainer import Trainer


class Callback:
    """Override the hooks you need. They run on every rank, in the order the callbacks were given.

    A callback whose state affects later steps also defines `state_dict()` and
    `load_state_dict(state)`; checkpoints then hold it. The state may nest dicts, lists, tuples,
    sets, numbers, text, tensors and NumPy arrays. It is loaded before `on_train_begin`.
    """

    def on_train_setup(self, trainer: Trainer) -> None:
        """Before any `on_train_begin`: the place to restore the trainer's state."""

    def on_train_begin(self, trainer: Trainer) -> None:
        """Before the first step. `trainer.global_step` is above 0 in a resumed run."""

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        """After each step, skipped or not."""

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        """After each evaluation that `train` runs."""

    def on_epoch_end(self, trainer: Trainer, summary: dict[str, Any]) -> None:
        """After an epoch's last step and its evaluation."""

    def on_step_settled(self, trainer: Trainer) -> None:
        """After all the hooks and evaluation that follow a step: the place to save state."""

    def on_train_end(self, trainer: Trainer) -> None:
        """When training has finished, or `trainer.stop()` has ended it."""

    def on_interrupt(self, trainer: Trainer) -> None:
        """In place of `on_train_end`, when a signal that `Checkpoint` caught ends the process."""

    def on_train_exit(self, trainer: Trainer) -> None:
        """Last of all, after an error or a signal too: the place to close files."""
