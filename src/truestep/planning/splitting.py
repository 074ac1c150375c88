"""How the work and memory of a traced pass divide when linear layers are split over ranks."""

import dataclasses

from torch import Tensor

from truestep.planning.job import Job
from truestep.planning.recording import Allocation
from truestep.planning.tracing import Trace


def split_parameters(job: Job, size: int) -> set[Tensor]:
    """Return the parameters that automatic tensor parallelism would split over `size` ranks."""
    split = set[Tensor]()
    for path, style in job.split_search.plan(size).items() if size > 1 else ():
        layer = job.network.get_submodule(path)
        split |= set(layer.parameters()) if style == "columns" else {layer.get_parameter("weight")}
    return split


@dataclasses.dataclass
class SplitPass:
    """The parts of a traced pass that tensor parallelism divides among the ranks.

    Attributes:
        slices: The allocations of which each rank holds only a slice.
        summed: The results of which each rank computes a partial sum, which is all-reduced.
        split_flops: The floating-point operations that the ranks divide among them.
        whole_flops: The floating-point operations that every rank repeats.
    """

    slices: set[Allocation] = dataclasses.field(default_factory=set)
    summed: list[Allocation] = dataclasses.field(default_factory=list)
    split_flops: int = 0
    whole_flops: int = 0


def follow_slices(trace: Trace, parameters: set[Tensor]) -> SplitPass:
    """Work out which tensors and operations of a trace are divided if `parameters` are split.

    The product of a split weight with a whole tensor is a slice, and with a slice it is a partial
    sum. That holds for column and row layers alike, forward and backward. Any other operation on a
    slice gives a slice.
    """
    found = SplitPass()
    slices = found.slices
    for operation in trace.operations:
        has_weight = any(each.weight in parameters for each in operation.inputs)
        has_slice = any(each in slices and each.weight is None for each in operation.inputs)
        if has_weight and has_slice and operation.flops:
            found.summed += operation.outputs
        elif has_weight or has_slice:
            slices.update(operation.outputs)
        if has_weight or has_slice:
            found.split_flops += operation.flops
        else:
            found.whole_flops += operation.flops
    return found
