"""The sink on a GPU: the whole step captured as a CUDA graph, and replayed with one call."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from truestep._support import private
from truestep._support.compiling import first_line
from truestep._support.traces import Untraceable
from truestep._support.tree import map_held_tensors, map_tensors, tensors_in
from truestep.counting.parts import Weight
from truestep.devices.base import Graph
from truestep.devices.randomness import GeneratorStates, preserved
from truestep.step.guard import StepOutput
from truestep.step.plan import StepPlan
from truestep.step.read_passes import ReadPasses
from truestep.step.sink import base
from truestep.step.sink.assumptions import Assumptions
from truestep.step.step import Step
from truestep.step.whole_step import WholeStepPasses


@dataclasses.dataclass
class _Capture:
    """A graph, and the tensors from which it reads a step's batches and counts."""

    graph: Graph
    inputs: list[Tensor]


class GraphSink(base.Sink):
    """Captures a `Step` as a CUDA graph for each batch shape, and replays it in place of the step.

    The graphs are captured again after a change to what they have fixed, such as a layer, a hook
    or an optimizer's options. A step that can't be captured runs eagerly, with a warning.

    Dropout works as in eager mode, since a replay reads the seed that was set for this step.
    Rates, the loss scale and counters are tensors, so a replay reads their current values.
    """

    def __init__(self, step: Step, record: Callable[[Callable[[], Any]], Graph]) -> None:
        super().__init__(step)
        self._record = record
        self._assumptions: Assumptions | None = None
        self._of_optimizers: Any = None
        self._changes = 0
        self._eager_runs: dict[Any, int] = {}
        self._captures: dict[Any, _Capture] = {}
        self._given_up = False

    def __call__(self, plan: StepPlan) -> StepOutput:
        if self._given_up or not plan.passes:
            return self._step(plan)
        try:
            self._follow_changes()
            shape = repr((base.outline(plan), plan.keeps_outputs))
        except Untraceable as error:
            self._give_up(str(error))
            return self._step(plan)
        has_graphs = bool(self._captures)
        output = self._run(shape, plan)
        if not has_graphs:  # What the passes have changed up to here is in any graph to come.
            self._assumptions = Assumptions(self._step, self._step.state.snapshot())
            self._of_optimizers = self._read_optimizers()
        return output

    def _follow_changes(self) -> None:
        """Drop the graphs and warm up again, if anything that they have fixed has changed."""
        is_same = self._assumptions is not None and self._assumptions.hold()
        if is_same and self._read_optimizers() == self._of_optimizers:
            self._changes = 0
            return
        self._changes += 1
        self._eager_runs.clear()
        self._captures.clear()
        if self._changes > base.MOST_CHANGES:
            raise Untraceable(base.ALWAYS_CHANGED)

    def _run(self, shape: str, plan: StepPlan) -> StepOutput:
        inputs = base.with_counts(plan, self._as_tensor)
        capture = self._captures.get(shape)
        if capture is None:
            if len(self._captures) == base.MOST_GRAPHS or self._count(shape) <= base.WARM_UP:
                return self._watched(plan)
            capture = self._capture(inputs)
            if capture is None:
                return self._step(plan)
            self._captures[shape] = capture
        private.foreach_copy_(capture.inputs, tensors_in(inputs))
        # The next replay overwrites the graph's own results.
        return map_held_tensors(Tensor.clone, capture.graph.replay())

    def _count(self, shape: Any) -> int:
        if len(self._eager_runs) > 1000:
            self._eager_runs.clear()
        self._eager_runs[shape] = self._eager_runs.get(shape, 0) + 1
        return self._eager_runs[shape]

    def _as_tensor(self, count: Weight) -> Tensor:
        zero = self._step.passes.zero
        return count.to(zero.dtype) if isinstance(count, Tensor) else zero.new_full((), count)

    def _read_optimizers(self) -> Any:
        optimizers = self._step.update.optimizers
        groups = [group for optimizer in optimizers for group in optimizer.param_groups]
        return (
            [id(optimizer.state) for optimizer in optimizers],
            [p.data_ptr() for group in groups for p in group["params"]],
            [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in groups],
        )

    def _watched(self, plan: StepPlan) -> StepOutput:
        """Run the step eagerly, and give up on graphs if it does work that a replay would omit."""
        device = self._step.engine.ranks.device
        before = GeneratorStates(device).on_host(torch_too=not device.is_host)
        # The capture will run on copies too, and nothing may be compiled anew during it.
        passes = map_tensors(Tensor.clone, plan.passes)
        result = self._step(dataclasses.replace(plan, passes=passes))
        if isinstance(reader := self._step.passes, ReadPasses) and reader.has_compared:
            reader.counts_first = True  # A graph can't wait for the host to compare counts.
        if self._step.needs_host:
            self._give_up("the optimizer or the scheduler decides on the host")
        elif len(plan.passes) > 1 and isinstance(self._step.passes, WholeStepPasses):
            self._give_up("WholeStep sets the generators back between its passes")
        elif GeneratorStates(device).on_host(torch_too=not device.is_host) != before:
            self._give_up(base.DRAWS_ON_HOST)
        elif names := self._step.state.changes.made_by_python():
            self._give_up(base.changed_by_python(names[0]))
        elif names := self._step.state.unwatched:
            self._give_up(base.reads_unwatched(names[0]))
        return result

    def _capture(self, inputs: StepPlan) -> _Capture | None:
        plan = map_tensors(Tensor.clone, inputs)
        try:
            with preserved(self._step.engine.ranks.device):
                graph = self._record(lambda: self._step(plan))
        except RuntimeError as error:
            self._give_up(f"it can't be captured ({first_line(error)})")
            return None
        return _Capture(graph, tensors_in(plan))

    def _give_up(self, reason: str) -> None:
        self._given_up = True
        self._captures.clear()
        base.say_why_not(reason)
