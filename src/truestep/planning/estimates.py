"""Estimating the memory, traffic and cost of each way (layout) to spread a step over ranks."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

from truestep.model.blocks import repeated_blocks
from truestep.parallel.choice import Strategy
from truestep.planning.cost import collectives, computing_cost
from truestep.planning.job import Job
from truestep.planning.layouts import Division, StepLayout, batchings, divisions
from truestep.planning.memory import PassMemory
from truestep.planning.sizes import Sizes
from truestep.planning.splitting import SplitPass, follow_slices
from truestep.planning.tracing import Trace, trace_pass


@dataclasses.dataclass(frozen=True)
class Estimate:
    """One layout, or way to run a step on the ranks, with its memory, traffic and cost per rank.

    Attributes:
        layout: How the ranks are grouped, whether activations are recomputed, and the number and
            size of a rank's batches in a step.
        options: Keyword arguments for `create_trainer`, to pass beside `strategy`. They include the
            options that were given to the planner.
        bytes_per_rank: The memory that a rank's tensors take at the step's peak.
        state_bytes: The part of that memory which is kept between steps: weights, optimizer state
            and EMA.
        traffic_bytes: The bytes that a rank sends in a step.
        cost: The work of a step in floating-point operations, with traffic and kernel launches
            converted at fixed rates. It serves only to rank layouts.
    """

    layout: StepLayout
    options: dict[str, Any]
    bytes_per_rank: int
    state_bytes: int
    traffic_bytes: int
    cost: float

    @property
    def strategy(self) -> Strategy:
        """The `strategy` to pass to `create_trainer`."""
        return self.layout.division.strategy

    @property
    def batch_size(self) -> int:
        """The batch size for each rank's loader. It is never larger than the given batch."""
        return self.layout.batch_size


class Estimator:
    """Estimates a step's memory, traffic and cost for any way (layout) to spread it over ranks.

    It traces a forward and backward pass on fake tensors, with and without activation
    checkpointing, and derives every layout's figures from those traces. If a step has several
    phases, such as a GAN's two updates, each is traced.

    Args:
        given: The user's options of `create_trainer`, which every layout keeps.
    """

    def __init__(self, job: Job, given: Mapping[str, Any], ranks_per_machine: int) -> None:
        self._job, self._given, self._ranks_per_machine = job, given, ranks_per_machine
        choices = [False, True] if repeated_blocks(job.network) else [False]
        if "activation_checkpointing" in given:
            choices = [given["activation_checkpointing"]]
        self.traces = {
            bool(choice): [trace_pass(job, phase, choice) for phase in job.phases]
            for choice in choices
        }
        halved = next(iter(self.traces.values()))[0].used_only_in_half()
        self.sizes = functools.cache(functools.partial(Sizes, job, halved))
        self._under_split = functools.cache(self._follow_split)

    def divisions(self, ranks: int) -> Iterator[Division]:
        """Yield the mixes of tensor parallelism, sharding and replication over `ranks` ranks.

        Only those that the network supports are included. Tensor parallelism stays within a
        machine, since every pass waits for its all-reduces.
        """
        sizes = (size for size in range(2, self._ranks_per_machine + 1) if ranks % size == 0)
        every = divisions(ranks, [1, *(size for size in sizes if self.sizes(size).sliced)])
        return (each for each in every if each.shards == 1 or self._job.can_shard)

    def layouts(self, division: Division) -> Iterator[StepLayout]:
        """Yield the candidate layouts for one grouping of the ranks.

        There is one for each batch size to try, with and without activation checkpointing.
        """
        job = self._job
        share = -(-job.samples // division.data_ranks)
        least = 1 + job.has_batch_statistics if job.can_shrink_batch else job.batch_size
        for recomputes in self.traces:
            for passes, batch_size in batchings(share, job.batch_size, least):
                yield StepLayout(division, recomputes, passes, batch_size)

    def estimate(self, layout: StepLayout) -> Estimate:
        sizes = self.sizes(layout.division.split)
        peak = traffic = cost = 0.0
        for phase, trace in zip(self._job.phases, self.traces[layout.recomputes], strict=True):
            split, memory = self._under_split(trace, sizes)
            peak = max(peak, memory.peak(layout))
            cost += computing_cost(trace, split, sizes, layout) / phase.every
            for collective in collectives(trace, split, sizes, layout):
                traffic += collective.sent / phase.every
                cost += collective.cost(self._ranks_per_machine) / phase.every
        state = sizes.state(layout.division.shards)
        return Estimate(
            layout, self._options(layout), round(peak), round(state), round(traffic), cost
        )

    @staticmethod
    def _follow_split(trace: Trace, sizes: Sizes) -> tuple[SplitPass, PassMemory]:
        split = follow_slices(trace, sizes.sliced)
        return split, PassMemory(trace, split, sizes)

    def _options(self, layout: StepLayout) -> dict[str, Any]:
        """Return the user's options of `create_trainer`, with those added that `layout` needs.

        They turn on activation checkpointing if the layout uses it, and set `samples_per_step` or
        accumulation so that a step still has the job's number of samples.
        """
        job, options = self._job, dict(self._given)
        options.pop("gradient_accumulation_steps", None)  # It is part of the step's samples.
        if layout.batch_size * layout.division.data_ranks != job.samples:
            if job.can_shrink_batch or options.get("samples_per_step"):
                options["samples_per_step"] = job.samples
            else:  # The loader's other batches may have other numbers of samples.
                options["gradient_accumulation_steps"] = layout.passes
        if layout.recomputes:
            options.setdefault("activation_checkpointing", True)
        return options
