"""Tells a timeline which part of a step is running, from wrappers around the trainer's methods."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from truestep._support.private_profiling import call_after_last_node, next_node_number
from truestep.model.objectives.base import BaseObjective
from truestep.training.own_loop import OwnLoop
from truestep.training.profiling.layers import LayerTimer
from truestep.training.profiling.passes import PassWatcher
from truestep.training.profiling.timeline import Timeline
from truestep.training.run import Run

Context = Callable[[], contextlib.AbstractContextManager[Any]]


class PartTimer(PassWatcher):
    """Moves a timeline through the parts of each step, so that every moment is in one of them.

    The trainer's own work before the passes counts as "forward", and after them as "update". Under
    `running`, all that the user's loop does between two steps counts as "data".

    Args:
        untraced: Returns the context to put around an evaluation, which is no part of a step.

    Attributes:
        replayed_steps: How many timed steps ran no pass, since the sink replayed them as a graph.
        operators: How many differentiable operators the timed forward passes have run.
    """

    def __init__(self, run: Run, timeline: Timeline, untraced: Context) -> None:
        super().__init__(runner := run.runner)
        self._timeline, self._untraced = timeline, untraced
        self.layers = LayerTimer(runner.model, timeline)
        self.replayed_steps, self.operators, self._has_run_passes = 0, 0, False
        self._wrap(run.evaluator, "score_all", self._evaluate)
        self._wrap(runner.steps[0].passes.precision, "backward", self._backward)
        self._count_as("reduce", self._ranks, "exchange_status")
        for step in runner.steps:
            self._count_as("reduce", step.passes.names, "agreed")
            self._wrap(step.update, "writes", self._begin_update)
            self._wrap(step.update, "writes", self._update)
        for engine in {id(step.engine): step.engine for step in runner.steps}.values():
            self._count_as("reduce", engine, "end_passes", "share_state", "reduce", "after_update")
        if isinstance(run, OwnLoop):
            self._wrap(run, "step", self._own_step)
            self._count_as("hooks", run, "report")
        else:
            self._count_as("data", run.signals, "wait_for")

    def _count_as(self, part: str, owner: Any, *methods: str) -> None:
        for name in methods:
            self._wrap(owner, name, functools.partial(self._inside, part))

    def _inside(self, part: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._timeline.inside(part):
            return method(*args, **kwargs)

    def _own_step(self, step: Any, prepare: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._timeline.enter("hooks")
        try:
            return step(functools.partial(self._inside, "data", prepare), *args, **kwargs)
        finally:
            self._timeline.enter("data")

    def _evaluate(self, score_all: Any, /, *args: Any, **kwargs: Any) -> Any:
        with self._timeline.inside(None), self._untraced():
            return score_all(*args, **kwargs)

    def _begin_update(self, writes: Any, /, *args: Any) -> Any:
        """Enter "update" after passes that were compiled by the sink, and so were not watched."""
        if self._timeline.part == "forward" and not self._ranks.device.is_capturing():
            self._timeline.enter("update")
        return writes(*args)

    def _begin_step(self) -> None:
        self._has_run_passes = False
        self._timeline.enter("forward")

    @contextlib.contextmanager
    def _watching(self, objective: BaseObjective) -> Iterator[None]:
        self._has_run_passes = True
        if self._timeline.part is None:
            yield
            return
        self._timeline.enter("forward")
        before = next_node_number()
        with self.layers.forward():
            yield
        self.operators += next_node_number() - before
        self._timeline.enter("update")

    def _backward(self, backward: Any, loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
        with contextlib.ExitStack() as exits:
            if self._is_inside and self._timeline.part:
                exits.enter_context(self._timeline.inside("backward"))
                exits.enter_context(self.layers.backward(loss))
                if self._ranks.size > 1 and loss.grad_fn is not None:
                    exits.enter_context(loss.grad_fn.register_prehook(self._await_reduction))
            backward(loss, *args, **kwargs)

    def _await_reduction(self, gradients: Any) -> None:
        """Count as "reduce" the end of this backward pass, where it waits for its collectives."""
        call_after_last_node(functools.partial(self._timeline.mark, "reduce", None))

    def _update(self, writes: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Begin the update here if a graph has run the passes, but leaves the optimizers out."""
        self._timeline.enter("update")
        return writes(*args, **kwargs)

    def _end_step(self) -> None:
        self.replayed_steps += bool(self._timeline.part) and not self._has_run_passes
        self._timeline.enter("hooks")
