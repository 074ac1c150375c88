"""Batches from a `DataLoader` over a dataset that is indexed."""

import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from truestep.data import workers
from truestep.data.order import Epoch, Order
from truestep.data.source import Cursor, Deal, Feed, Window, announce_epoch, fingerprint, with_last
from truestep.data.transforms import Transformed
from truestep.devices.randomness import preserved
from truestep.errors import CheckpointError

RESIDENT_SHARE = 0.05
"""Tensors that take no more than this share of a GPU's memory are kept on it."""


class Job(NamedTuple):
    epoch: int
    first_place: int
    keys: list[Any]


class IndexedFeed(Feed):
    def __init__(self, loader: DataLoader[Any], deal: Deal) -> None:
        super().__init__(deal)
        self._loader, self._order = loader, Order(loader, deal)
        self.steady = self._order.batch_size is not None
        self._subsets: list[Subset[Any]] = []
        dataset: Any = loader.dataset
        batched = loader.batch_sampler is not None
        while batched and (
            type(dataset) is Subset or (type(dataset) is Transformed and not self.transform)
        ):
            if isinstance(dataset, Subset):
                self._subsets.append(dataset)
            else:
                self.transform = dataset.transform
            dataset = dataset.dataset
        self._fetcher = _Fetcher(loader, dataset, deal)
        self._tensors: list[Tensor] | None = None
        if batched and _is_plain_tensors(dataset) and loader.collate_fn is default_collate:
            self._tensors = _resident(list(dataset.tensors), deal)
        self._jobs = _Jobs()
        self._workers: DataLoader[Any] | None = None

    def count_steps(self, epoch: int) -> int | None:
        return self._order.count_steps(epoch)

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        plan, start = self._order.draw(epoch), cursor.get("samples", 0)
        facts = {"the number of samples": plan.length, "batch_size": self._order.batch_size}
        first = [batch for step in itertools.islice(plan.steps(start), 1) for batch in step[:1]]
        with preserved(torch.device("cpu")):
            batches = list(map(self._fetcher.__getitem__, self._as_jobs(epoch, plan, first)))
        return facts | {"the hash of the first batch": fingerprint(batches)}

    def windows(self, epoch: int, cursor: Cursor) -> Generator[Window, None, None]:
        announce_epoch(epoch, self._loader.dataset)
        plan, start = self._order.draw(epoch), cursor.get("samples", 0)
        length = plan.length
        if cursor and cursor.get("length") != length:
            raise CheckpointError(
                f"The run stopped inside an epoch of {cursor.get('length', 'streamed')} samples, "
                f"and the data now has {length}. Finish that epoch on the same data."
            )
        places = (batch for step in plan.steps(start) for batch in self.deal.mine(step))
        batches = self._load(epoch, plan, places)
        seeds = self.deal.seeds("draws", epoch)
        try:
            for step, last in with_last(plan.steps(start)):
                mine = self.deal.mine(step)
                yield Window(
                    [next(batches) for _ in mine],
                    {"samples": step[-1].stop, "length": length},
                    last=last,
                    seeds=[seeds[batch.start] for batch in mine],
                )
        finally:
            if not self._loader.persistent_workers:
                self.close()

    def close(self) -> None:
        self._workers = None

    def _load(self, epoch: int, plan: Epoch, places: Iterable[range]) -> Iterator[Any]:
        if self._tensors is not None and plan.length is not None:
            return self._index(self._tensors, plan, places)
        jobs = self._as_jobs(epoch, plan, places)
        if not self._loader.num_workers:
            return map(self._fetcher.__getitem__, jobs)
        self._jobs.pending = jobs
        if self._workers is None:
            self._workers = workers.worker_loader(
                self._loader,
                self._fetcher,
                pin_memory=self.deal.device.type == "cuda",
                sampler=self._jobs,
                persistent_workers=self._loader.persistent_workers,
            )
        return workers.start(self._workers)

    def _as_jobs(self, epoch: int, plan: Epoch, places: Iterable[range]) -> Iterator[Job]:
        for batch in places:
            keys = plan.keys[batch.start : batch.stop]
            keys = keys.tolist() if isinstance(keys, Tensor) else keys
            for subset in self._subsets:
                keys = [subset.indices[key] for key in keys]
            yield Job(epoch, batch.start, keys)

    def _index(self, tensors: list[Tensor], plan: Epoch, places: Iterable[range]) -> Iterator[Any]:
        """One `index_select` a batch, in place of a lookup for each sample and a stack."""
        rows = np.asarray(plan.keys, dtype=np.int64)
        for subset in self._subsets:
            rows = np.asarray(subset.indices, dtype=np.int64)[rows]
        rows = np.where(rows < 0, rows + len(tensors[0]), rows)
        on_device = {t.device: torch.from_numpy(rows).to(t.device) for t in tensors}
        for batch in places:
            yield [
                t.index_select(0, on_device[t.device][batch.start : batch.stop]) for t in tensors
            ]


class _Fetcher(Dataset[Any]):
    """Makes a batch, in a worker or here, with the random numbers that belong to its places."""

    def __init__(self, loader: DataLoader[Any], dataset: Any, deal: Deal) -> None:
        self.users_dataset, self._dataset, self._deal = loader.dataset, dataset, deal
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, job: Job) -> Any:
        seeds = self._deal.seeds("sample", job.epoch)
        if self._batched and getattr(self._dataset, "__getitems__", None):
            seeds.apply(job.first_place)
            samples = self._dataset.__getitems__(job.keys)
        else:
            samples = []
            for place, key in enumerate(job.keys, job.first_place):
                seeds.apply(place)
                samples.append(self._dataset[key])
        self._deal.seeds("collate", job.epoch).apply(job.first_place)
        return self._collate(samples if self._batched else samples[0])


class _Jobs:
    """The sampler of the workers' loader, which may outlive an epoch."""

    pending: Iterator[Job]

    def __iter__(self) -> Iterator[Job]:
        return self.pending


def _is_plain_tensors(dataset: Any) -> bool:
    return (
        isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and all(isinstance(t, Tensor) and t.layout == torch.strided for t in dataset.tensors)
    )


def _resident(tensors: list[Tensor], deal: Deal) -> list[Tensor]:
    # Ranks must count their targets on the host, to tell each other without waiting for a GPU.
    if deal.device.type != "cuda" or deal.ranks > 1 or deal.own_share_of is not None:
        return tensors
    room = RESIDENT_SHARE * torch.cuda.get_device_properties(deal.device).total_memory
    return (
        [t.to(deal.device) for t in tensors] if sum(t.nbytes for t in tensors) <= room else tensors
    )
