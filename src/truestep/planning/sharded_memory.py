"""The memory that `fully_shard` holds during a traced pass, beside the shards of the state."""

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from truestep._support.floats import HALVES
from truestep.planning.layouts import StepLayout
from truestep.planning.recording import Allocation
from truestep.planning.sizes import Sizes
from truestep.planning.timeline import Timeline
from truestep.planning.tracing import Trace


class Block(NamedTuple):
    """Parameters that are gathered together, and the operations for which they stay gathered."""

    parameters: list[Tensor]
    forward: range
    backward: range


class ShardedMemory:
    """A model of when `fully_shard` gathers each block's weights and scatters its gradients."""

    def __init__(self, trace: Trace, sizes: Sizes) -> None:
        self._trace, self._sizes, self._job = trace, sizes, sizes.job
        self._blocks = _blocks_in_order(trace, self._job.blocks)
        self._block_of = {p: block for block in self._blocks for p in block.parameters}

    def spans_of_copy(self, copy: Allocation) -> list[tuple[int, int | None]]:
        """Return the (start, stop) operation indices between which a weight's cast copy exists.

        A module's copies are freed along with its gathered weights, and made again for backward. A
        weight that is gathered in half precision needs no half copy, and gives [].
        """
        assert copy.weight is not None and copy.born is not None
        if copy.weight in self._sizes.halved and copy.dtype in HALVES:
            return []
        block = self._block_of.get(copy.weight)
        if block is None or copy.died is None or not copy.born < block.forward.stop < copy.died:
            return [(copy.born, copy.died)]
        again = [(block.backward.start, copy.died)] if copy.died - 1 in block.backward else []
        return [(copy.born, block.forward.stop), *again]

    def hold_weights(self, timeline: Timeline) -> None:
        """Add the gathered weights to the timeline.

        A block's weights are gathered into one buffer, and copied from there into the parameters.
        """
        timeline.hold(self._sizes.gathered(self._job.root), 0, timeline.reduction)
        copies, next_start = self._job.device.copies_in_collectives, self._trace.backward_start
        for parameters, forward, backward in reversed(self._blocks):
            nbytes = self._sizes.gathered(parameters)
            timeline.hold(2 * nbytes, forward.start, forward.stop)
            timeline.hold_once(copies * nbytes, forward.start)
            if backward:  # Its buffer is filled ahead, while the next block goes backward.
                timeline.hold(nbytes, min(next_start, backward.start), backward.stop)
                timeline.hold_once(copies * nbytes, min(next_start, backward.start))
                next_start = backward.start

    def hold_gradients(self, timeline: Timeline, layout: StepLayout) -> None:
        """Add the gradients to the timeline.

        A block's gradients are unsharded until its backward pass ends. They then fill the buffer of
        a reduce-scatter until the next block's backward pass ends.
        """
        sizes, times = self._sizes, self._trace.gradient_times
        ends = [(block.backward.stop, block.parameters) for block in self._blocks if block.backward]
        ends = [*sorted(ends, key=lambda end: end[0]), (timeline.reduction, self._job.root)]
        for (end, block), (next_end, _) in itertools.pairwise([*ends, (timeline.update, [])]):
            trained = [parameter for parameter in block if parameter in times]
            for parameter in trained:
                timeline.hold(sizes.stored([parameter]), times[parameter], end)
            whole, buffer = sizes.stored(trained), sizes.reduced(trained)
            timeline.hold(buffer, end, next_end)
            timeline.hold_once(buffer if self._job.device.copies_in_collectives else whole, end)
            shard = whole / layout.division.shards
            timeline.hold(shard, 0 if layout.passes > 1 else end)
            timeline.hold_once(shard * (layout.passes > 1), end)
        timeline.hold(sizes.stored(p for p in self._job.never_sharded if p in times))


def _blocks_in_order(trace: Trace, blocks: list[list[Tensor]]) -> list[Block]:
    """Return a `Block` for each group of parameters in `blocks` that the traced pass uses.

    They are in the order in which they run. In forward and in backward, a block lasts from the
    first use of one of its parameters to the last.
    """
    uses = defaultdict(list, {p: [time - 1] for p, time in trace.gradient_times.items()})
    for time, operation in enumerate(trace.operations):
        for each in operation.inputs:
            if each.weight is not None:
                uses[each.weight].append(time)
    found = []
    for parameters in blocks:
        times = [time for parameter in parameters for time in uses[parameter]]
        if forward := _span(time for time in times if time < trace.backward_start):
            backward = _span(time for time in times if time >= trace.backward_start)
            found.append(Block(parameters, forward, backward))
    return sorted(found, key=lambda block: block.forward.start)


def _span(times: Iterable[int]) -> range:
    times = list(times)
    return range(min(times), max(times) + 1) if times else range(0)
