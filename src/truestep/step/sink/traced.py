"""One trace of a step's passes and decision, and the compiled code that repeats it."""

import dataclasses
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.compiling import first_line
from truestep._support.status_line import ticking
from truestep._support.traces import Trace, Undoable, Untraceable
from truestep._support.tree import held_tensors_in, map_held_tensors, map_tensors, tensors_in
from truestep.devices.randomness import GeneratorStates
from truestep.optim.gradients import Gradients
from truestep.step.guard import StepOutput
from truestep.step.plan import StepPlan
from truestep.step.sink import base
from truestep.step.step import Decision, Step


class UndoableStep:
    """Runs a step's passes and its decision to skip, on copies of its batches, to be undone.

    Attributes:
        generators: The random generators' states from before the passes.
    """

    def __init__(self, step: Step, plan: StepPlan) -> None:
        self.step, self.generators, self._writes = step, GeneratorStates(), Undoable()
        # A tensor that is in the batch twice must be two inputs, and a retry needs it unchanged.
        passes = [each._replace(batch=map_tensors(_copy, each.batch)) for each in plan.passes]
        # Whether a callback reads the outputs must not change the graph, or with it the bits.
        plan = dataclasses.replace(plan, passes=passes, keeps_outputs=True)
        try:
            with self._writes:
                self.decision = self._decide(plan)
        except BaseException:
            self._writes.undo()
            raise

    def _decide(self, plan: StepPlan) -> Decision:
        # The passes may go back to this snapshot, so a graph must take it anew each time.
        return self.step.decide(plan, self.step.state.before_passes())

    def undo(self) -> None:
        """Undo what the passes, or a run of their graph, did to tensors and random generators."""
        self._writes.undo()
        self.generators.restore()
        self.step.drop_gradients()


class TracedStep(UndoableStep):
    """Also records the passes and the decision as a graph.

    Attributes:
        graph: Takes the batches' tensors, the counts and then `held`. It returns `outputs`.
        given: The batches' tensors and the counts that the step ran on.
        held: The tensors that the graph reads from elsewhere: weights, buffers and so on.
        results: The step's figures, the gradients' divisor, and the other scalars of `decision`.
        outputs: The gradients, the tensors in `results`, and those in the network's outputs.
    """

    def __init__(self, step: Step, plan: StepPlan) -> None:
        self._trace = Trace()
        super().__init__(step, plan)
        (figures, _, outputs), gradients, *others = self.decision
        self.results: list[Any] = [figures, gradients.divisor, *others]
        self.outputs = [*gradients.tensors, *tensors_in(self.results), *held_tensors_in(outputs)]
        self.graph, inputs = self._trace.finish(self.outputs)
        self.held, self.digest = inputs[len(self.given) :], self._trace.digest()

    def _decide(self, plan: StepPlan) -> Decision:
        self.given = _inputs_of(plan)
        versions = private.versions(self.given)
        with self._trace.recording(self.given):
            counts = iter(self.given[-1].unbind())
            decision = super()._decide(base.with_counts(plan, lambda _: next(counts)))
        if private.versions(self.given) != versions:
            raise Untraceable("the network writes to its batch")
        return decision

    def require_repeatable(self) -> None:
        """Raise unless the graph, run without the compiler, gives what the passes gave.

        It does not if they write to memory without an operator, as an extension in C may.
        """
        try:
            with torch.no_grad(), torch.autocast("cpu", enabled=False):
                again = self.graph(*self.given, *self.held)
        except RuntimeError as error:
            raise Untraceable(f"its recorded operators fail ({first_line(error)})") from error
        finally:
            self.undo()
        for first, second in zip(self.outputs, again, strict=True):
            if not torch.allclose(first, second, rtol=1e-4, atol=1e-12, equal_nan=True):
                raise Untraceable("its recorded operators don't give its results")


class CompiledStep:
    """A `TracedStep` as compiled code, which is called in place of `Step.decide`.

    Args:
        earlier: An earlier one, whose code is used if the graphs are the same.
    """

    def __init__(self, traced: TracedStep, earlier: "CompiledStep | None") -> None:
        from truestep._support import private_compiler

        self._step, self._held, self._results = traced.step, traced.held, traced.results
        self._parameters = traced.decision.gradients.parameters
        self._output = traced.decision.output
        self._strides = list(map(Tensor.stride, traced.given))
        self._source = traced.graph.code, traced.digest
        self.has_same_inputs = private_compiler.layout_check(self._held)
        self._run: Callable[..., Sequence[Tensor]]
        if earlier is not None and earlier._source == self._source:
            self._run = earlier._run
            return
        traced.require_repeatable()
        began, size = time.monotonic(), len(traced.graph.graph.nodes)
        base.logger.info("sink=True: compiling the step's %d operators.", size)
        try:
            with self._step.guard.interruptible(), ticking(f"Compiling {size} operators"):
                self._run = private_compiler.compiled(traced.graph, [*traced.given, *self._held])
        except Exception as error:
            raise Untraceable(f"it can't be compiled ({first_line(error)})") from error
        base.logger.info("sink=True: the step was compiled in %.0f s.", time.monotonic() - began)

    def __call__(self, plan: StepPlan) -> Decision:
        step, given = self._step, _inputs_of(plan)
        if list(map(Tensor.stride, given)) != self._strides:  # The batch is a slice, say.
            given = list(map(_copy, given))
        step.drop_gradients()
        try:
            with torch.no_grad():
                flat = self._run(*given, *self._held)
        except RuntimeError as error:  # Eager code will give the clearer error.
            raise Untraceable(f"the compiled code failed ({first_line(error)})") from error
        for parameter, gradient in zip(self._parameters, flat, strict=False):
            parameter.grad = gradient
        outputs = iter(flat[len(self._parameters) :])
        figures, divisor, *others = [
            next(outputs) if isinstance(each, Tensor) else each for each in self._results
        ]
        of_network = map_held_tensors(lambda _: next(outputs), self._output.outputs)
        gradients = Gradients(step.update.parameters(), divisor, figures.device)
        return Decision(StepOutput(figures, self._output.names, of_network), gradients, *others)


def _inputs_of(plan: StepPlan) -> list[Tensor]:
    """Return the tensors in the plan's batches, and one tensor with its shares and counts."""
    batches = tensors_in([each.batch for each in plan.passes])
    return [*batches, torch.tensor(base.counts_in(plan), dtype=torch.float64)]


def _copy(tensor: Tensor) -> Tensor:
    if tensor.requires_grad:
        raise Untraceable("a batch needs a gradient")
    return tensor.clone()
