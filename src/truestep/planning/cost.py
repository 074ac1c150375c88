"""The cost of a step on one rank, counted in floating-point operations. Nothing here is timed.

The rates are round figures for a recent GPU that sustains 400 TFLOP/s. Only their ratios decide
which layout is the cheapest.
"""

from typing import NamedTuple

from truestep.planning.layouts import StepLayout
from truestep.planning.sizes import Sizes
from truestep.planning.splitting import SplitPass
from truestep.planning.tracing import Trace

PER_LAUNCH = 4e9
"""The cost of starting a kernel or a collective, which takes 10 microseconds."""
PER_BYTE = 1_000
"""The cost of sending a byte between the devices of a machine, at 400 GB/s."""
PER_BYTE_BETWEEN_MACHINES = 8_000
"""The further cost of sending a byte to another machine, at 50 GB/s for each device."""


class Collective(NamedTuple):
    """A kind of collective that a step runs, modelled as data sent round a ring of ranks.

    Attributes:
        nbytes: The size of the data, times its trips round the ring: one for an all-gather or a
            reduce-scatter, and two for an all-reduce.
        ranks: The number of ranks in the ring.
        stride: The difference between the global ranks of two neighbours in the ring.
        launches: The number of calls in which the data is sent.
    """

    nbytes: float
    ranks: int
    stride: int
    launches: int

    @property
    def sent(self) -> float:
        """The bytes that each rank sends."""
        return self.nbytes * (self.ranks - 1) / self.ranks

    def cost(self, ranks_per_machine: int) -> float:
        """Return the collective's time, as the floating-point operations that would take as long.

        Of a ring's members on one machine, only one sends over the slower link to the next machine.
        """
        if self.ranks == 1:
            return 0.0
        together = max(ranks_per_machine // self.stride, 1)
        far = PER_BYTE_BETWEEN_MACHINES / together if together < self.ranks else 0
        return self.sent * (PER_BYTE + far) + self.launches * PER_LAUNCH


def computing_cost(trace: Trace, split: SplitPass, sizes: Sizes, layout: StepLayout) -> float:
    """Return the cost of the arithmetic and kernel launches in one rank's passes of a step."""
    flops = split.whole_flops + split.split_flops / sizes.split
    one_pass = flops * layout.batch_size / sizes.job.batch_size + len(trace.operations) * PER_LAUNCH
    return layout.passes * one_pass


def collectives(
    trace: Trace, split: SplitPass, sizes: Sizes, layout: StepLayout
) -> list[Collective]:
    """Return the collectives that one rank takes part in during a step under `layout`.

    They are the all-reduces of tensor parallelism, the reduction of gradients, and, if the state is
    sharded, the all-gathers of weights.
    """
    division, passes = layout.division, layout.passes
    shards, replicas, trained = division.shards, division.replicas, trace.gradient_times
    sums = sum(each.nbytes for each in split.summed) * layout.batch_size / sizes.job.batch_size
    found = [Collective(passes * 2 * sums, division.split, 1, passes * len(split.summed))]
    if shards == 1:
        return [*found, Collective(2 * sizes.stored(trained), replicas, division.split, 1)]
    # Every pass gathers the root once and each block twice, scatters the gradients, and sums those
    # over the replicas.
    gathered = 2 * sizes.gathered(sizes.job.parameters) - sizes.gathered(sizes.job.root)
    reduced, blocks = sizes.reduced(trained), passes * (len(sizes.job.blocks) + 1)
    return [
        *found,
        Collective(passes * (gathered + reduced), shards, division.split, 3 * blocks - passes),
        Collective(passes * 2 * reduced / shards, replicas, division.split * shards, blocks),
    ]
