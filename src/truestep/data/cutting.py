"""Cutting a step's batches, once they are loaded, into smaller ones."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

from truestep._support.samples import CannotSplit, SamplePool, take_samples
from truestep._support.tensors import to_device
from truestep._support.tree import map_held_tensors, tensors_in
from truestep.data.source import StepBatches, spread
from truestep.devices.randomness import Seeds


def size_of(batch: Any, samples: int) -> int:
    """The bytes of its tensors. A batch without any counts one for each sample."""
    sizes = [0]

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes.append(tensor.numel() * tensor.element_size())
        return tensor

    map_held_tensors(note, batch)
    return max(sum(sizes), samples)


def cut_step(step: StepBatches, most_bytes: float, device: torch.device, seed: int) -> StepBatches:
    """The same samples, in batches of that size or of one sample. Raises `CannotSplit`.

    Rows are taken where that is right, which keeps a batch's padding and mixing. Otherwise the
    loader's collate function makes the pieces.
    """
    pool = step.pool and functools.cache(step.pool)
    Seeds("cut").apply(seed)
    batches, loaded, sizes = [], [], []
    starts = itertools.accumulate(step.sizes, initial=0)
    for batch, source, count, start in zip(
        step.batches, step.loaded, step.sizes, starts, strict=False
    ):
        pieces = spread(0, count, max(int(count * most_bytes / size_of(batch, count) + 1e-6), 1))
        if len(pieces) <= 1:
            own, on_device = [source], [batch]
        elif pool is None or step.is_transformed or _has_a_row_each(source, count, pool(), start):
            on_device = [take_samples(batch, count, rows) for rows in pieces]
            own = on_device if source is batch else [take_samples(source, count, r) for r in pieces]
        else:
            own = [pool().batch_of([start + row for row in rows]) for rows in pieces]
            on_device = to_device(own, device)
        batches += on_device
        loaded += own
        sizes += list(map(len, pieces)) or [count]
    smaller = pool and functools.partial(_with_batch_size, pool, max(sizes, default=1))
    cut = dataclasses.replace(step, batches=batches, sizes=sizes, pool=smaller)
    cut.loaded, cut.sizes_are_known = loaded, step.sizes_are_known
    return cut


def one_by_one(step: StepBatches) -> list[StepBatches]:
    """A step for each of its batches."""
    steps = []
    for batch, loaded, size in zip(step.batches, step.loaded, step.sizes, strict=True):
        steps.append(dataclasses.replace(step, batches=[batch], sizes=[size], last=False))
        steps[-1].loaded, steps[-1].sizes_are_known = [loaded], step.sizes_are_known
    for final in steps[-1:]:
        final.last = step.last
    return steps or [step]


def _has_a_row_each(batch: Any, count: int, pool: SamplePool, start: int) -> bool:
    """Whether its first row looks like a batch of that sample. A time-major batch's doesn't."""
    try:
        taken, made = take_samples(batch, count, [0]), pool.batch_of([start])
    except CannotSplit:
        return False
    return [t.shape[:1] for t in tensors_in(taken)] == [t.shape[:1] for t in tensors_in(made)]


def _with_batch_size(pool: Callable[[], SamplePool], batch_size: int) -> SamplePool:
    return pool()._replace(batch_size=batch_size)
