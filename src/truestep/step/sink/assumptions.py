"""What a graph of a step takes to be constant, and a check that is cheap enough for every step."""

import itertools
from typing import Any

from truestep._support import private
from truestep.state.snapshot import Snapshot
from truestep.step.read_passes import ReadPasses
from truestep.step.step import Step


class Assumptions:
    """The layers with their modes and hooks, the user's state, and the trainer's own choices.

    Args:
        before: A snapshot of the user's state as it is now.
    """

    def __init__(self, step: Step, before: Snapshot) -> None:
        self._step, self._before = step, before
        modules = list(step.model.modules())
        self._parameters = list(step.model.parameters())
        self._attributes = list(map(vars, modules))
        self._tables = private.tables_of_layers_and_hooks(modules)
        self._values = self._read()

    def hold(self) -> bool:
        """Return whether all is as it was when this object was made."""
        return self._read() == self._values and not self._before.python_changes()

    def _read(self) -> Any:
        step, passes = self._step, self._step.passes
        tables = (*self._tables, *private.gradient_hook_tables(self._parameters))
        return (
            step.version,
            step.state.version,
            step.model.memory_format.is_in_use,
            passes.precision.is_native,
            isinstance(passes, ReadPasses) and passes.counts_first,
            list(itertools.chain.from_iterable(map(dict.values, filter(None, tables)))),
            list(map(dict.get, self._attributes, itertools.repeat("training"))),
            list(map(dict.get, self._attributes, itertools.repeat("forward"))),
        )
