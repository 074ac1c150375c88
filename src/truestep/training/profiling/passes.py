"""A base for what watches the forward and backward passes that a run's steps really make."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

from truestep._support.private_profiling import is_tracing
from truestep.model.objectives.base import BaseObjective
from truestep.step.runner import StepRunner
from truestep.step.weighing import WeighedStep
from truestep.training.profiling.methods import wrapped


class PassWatcher:
    """Enters `_watching` around each objective's passes of a step, until it is closed.

    It does not do so for an evaluation, nor while the sink traces, captures or replays the step.

    Attributes:
        weighed: The batches of the running step with each rank's counts, or None between steps.
    """

    def __init__(self, runner: StepRunner) -> None:
        self._runner, self._ranks = runner, runner.engine.ranks
        self._exits = contextlib.ExitStack()
        self._is_inside = False
        self.weighed: WeighedStep | None = None
        self._wrap(runner, "weigh", self._weigh)
        self._wrap(runner.guard, "begin_hooks", self._begin_hooks)
        objectives = {id(step.passes.objective): step.passes.objective for step in runner.steps}
        for each in objectives.values():
            self._wrap(each, "around_passes", functools.partial(self._around_passes, each))

    def close(self) -> None:
        """Take all wrappers off the trainer's objects."""
        self._exits.close()
        self.weighed = None

    def _watching(self, objective: BaseObjective) -> contextlib.AbstractContextManager[Any]:
        """Return the context for one attempt at an objective's passes."""
        raise NotImplementedError

    def _begin_step(self) -> None:
        """Called before a step counts its batches' items."""

    def _end_step(self) -> None:
        """Called between a step's update and its hooks."""

    def _wrap(self, owner: Any, name: str, wrapper: Any) -> None:
        self._exits.enter_context(wrapped(owner, name, wrapper))

    def _weigh(self, weigh: Any, /, *args: Any, **kwargs: Any) -> WeighedStep:
        self._begin_step()
        self.weighed = weighed = weigh(*args, **kwargs)
        return weighed

    def _begin_hooks(self, begin_hooks: Any) -> None:
        self._end_step()
        self.weighed = None
        begin_hooks()

    @contextlib.contextmanager
    def _around_passes(self, objective: BaseObjective, around_passes: Any) -> Iterator[None]:
        is_recorded = is_tracing() or self._ranks.device.is_capturing()
        # An objective may enter its context again, and in an evaluation.
        if self.weighed is None or self._is_inside or is_recorded:
            with around_passes():
                yield
            return
        self._is_inside = True
        try:
            with self._watching(objective), around_passes():
                yield
        finally:
            self._is_inside = False
