"""Saves and restores which parameters and modules were frozen or unfrozen during a run."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from truestep._support.stateful import SavedState, Stateful
from truestep.model.modes import Modes

_Flags = dict[str, bool]


class Freezing(Stateful):
    """The saved state of each parameter's `requires_grad`, and of each module's train or eval mode.

    Only flags that differ from those at the run's first step are saved. The script sets the other
    flags, and may set them differently when it is run again.
    """

    def __init__(self, model: nn.Module, modes: Modes) -> None:
        self._model, self._modes = model, modes
        self._first: _Flags | None = None
        self._restored: _Flags = {}

    def _parts(self) -> dict[str, nn.Parameter | nn.Module]:
        return {**dict(self._model.named_modules()), **dict(self._model.named_parameters())}

    def _flags(self) -> _Flags:
        """Return by name whether each parameter requires a gradient, and each module will train."""
        held = self._modes.held()
        return {
            name: part not in held if isinstance(part, nn.Module) else part.requires_grad
            for name, part in self._parts().items()
        }

    def _set(self, flags: _Flags) -> None:
        for name, part in self._parts().items() if flags else ():
            if name in flags and isinstance(part, nn.Module):
                self._modes.set_held(part, not flags[name])
            elif name in flags:
                part.requires_grad_(flags[name])

    def before_step(self) -> None:
        """At the run's first step, record what is frozen, so that only later changes are saved.

        After a resume, each restored flag is known to have had the opposite value at that step.
        """
        if self._first is None:
            self._first = self._flags() | {name: not flag for name, flag in self._restored.items()}
            self._restored = {}

    @contextlib.contextmanager
    def kept_as_restored(self) -> Iterator[None]:
        """Undo any freezing or unfreezing in this block that overrides what a checkpoint restored.

        The block is `on_train_begin`, where a callback may freeze layers as for a new run, although
        the resumed run had already unfrozen them.
        """
        flags = self._flags() if self._restored else {}
        yield
        self._set({name: flags[name] for name in flags.keys() & self._restored.keys()})

    def shared_state(self) -> dict[str, Any]:
        first = self._first or {name: not flag for name, flag in self._restored.items()}
        changed = {name: f for name, f in self._flags().items() if f != first.get(name, f)}
        return {"training_flags": changed} if changed else {}

    def restore(self, saved: SavedState) -> None:
        self._restored = dict(saved.entries.get("training_flags", {}))
        if self._first is not None:
            self._first |= {name: not flag for name, flag in self._restored.items()}
        self._set(self._restored)


@contextlib.contextmanager
def frozen(parameters: Iterable[Tensor]) -> Iterator[None]:
    """Turn `requires_grad` off for the parameters inside a block, and back on afterwards."""
    trainable = [parameter for parameter in parameters if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
