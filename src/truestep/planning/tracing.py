"""Tracing one forward and backward pass of a job, as the step would run it, on fake tensors."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support.floats import HALVES
from truestep._support.loading import without_garbage_collection
from truestep._support.private_fake_tensors import FakeTensors
from truestep._support.stand_ins import stand_ins
from truestep._support.tensors import detached
from truestep._support.tree import map_held_tensors
from truestep.devices.randomness import Seeds, preserved
from truestep.errors import InputError
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.custom import WholeStep
from truestep.model.recomputation import Recomputed
from truestep.optim.update import held_parameters
from truestep.planning.job import Job
from truestep.planning.recording import Allocation, Operation, Recorder
from truestep.training.phases import CheckedPhase


@dataclasses.dataclass(eq=False)
class Trace:
    """The operations and allocations of one forward and backward pass, traced on fake tensors.

    The pass runs the job's batch in one process. The trace refers to the network's real parameters,
    and not to their fake stand-ins.

    Attributes:
        backward_start: The index of the first operation of the backward pass.
        gradient_times: For each parameter that got a gradient, the number of operations that had
            run when the gradient was complete.
        batch_bytes: The size of the batch itself.
        guesses: How many times the code read a fake tensor's values, as `.item()` does, and was
            given a made-up constant.
    """

    allocations: list[Allocation]
    operations: list[Operation]
    backward_start: int
    gradient_times: dict[Tensor, int]
    batch_bytes: int
    guesses: int

    def used_only_in_half(self) -> set[Tensor]:
        """Return the parameters that the pass reads only to cast them to half precision."""
        cast, other = set[Tensor](), set[Tensor]()
        for inputs, outputs, _ in self.operations:
            is_cast = any(each.weight is not None and each.dtype in HALVES for each in outputs)
            read = (each.weight for each in inputs if each.weight is not None and each.born is None)
            (cast if is_cast else other).update(read)
        return cast - other


def trace_pass(job: Job, phase: CheckedPhase, recompute: Recomputed) -> Trace:
    """Run a forward and backward pass on fake tensors, and record its operations and memory.

    The network is left unchanged. `phase` is the loss to run, with the optimizers that it trains.
    `recompute` is a value of the option `activation_checkpointing`. Code that reads a tensor's
    values gets ones, or zeros if that fails. If both fail, this raises `InputError`.
    """
    runner, errors = job.runner(), []
    recomputation = job.recomputation(recompute)
    # A mask of ones selects everything, which takes the most memory. Zeros pass a check for NaN.
    for guess in (1, 0):
        fakes = FakeTensors(guess)
        try:
            with _isolated(job, fakes), job.device.kernels(), recomputation.applied():
                return _record(job, runner, phase, fakes)
        except InputError:
            raise
        except Exception as error:
            errors.append(error)
        if not fakes.guesses:
            break
    raise InputError(
        f"The planner runs one pass on tensors without values, and that raised {errors[0]!r}. If "
        "the same batch trains, the pass needs its values: choose a strategy yourself."
    ) from errors[0]


@contextlib.contextmanager
def _isolated(job: Job, fakes: FakeTensors) -> Iterator[None]:
    """Swap the job's parameters and buffers for fake tensors, in train mode, within the context.

    The modules and the random generators are restored afterwards.
    """
    with (
        without_garbage_collection(),
        fakes,
        stand_ins(job.modules.modules(), fakes.stand_in),
        preserved(),
        torch.enable_grad(),
        warnings.catch_warnings(action="ignore"),
    ):
        Seeds("plan").apply(0)
        job.enter_training()
        yield


def _record(job: Job, runner: NetworkWithLoss, phase: CheckedPhase, fakes: FakeTensors) -> Trace:
    recorder = Recorder(fakes)
    trained = {p for optimizer in phase.optimizers for p in held_parameters(optimizer)}
    originals: dict[Any, Tensor] = dict(zip(job.modules.parameters(), job.parameters, strict=True))
    for stand_in, parameter in originals.items():
        recorder.allocation_of(stand_in).weight = parameter
        if phase.name is not None and parameter not in trained:
            stand_in.requires_grad_(False)
        if stand_in.requires_grad:
            stand_in.register_post_accumulate_grad_hook(recorder.take_gradient)

    def received(tensor: Tensor) -> Tensor:
        stand_in = fakes.stand_in(tensor)
        recorder.allocation_of(stand_in).grows_with_batch = True
        return stand_in

    batch = map_held_tensors(received, job.batch)
    batch_bytes = sum(each.nbytes for each in recorder.allocations if each.grows_with_batch)
    with recorder:
        loss, outputs = _forward(job, runner, phase, batch, recorder)
        backward_start = len(recorder.operations)
        job.precision.backward(loss)
    recorder.stop()
    del outputs  # The step's result holds them until here.

    for allocation in recorder.allocations:
        allocation.gradient_of = originals.get(allocation.gradient_of)
    times = {originals[stand_in]: time for stand_in, time in recorder.gradient_times.items()}
    return Trace(
        recorder.allocations, recorder.operations, backward_start, times, batch_bytes, fakes.guesses
    )


def _forward(
    job: Job, runner: NetworkWithLoss, phase: CheckedPhase, batch: Any, recorder: Recorder
) -> tuple[Tensor, Any]:
    """Run the forward pass of `phase`'s loss, and return the summed loss and detached outputs.

    The outputs are returned because a real step keeps them in memory during the backward pass.
    """
    objective = phase.objective
    if isinstance(objective, WholeStep):
        rows, batches = objective.forward(runner, batch), -(-job.samples // job.batch_size)
        with recorder.growing_only(None):  # Its loss sees the rows of the whole step.
            result = objective.score(runner, [torch.cat([t] * batches) for t in rows], None)
    else:
        result = objective.training_pass(runner, batch, keep_outputs=True)
    first, *others = result.terms.values()
    return sum(others, first), detached(result.outputs)
