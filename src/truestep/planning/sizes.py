"""How many bytes of the parameters, and of what follows them, one rank has."""

from collections.abc import Iterable

from torch import Tensor

from truestep._support.floats import HALVES
from truestep.planning.job import Job
from truestep.planning.splitting import split_parameters

FP32, HALF = 4, 2


class Sizes:
    """The sizes where layers are split over `split` ranks.

    Attributes:
        sliced: The parameters of which each of those ranks has a slice.
        halved: Those that are used only in half precision, in which `Sharded` gathers them.
    """

    def __init__(self, job: Job, halved: set[Tensor], split: int) -> None:
        self.job, self.halved, self.split = job, halved, split
        self.sliced = split_parameters(job, split)

    def elements(self, parameter: Tensor, shards: int = 1) -> float:
        parts = self.split if parameter in self.sliced else 1
        return parameter.numel() / parts / (1 if parameter in self.job.never_sharded else shards)

    def own(self, parameters: Iterable[Tensor]) -> float:
        """In their own dtype, as their gradients are too."""
        return sum(self.elements(p) * p.itemsize for p in parameters)

    def gathered(self, parameters: Iterable[Tensor]) -> float:
        return sum(
            self.elements(p) * (HALF if p in self.halved else p.itemsize) for p in parameters
        )

    def reduced(self, parameters: Iterable[Tensor]) -> float:
        """Of their gradients, as `Sharded` sums them."""
        return sum(self.elements(p) * max(p.itemsize, FP32) for p in parameters)

    def state(self, shards: int) -> float:
        """What is kept between steps: weights, masters, the optimizers' moments and the average."""
        job, total = self.job, 0.0
        for parameter in job.parameters:
            copies = int(job.has_ema)
            if parameter in job.moments:
                copies += job.moments[parameter] + (parameter.dtype in HALVES)
            companions = parameter.requires_grad * copies * max(parameter.itemsize, FP32)
            total += self.elements(parameter, shards) * (parameter.itemsize + companions)
        return total
