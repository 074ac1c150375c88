"""Choosing the `BatchSource` for the user's data, and delivering its batches on the device."""

import contextlib
import dataclasses
from collections.abc import Generator, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from truestep._support.samples import count_samples
from truestep.data.identity import DataIdentity
from truestep.data.indexed import IndexedSource
from truestep.data.memory import DataMemory
from truestep.data.mixed import MixedSource
from truestep.data.order import is_endless
from truestep.data.ready import ReadyBatchesSource
from truestep.data.source import BatchSource, Cursor, ShardSpec, StepBatches
from truestep.data.streams import IterableSource
from truestep.data.transforms import Draws
from truestep.errors import InputError


def open_source(
    option: str, data: Any, spec: ShardSpec, memory: DataMemory, is_sharded: bool
) -> BatchSource:
    """Wrap the user's loader or iterable of batches in the right kind of `BatchSource`.

    A `DataLoader` with PyTorch's own `__iter__` gets an `IndexedSource` for a map-style dataset,
    a `MixedSource` for a `Mixture`, and an `IterableSource` for an iterable dataset. Any other
    iterable gets a `ReadyBatchesSource`.

    Args:
        option: The name of the argument that `data` was given as, for error messages.
        is_sharded: Whether each rank's `data` is already that rank's share.
    """
    if isinstance(data, torch.utils.data.Dataset) and not isinstance(data, IterableDataset):
        raise TypeError(
            f"{option} must be a DataLoader or an iterable of batches, got the dataset "
            f"{type(data).__name__}. Wrap it: DataLoader(dataset, batch_size=...)."
        )
    if not isinstance(data, Iterable) or isinstance(data, str | bytes | torch.Tensor):
        raise TypeError(
            f"{option} must be a DataLoader or an iterable of batches, got {type(data).__name__}."
        )
    batch_sampler = getattr(data, "batch_sampler", None)
    sampler = getattr(batch_sampler, "sampler", getattr(data, "sampler", None))
    plain_loader = isinstance(data, DataLoader) and type(data).__iter__ is DataLoader.__iter__
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas == spec.ranks:
        # A plain DistributedSampler is replaced, to avoid its padding. Others do the sharding.
        is_sharded = not (
            plain_loader
            and type(sampler) is DistributedSampler
            and (batch_sampler is None or type(batch_sampler) is torch.utils.data.BatchSampler)
        )
    if is_sharded and spec.reproducible:
        raise InputError(
            f"reproducible=True can't hold with the {type(sampler).__name__} of {option}, which "
            "divides the data among the ranks. Give every rank the whole data."
        )
    if is_sharded and spec.ranks > 1:
        spec = dataclasses.replace(
            spec, rank=0, ranks=1, presharded_rank=spec.rank, samples=_share(spec)
        )
    if plain_loader:
        assert isinstance(data, DataLoader)
        if isinstance(data.dataset, IterableDataset):
            source: BatchSource = IterableSource(data, spec, memory)
        else:
            source = (MixedSource if is_endless(data.dataset) else IndexedSource)(
                data, spec, memory
            )
    else:
        source = ReadyBatchesSource(data, spec, memory)
    if spec.training:
        source.identity = DataIdentity(data)
    return source


def _share(spec: ShardSpec) -> int | None:
    """Return how many of `samples_per_step` this rank loads, or None if that option is not set."""
    if spec.samples is not None and spec.samples < spec.ranks:
        raise InputError(
            f"samples_per_step={spec.samples} is too few for {spec.ranks} ranks that each have "
            "different data."
        )
    return spec.samples and len(range(spec.rank, spec.samples, spec.ranks))


def deliver(source: BatchSource, epoch: int, cursor: Cursor) -> Generator[StepBatches, None, None]:
    """Yield an epoch's steps from the position `cursor` on, with their batches on the device.

    A `Transformed` dataset's transform is applied there. After the last step this yields empty
    steps for ever, so that this rank can keep pace with ranks that have more data.
    """
    device = source.spec.device
    with contextlib.closing(source.steps(epoch, cursor)) as steps:
        for step in steps:
            step.batches = device.receive(step.batches)
            if source.transform is not None:
                step.is_transformed = True
                step.batches = [
                    source.transform(batch, Draws(seed, count_samples(batch), device.location))
                    for batch, seed in zip(step.batches, step.seeds, strict=True)
                ]
            cursor = step.cursor
            yield step
    while True:
        yield StepBatches([], cursor, last=True)
