"""`sink=True`: the whole step captured as a CUDA graph, and replayed with one call."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from truestep._support import private
from truestep._support.tree import leaves_in, map_held_tensors, map_leaves, map_tensors, tensors_in
from truestep.devices.base import Graph
from truestep.devices.randomness import GeneratorStates, preserved
from truestep.step.guard import StepOutput
from truestep.step.plan import StepItems, StepPlan
from truestep.step.read_passes import ReadPasses
from truestep.step.step import Step
from truestep.step.whole_step import WholeStepPasses

logger = logging.getLogger("truestep")

Run = Callable[[StepPlan], StepOutput]

WARM_UP = 3
"""How many eager steps a batch shape gets before capture. They create the optimizers' state."""

MOST_GRAPHS = 4
"""The most graphs, each of which keeps a whole step's memory. Further shapes run eagerly."""


def with_sink(steps: Sequence[Step]) -> Sequence[Run]:
    """Wrap each step in a `Sink`, which replays it as a CUDA graph.

    Without a GPU, or with several ranks, this logs a warning and returns the steps as they are.
    """
    ranks = steps[0].engine.ranks
    if ranks.device.record_graph is None:
        _say_why_not("CUDA graphs need a GPU")
    elif ranks.is_reproducible:
        _say_why_not("reproducible=True seeds each batch on the host")
    elif ranks.size > 1:
        _say_why_not("the ranks exchange their counts on the host before each step")
    else:
        return [Sink(step, ranks.device.record_graph) for step in steps]
    return steps


def _say_why_not(reason: str) -> None:
    logger.warning("sink=True: steps run eagerly, because %s.", reason)


@dataclasses.dataclass
class _Capture:
    """A graph, and the tensors from which it reads a step's batches and counts."""

    graph: Graph
    inputs: list[Tensor]


class Sink:
    """Captures a `Step` as a CUDA graph for each batch shape, and replays it in place of the step.

    The graphs are captured again after a change to what they have fixed, such as an optimizer's
    options or a module's mode. A step that can't be captured runs eagerly, with a warning.

    Dropout works as in eager mode, since a replay reads the seed that was set for this step.
    Rates, the loss scale and counters are tensors, so a replay reads their current values.
    """

    def __init__(self, step: Step, record: Callable[[Callable[[], Any]], Graph]) -> None:
        self._step, self._record = step, record
        self._constants: Any = None
        self._eager_runs: dict[Any, int] = {}
        self._captures: dict[Any, _Capture] = {}
        self._given_up = False

    def __call__(self, plan: StepPlan) -> StepOutput:
        if self._given_up or not plan.passes:
            return self._step(plan)
        if (constants := self._read_constants()) != self._constants:
            self._constants = constants
            self._eager_runs.clear()
            self._captures.clear()

        inputs = self._with_tensor_counts(plan)
        leaves = leaves_in(inputs)
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            self._give_up("a batch holds an object other than tensors, numbers and text")
            return self._step(plan)
        shape = repr(map_leaves(_signature, inputs))
        capture = self._captures.get(shape)
        if capture is None:
            if len(self._captures) == MOST_GRAPHS or self._count(shape) <= WARM_UP:
                return self._watched(plan)
            capture = self._capture(inputs)
            if capture is None:
                return self._step(plan)
            self._captures[shape] = capture
        private.foreach_copy_(capture.inputs, tensors_in(leaves))
        # The next replay overwrites the graph's own results.
        return map_held_tensors(Tensor.clone, capture.graph.replay())

    def _count(self, shape: Any) -> int:
        if len(self._eager_runs) > 1000:
            self._eager_runs.clear()
        self._eager_runs[shape] = self._eager_runs.get(shape, 0) + 1
        return self._eager_runs[shape]

    def _with_tensor_counts(self, plan: StepPlan) -> StepPlan:
        """Return the plan with its counts as tensors, so that a replay can be given new ones."""
        zero = self._step.passes.zero

        def tensor(count: Tensor | float) -> Tensor:
            if isinstance(count, Tensor):
                return count.to(zero.dtype)
            return zero.new_full((), count)

        passes = [
            each._replace(
                shares=[share if share is None else tensor(share) for share in each.shares],
                counts=list(map(tensor, each.counts)),
            )
            for each in plan.passes
        ]
        # The other fields are read only by optimizers that decide on the host.
        items = [StepItems(tensor(each.total), 1.0, 1.0, 1.0) for each in plan.items]
        return dataclasses.replace(plan, passes=passes, items=items)

    def _read_constants(self) -> Any:
        step = self._step
        groups = [group for o in step.update.optimizers for group in o.param_groups]
        return (
            step.version,
            [id(optimizer.state) for optimizer in step.update.optimizers],
            [module.training for module in step.model.modules()],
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
            self._give_up("the network draws random numbers on the host")
        elif names := self._step.state.changes.made_by_python():
            self._give_up(f"{names[0]} is changed by Python code, which a replay does not run")
        return result

    def _capture(self, inputs: StepPlan) -> _Capture | None:
        plan = map_tensors(Tensor.clone, inputs)
        try:
            with preserved(self._step.engine.ranks.device):
                graph = self._record(lambda: self._step(plan))
        except RuntimeError as error:
            self._give_up(f"it can't be captured ({str(error).strip().splitlines()[0]})")
            return None
        return _Capture(graph, tensors_in(plan))

    def _give_up(self, reason: str) -> None:
        self._given_up = True
        self._captures.clear()
        _say_why_not(reason)


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf
