"""Splitting a step's loaded batches into smaller batches, without dropping any sample."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from truestep._support.samples import CannotSplit, take_samples
from truestep._support.tensors import to_device
from truestep._support.tree import map_held_tensors, tensors_in
from truestep.data.source import SamplePool, StepBatches, spread
from truestep.devices.randomness import GeneratorStates, Seeds, preserved


def size_of(batch: Any, samples: int) -> int:
    """Return the total size of a batch's tensors in bytes, or `samples` if that is larger."""
    sizes = [0]

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor

    map_held_tensors(note, batch)
    return max(sum(sizes), samples)


def cut_step(step: StepBatches, most_bytes: float, device: torch.device, seed: int) -> StepBatches:
    """Return the step with each batch split into batches whose tensors take about `most_bytes`.

    No sample is dropped, and each new batch has at least one. If a batch's tensors have a row for
    each sample, they are sliced, which keeps any padding and mixup. Otherwise the loader's collate
    function makes the new batches from the samples, with the global generators seeded by `seed`.
    Raises `CannotSplit` if neither works.
    """
    pool = step.pool
    Seeds("cut").apply(seed)
    batches, loaded, sizes = [], [], []
    starts = itertools.accumulate(step.sizes, initial=0)
    for batch, source, count, start in zip(
        step.batches, step.loaded, step.sizes, starts, strict=False
    ):
        pieces = spread(0, count, max(int(count * most_bytes / size_of(batch, count) + 1e-6), 1))
        if len(pieces) <= 1:
            on_host, on_device = [source], [batch]
        elif _is_taken_by_rows(step, source, count, pool, start):
            on_device = [take_samples(batch, count, rows) for rows in pieces]
            on_host = (
                on_device if source is batch else [take_samples(source, count, r) for r in pieces]
            )
        else:
            assert pool is not None
            on_host = [pool([start + row for row in rows]) for rows in pieces]
            on_device = to_device(on_host, device)
        batches += on_device
        loaded += on_host
        sizes += list(map(len, pieces)) or [count]
    if len(batches) == len(step.batches):
        return step
    cut = dataclasses.replace(step, batches=batches, sizes=sizes, is_cut=True)
    cut.loaded, cut.sizes_are_known = loaded, step.sizes_are_known
    return cut


def one_by_one(step: StepBatches) -> list[StepBatches]:
    """Return a separate `StepBatches` for each batch of `step`."""
    steps: list[StepBatches] = []
    for batch, loaded, size in zip(step.batches, step.loaded, step.sizes, strict=True):
        start = sum(step.sizes[: len(steps)])
        pool = step.pool and functools.partial(_from_place, step.pool, start)
        steps.append(
            dataclasses.replace(step, batches=[batch], sizes=[size], last=False, pool=pool)
        )
        steps[-1].loaded, steps[-1].sizes_are_known = [loaded], step.sizes_are_known
    for final in steps[-1:]:
        final.last = step.last
    return steps or [step]


class TrialBatches(NamedTuple):
    """Two batches whose losses are compared, to learn how the loss depends on the batch size.

    Attributes:
        single: A batch of some samples.
        doubled: A batch with each of those samples twice, or None if that can't be made.
        samples: The number of samples in `single`.
        drew: Whether the collate function drew random numbers for the batches.
    """

    single: Any
    doubled: Any
    samples: int
    drew: bool = False


def trial_batches(step: StepBatches, *, halved: bool) -> TrialBatches:
    """Return samples of the step's largest batch as two batches: each sample once, and each twice.

    Comparing their losses shows whether the loss is a mean or a sum. With `halved`, only half of
    the samples are used, so that the doubled batch needs no more memory than the original. The
    second copy is rotated by one sample, so that a loss over pairs of rows sees new pairs.
    """
    count = max(step.sizes)
    place = list(step.sizes).index(count)
    batch, start = step.batches[place], sum(step.sizes[:place])
    rows = list(range(max(count // 2, 1) if halved else count))
    twice, pool = rows + rows[1:] + rows[:1], step.pool
    try:
        with preserved():
            if _is_taken_by_rows(step, step.loaded[place], count, pool, start):
                single, doubled = (take_samples(batch, count, each) for each in (rows, twice))
                return TrialBatches(single, doubled, len(rows))
            assert pool is not None
            pool([start + row for row in rows])  # Loading the samples may draw too.
            before = GeneratorStates()
            single, doubled = (pool([start + r for r in each]) for each in (rows, twice))
            return TrialBatches(single, doubled, len(rows), GeneratorStates() != before)
    except CannotSplit:
        return TrialBatches(batch, None, count)


def _is_taken_by_rows(step: StepBatches, batch: Any, count: int, pool: Any, start: int) -> bool:
    """Return whether to cut `batch` by slicing rows, rather than by collating samples again."""
    if pool is None or step.is_transformed or step.is_stacked:
        return True
    return _has_a_row_each(batch, count, pool, start)


def _from_place(pool: SamplePool, start: int, places: Sequence[int]) -> Any:
    return pool([start + place for place in places])


def _has_a_row_each(batch: Any, count: int, pool: SamplePool, start: int) -> bool:
    """Return whether the batch's first dimension counts samples, unlike a time-major batch's.

    Its first row is compared with a batch that is collated from its first sample alone.
    """
    try:
        taken, made = take_samples(batch, count, [0]), pool([start])
    except CannotSplit:
        return False
    return [t.shape[:1] for t in tensors_in(taken)] == [t.shape[:1] for t in tensors_in(made)]
