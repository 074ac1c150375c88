"""The sink on a CPU: a step is traced up to its decision to skip, and compiled by Inductor.

The optimizer and the EMA then run their fused kernels as in any step. Compiling those too takes
three times as long and gains little, and it would fix the optimizer's options in the graph.

Compiled code rounds differently from eager code. For a resume to be exact, the rules below choose
between the two only by what a checkpoint holds.
"""

import functools
import hashlib
from collections import deque
from typing import Any

from truestep._support.attempts import Applied
from truestep._support.stateful import SavedState
from truestep._support.traces import Untraceable
from truestep.devices.randomness import GeneratorStates
from truestep.state.snapshot import Snapshot
from truestep.step.guard import StepOutput
from truestep.step.plan import StepPlan
from truestep.step.read_passes import ReadPasses
from truestep.step.sink import base
from truestep.step.sink.assumptions import Assumptions
from truestep.step.sink.traced import CompiledStep, TracedStep, UndoableStep
from truestep.step.step import Decision, Step

RECENT = 12
"""A batch shape is traced once `WARM_UP` of this many steps had it, which a last batch has not."""

MOST_NEW_TRACES = 3 * base.MOST_GRAPHS
"""After this many traces in a row that differ from the one before, the sink turns itself off."""

PATIENCE = 100
"""If this many steps pass before any batch shape is traced, a warning says so."""


def lacks_compiler() -> bool:
    from truestep._support import private_compiler

    return not private_compiler.has_cpp_compiler()


class CompilingSink(base.Sink):
    """Replaces a step's passes and its decision to skip by compiled code, for each batch shape.

    A trace is compiled only if it equals the previous trace of its shape. Otherwise Python has put
    something into it that changes, such as a loss's weight, and the traced step counts as an eager
    one. A step is traced again after a change to anything that a graph may have fixed.
    """

    def __init__(self, step: Step) -> None:
        super().__init__(step)
        self._compiled: dict[str, CompiledStep] = {}
        self._up_to_date: set[str] = set()
        self._rare_steps = 0
        self._start({})

    def _start(self, saved: dict[str, Any]) -> None:
        self._recent = deque(saved.get("recent", ()), RECENT)
        self._digests: dict[str, str] = dict(saved.get("digests", {}))
        """For each batch shape, a checksum of its last trace."""
        self._new_traces: int = saved.get("new_traces", 0)
        self._changes: int = saved.get("changes", 0)
        self._assumptions: Assumptions | None = None
        self._reason: str | None = saved.get("reason")
        """Why the sink is off."""
        self._restored = {*self._recent, *self._digests}
        """The shapes that have run before the checkpoint, and not since."""
        self._up_to_date.clear()

    def __call__(self, plan: StepPlan) -> StepOutput:
        if self._reason or not plan.passes:
            return self._step(plan)
        try:
            shape = _shape_of(plan)
        except Untraceable as error:
            self._give_up(str(error))
            return self._step(plan)
        output = self._step(plan, functools.partial(self._decide, shape))
        self._recent.append(shape)
        return output

    def _decide(self, shape: str, plan: StepPlan, before: Snapshot) -> Decision:
        self._follow_changes(before)
        if shape in self._up_to_date and self._compiled[shape].has_same_inputs():
            self._new_traces = 0
            return self._compiled[shape](plan)
        self._up_to_date.discard(shape)

        is_frequent = self._recent.count(shape) + 1 >= base.WARM_UP
        is_due = shape in self._digests or (is_frequent and len(self._digests) < base.MOST_GRAPHS)
        if is_due and not self._step.model.memory_format.needs_check:
            return self._trace(shape, plan, before)
        self._restored.discard(shape)
        self._rare_steps += 1
        if self._rare_steps == PATIENCE and not self._digests:
            base.say_why_not("the batches keep changing their shapes, numbers or texts")
        return self._step.decide(plan, before)

    def _follow_changes(self, before: Snapshot) -> None:
        if self._assumptions is not None and self._assumptions.hold():
            self._changes = 0
            return
        # A first step can't see what has changed, and takes a series of changes to go on.
        self._changes += self._assumptions is not None or self._changes > 0
        self._assumptions = Assumptions(self._step, before)
        self._up_to_date.clear()
        if self._changes > base.MOST_CHANGES:
            raise Untraceable(base.ALWAYS_CHANGED)

    def _trace(self, shape: str, plan: StepPlan, before: Snapshot) -> Decision:
        if self._new_traces >= MOST_NEW_TRACES:
            raise Untraceable("each of them runs other operators, or on other Python numbers")
        if names := self._step.state.unwatched:
            raise Untraceable(base.reads_unwatched(names[0]))
        if shape in self._restored:  # A process's first pass makes checks, and fills caches.
            UndoableStep(self._step, plan).undo()
            self._restored.remove(shape)
        traced = TracedStep(self._step, plan)
        if reason := _objection(traced, before):
            traced.undo()
            raise Untraceable(reason)
        if traced.digest != self._digests.get(shape):
            self._digests[shape], self._new_traces = traced.digest, self._new_traces + 1
            return traced.decision
        traced.undo()
        self._compiled[shape] = CompiledStep(traced, self._compiled.get(shape))
        self._up_to_date.add(shape)
        self._new_traces = 0
        return self._compiled[shape](plan)

    def remedy(self, error: Exception) -> Applied | None:
        if not isinstance(error, Untraceable) or self._reason:
            return None
        reader = self._step.passes
        if isinstance(reader, ReadPasses) and reader.has_compared and not reader.counts_first:
            reader.counts_first = True  # A graph can't have Python compare the counts.
            return Applied(lambda: None, functools.partial(setattr, reader, "counts_first", False))
        self._reason = reason = str(error)
        return Applied(
            functools.partial(self._give_up, reason),
            functools.partial(setattr, self, "_reason", None),
        )

    def _give_up(self, reason: str) -> None:
        self._reason = reason
        self._compiled.clear()
        self._up_to_date.clear()
        base.say_why_not(reason)

    def shared_state(self) -> dict[str, Any]:
        choices = {"recent": list(self._recent), "digests": dict(self._digests)}
        counts = {"new_traces": self._new_traces, "changes": self._changes}
        return {"sink": choices | counts | {"reason": self._reason}}

    def restore(self, saved: SavedState) -> None:
        self._start(saved.entries.get("sink", {}))
        if self._reason:
            self._give_up(self._reason)


def _objection(traced: TracedStep, before: Snapshot) -> str | None:
    """Return what the traced passes did that a replay would not, or None."""
    if GeneratorStates().on_host(torch_too=False) != traced.generators.on_host(torch_too=False):
        return base.DRAWS_ON_HOST
    names = before.python_changes()
    return base.changed_by_python(names[0]) if names else None


def _shape_of(plan: StepPlan) -> str:
    """Return a checksum of all that a graph has fixed of a step's batches."""
    return hashlib.blake2b(repr(base.outline(plan)).encode(), digest_size=8).hexdigest()
