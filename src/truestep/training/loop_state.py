"""The state that the user's loop advances between its calls of `Trainer.step`."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from truestep._support.stateful import SavedState, Stateful
from truestep.checkpoint.rank_state import digest_of
from truestep.devices import Device
from truestep.devices.randomness import GeneratorStates, Seeds
from truestep.state.saved import SavedUserState


class LoopState(Stateful):
    """The global random generators and the user's state, as they were when the last step ended.

    The loop may take its batches from either, and a resumed loop reads the next step's batches
    again. So a checkpoint that is made later, as after an evaluation, must hold the earlier values.
    An evaluation that is written below `step` is taken for the end of that step.

    Attributes:
        generators: The number of the loop's last step, and the generators' states at that step.
        most_evals: The largest number of evaluations that the loop has run between two steps.
    """

    def __init__(self, saved: SavedUserState, device: Device) -> None:
        self._saved, self._device = saved, device
        self.generators: tuple[int, GeneratorStates] | None = None
        self.most_evals = 0
        self._values: dict[str, Any] = {}
        self._restored_step: int | None = None

    def copy_user_state(self) -> None:
        """Copy the user's state, before the loop goes on to change it."""
        self._values = self._saved.copy_values()

    def drop_user_state(self) -> None:
        """Drop the copy, so that a save has the present values."""
        self._values = {}

    @contextlib.contextmanager
    def as_after_step(self) -> Iterator[None]:
        """Save the copy of the user's state in the block, in place of what the loop has made of it.

        What the block changes is added to the copy, since a resume doesn't repeat a hook's work.
        """
        copies, before = self._values, self._saved.copy_values()

        def rewind(name: str, now: Any) -> Any:
            is_copied = name in copies and name in before
            return _merged(copies[name], before[name], now) if is_copied else now

        try:
            self._saved.rewind = rewind
            yield
        finally:
            self._saved.rewind = None
        self._values = {name: rewind(name, now) for name, now in self._saved.copy_values().items()}

    def shared_state(self) -> dict[str, Any]:
        return {"loop_evals": self.most_evals} if self.most_evals else {}

    def rank_state(self) -> dict[str, Any]:
        if self.generators is None:
            return {}
        step, states = self.generators
        return {"loop_generators": {"step": step, **states.as_values()}}

    def restore(self, saved: SavedState) -> None:
        values, self._restored_step = saved.entries.get("loop_generators"), saved.steps
        self.generators, self.most_evals = None, saved.entries.get("loop_evals", 0)
        if values and values["step"] == saved.steps:
            self.generators = saved.steps, GeneratorStates.from_values(values, self._device)

    def resume(self, step: int) -> None:
        """Give the global generators their saved states, if the run has just resumed at `step`.

        If the checkpoint has none for this rank, they are reseeded, so as not to repeat the draws
        of the run's first steps.
        """
        is_restored, self._restored_step = self._restored_step == step, None
        if is_restored and self.generators:
            self.generators[1].restore()
        elif is_restored and step:
            # The ranks have changed, or `train` saved the state. Don't repeat the first draws.
            Seeds(int(torch.randint(2**62, ())), "loop", step).apply(0, self._device)


def _merged(base: Any, before: Any, after: Any) -> Any:
    """Return `base` with the changes from `before` to `after`. Dicts are merged key by key."""
    if digest_of(before) == digest_of(after):
        return base
    if not all(isinstance(each, dict) for each in (base, before, after)):
        return after
    both = base.keys() & before.keys()
    return {k: _merged(base[k], before[k], v) if k in both else v for k, v in after.items()}
