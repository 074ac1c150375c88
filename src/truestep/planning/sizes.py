"""The bytes that one rank holds of the parameters, their gradients and their optimizer state."""

from collections.abc import Iterable

from torch import Tensor

from truestep._support.floats import HALVES
from truestep.planning.job import Job
from truestep.planning.splitting import split_parameters

FP32, HALF = 4, 2


class Sizes:
    """The sizes of a job's parameters on one rank, when layers are split over `split` ranks.

    Attributes:
        sliced: The parameters of which each of those ranks has a slice.
        halved: The parameters that are used only in half precision, so that `Sharded` gathers them
            in half precision.
    """

    def __init__(self, job: Job, halved: set[Tensor], split: int) -> None:
        self.job, self.halved, self.split = job, halved, split
        self.sliced = split_parameters(job, split)

    def elements(self, parameter: Tensor, shards: int = 1) -> float:
        """Return how many of the parameter's elements one rank holds, with `shards` shards."""
        parts = self.split if parameter in self.sliced else 1
        return parameter.numel() / parts / (1 if parameter in self.job.never_sharded else shards)

    def stored(self, parameters: Iterable[Tensor]) -> float:
        """Return the bytes of the unsharded parameters, which their gradients take as well."""
        return sum(self.elements(p) * p.itemsize for p in parameters)

    def gathered(self, parameters: Iterable[Tensor]) -> float:
        """Return the bytes of the parameters in the dtype in which `Sharded` gathers them."""
        return sum(
            self.elements(p) * (HALF if p in self.halved else p.itemsize) for p in parameters
        )

    def reduced(self, parameters: Iterable[Tensor]) -> float:
        """Return the bytes of the parameters' gradients as `Sharded` reduces them, in fp32."""
        return sum(self.elements(p) * max(p.itemsize, FP32) for p in parameters)

    def state(self, shards: int) -> float:
        """Return the bytes kept between steps: weights, fp32 masters, optimizer moments and EMA."""
        job, total = self.job, 0.0
        for parameter in job.parameters:
            copies = job.weight_copies
            if parameter in job.moments:
                copies += job.moments[parameter] + (parameter.dtype in HALVES)
            companions = parameter.requires_grad * copies * max(parameter.itemsize, FP32)
            total += self.elements(parameter, shards) * (parameter.itemsize + companions)
        return total
