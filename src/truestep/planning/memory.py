"""A rank's memory through one step: the traced pass, and what the layout holds beside it."""

import functools

import numpy as np

from truestep._support.floats import HALVES
from truestep.planning.layouts import StepLayout
from truestep.planning.recording import Allocation
from truestep.planning.sharded_memory import ShardedMemory
from truestep.planning.sizes import FP32, Sizes
from truestep.planning.splitting import SplitPass
from truestep.planning.timeline import Timeline
from truestep.planning.tracing import Trace


class PassMemory:
    """Estimates a rank's peak memory in a step, from the trace of a forward and backward pass.

    One instance serves all layouts that have the same tensor-parallel size.
    """

    def __init__(self, trace: Trace, split: SplitPass, sizes: Sizes) -> None:
        self._trace, self._split, self._sizes, self._job = trace, split, sizes, sizes.job
        self._sharded = ShardedMemory(trace, sizes)
        self._traced = functools.cache(self._trace_curves)

    def peak(self, layout: StepLayout) -> float:
        """Return the most bytes that one rank holds at any moment of a step under this layout."""
        timeline = Timeline(len(self._trace.operations))
        shards, scale = layout.division.shards, layout.batch_size / self._job.batch_size
        timeline.hold(self._sizes.state(shards))
        timeline.hold(self._trace.batch_bytes * scale * (layout.passes - 1))
        if shards > 1:
            self._sharded.hold_weights(timeline)
            self._sharded.hold_gradients(timeline, layout)
        else:
            self._hold_whole_gradients(timeline, layout)
        timeline.hold_once(self._update_bytes(shards), timeline.update)
        fixed, growing = self._traced(shards > 1)
        return (timeline.in_use() + fixed + scale * growing).max()

    def _trace_curves(self, is_sharded: bool) -> tuple[np.ndarray, np.ndarray]:
        """Return the bytes that the traced tensors take at each operation, as two arrays.

        The first counts the tensors of a fixed size, and the second those that grow with the batch.
        """
        fixed, growing = (Timeline(len(self._trace.operations)) for _ in range(2))
        for each in self._trace.allocations:
            nbytes = each.nbytes / (self._sizes.split if each in self._split.slices else 1)
            for start, stop in self._spans(each, is_sharded):
                (growing if each.grows_with_batch else fixed).hold(nbytes, start, stop)
        return fixed.in_use(), growing.in_use()

    def _spans(self, allocation: Allocation, is_sharded: bool) -> list[tuple[int, int | None]]:
        """Return the (start, stop) operation indices between which `allocation` takes memory.

        A parameter gives none, since it is counted with the state that is kept between steps.
        """
        if allocation.born is None:  # A parameter is counted with the state.
            return [(0, allocation.died)] if allocation.weight is None else []
        if is_sharded and allocation.weight is not None:
            return self._sharded.spans_of_copy(allocation)
        # Autograd adds up a parameter's gradients in place, though not on fake tensors.
        is_sum = allocation.gradient_of is not None and len(allocation.parts) > 1
        return [(allocation.born + is_sum, allocation.died)]

    def _hold_whole_gradients(self, timeline: Timeline, layout: StepLayout) -> None:
        """Add the memory of the gradients to `timeline`, for a layout without sharding.

        With DDP's buckets or gradient accumulation, they take memory from the start of the pass.
        Otherwise each does from the moment that it is computed.
        """
        has_replicas, is_split = layout.division.replicas > 1, layout.division.split > 1
        from_start = layout.passes > 1 or (has_replicas and not is_split)
        sizes = {p: self._sizes.stored([p]) for p in self._trace.gradient_times}
        for parameter, time in self._trace.gradient_times.items():
            timeline.hold(sizes[parameter], 0 if from_start else time)
        if has_replicas and is_split:  # Each is copied to be summed.
            timeline.hold_once(max(sizes.values(), default=0), timeline.reduction)

    def _update_bytes(self, shards: int) -> float:
        """Return the bytes of the temporary tensors of the optimizer's update, on one rank.

        These are the fp32 gradients of half parameters, and an unfused optimizer's temporaries.
        """
        return sum(
            FP32
            * self._sizes.elements(p, shards)
            * ((p.dtype in HALVES) + (p in self._job.unfused))
            for p in self._trace.gradient_times
        )
