"""From the user's data to weighed batches on the device."""

import dataclasses
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from truestep._support.tensors import count_samples, map_tensors, tensors_in, to_device
from truestep.data.indexed import IndexedFeed
from truestep.data.source import Cursor, Deal, Feed, Window
from truestep.data.streams import BatchesFeed, IterableFeed
from truestep.data.transforms import Draws


def open_feed(option: str, data: Any, deal: Deal, is_sharded: bool) -> Feed:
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
    if isinstance(sampler, DistributedSampler) and sampler.num_replicas == deal.ranks:
        # PyTorch's own is replaced by an order without padding. Any other has made the shares.
        is_sharded = not (
            plain_loader
            and type(sampler) is DistributedSampler
            and (batch_sampler is None or type(batch_sampler) is torch.utils.data.BatchSampler)
        )
    if is_sharded and deal.ranks > 1:
        deal = dataclasses.replace(deal, rank=0, ranks=1, own_share_of=deal.rank)
    if not plain_loader:
        return BatchesFeed(data, deal)
    assert isinstance(data, DataLoader)
    kind = IterableFeed if isinstance(data.dataset, IterableDataset) else IndexedFeed
    return kind(data, deal)


def deliver(
    feed: Feed, epoch: int, cursor: Cursor, weigh: Callable[[Any], Any]
) -> Generator[Window, None, None]:
    """The rest of an epoch. After that, empty windows, while other ranks finish theirs."""
    device = feed.deal.device
    windows = feed.windows(epoch, cursor)
    weighed = (weighed_window(window, weigh) for window in windows)
    try:
        for window in _copied_ahead(weighed, device) if device.type == "cuda" else weighed:
            if feed.transform is not None:
                window.batches = [
                    feed.transform(batch, Draws(seed, count_samples(batch), device))
                    for batch, seed in zip(window.batches, window.seeds, strict=True)
                ]
            cursor = window.cursor
            yield window
    finally:
        windows.close()
    while True:
        yield Window([], cursor, last=True)


def weighed_window(window: Window, weigh: Callable[[Any], Any]) -> Window:
    """Count targets before the batches leave the host, where counts cost no wait to read."""
    window.weights = [weigh(batch) for batch in window.batches]
    window.samples = sum(map(count_samples, window.batches))
    return window


def _copied_ahead(windows: Iterator[Window], device: torch.device) -> Iterator[Window]:
    """Copy each window from pinned memory, on a stream of its own.

    The host gets here while the device is still busy with the step before, so the two overlap.
    """
    stream = torch.cuda.Stream(device)
    for window in windows:
        main = torch.cuda.current_stream(device)
        with torch.cuda.stream(stream):
            window.batches = [to_device(_pinned(batch), device) for batch in window.batches]
        main.wait_stream(stream)
        for tensor in tensors_in(window.batches):
            if tensor.is_cuda:
                tensor.record_stream(main)  # Or its memory could be reused while a step reads it.
        yield window


def _pinned(batch: Any) -> Any:
    return map_tensors(lambda t: t.pin_memory() if t.is_cpu and not t.is_sparse else t, batch)
