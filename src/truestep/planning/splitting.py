"""What becomes of a traced pass when some linear layers are split over ranks."""

import dataclasses

from torch import Tensor

from truestep.planning.job import Job
from truestep.planning.recording import Allocation
from truestep.planning.tracing import Trace


def split_parameters(job: Job, size: int) -> set[Tensor]:
    """Return the parameters of which each of `size` ranks would hold a slice."""
    split = set[Tensor]()
    for path, style in job.split_search.plan(size).items() if size > 1 else ():
        layer = job.network.get_submodule(path)
        split |= set(layer.parameters()) if style == "columns" else {layer.get_parameter("weight")}
    return split


@dataclasses.dataclass
class SplitPass:
    """A trace's work, as far as it is divided.

    Attributes:
        slices: The allocations of which each rank has a slice.
        summed: The results of which each rank has a term, and which are all-reduced.
        split_flops, whole_flops: The work that the ranks divide, and that which each does.
    """

    slices: set[Allocation] = dataclasses.field(default_factory=set)
    summed: list[Allocation] = dataclasses.field(default_factory=list)
    split_flops: int = 0
    whole_flops: int = 0


def follow_slices(trace: Trace, parameters: set[Tensor]) -> SplitPass:
    """A product with a split weight makes a slice of a whole operand, and a sum of a slice.

    That holds for column and row layers alike, forward and backward. Any other operation makes a
    slice of a slice.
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
