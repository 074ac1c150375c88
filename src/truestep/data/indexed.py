"""Batches from a `DataLoader` over a dataset that is indexed."""

import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset, default_collate

from truestep._support.samples import SamplePool
from truestep.data import workers
from truestep.data.order import EpochOrder, SampleOrder
from truestep.data.source import (
    BatchSource,
    Cursor,
    ShardSpec,
    StepBatches,
    fingerprint,
    sample_pool,
    set_epoch_of,
    with_last,
)
from truestep.data.transforms import Transformed
from truestep.devices.randomness import preserved
from truestep.errors import CheckpointError

RESIDENT_SHARE = 0.05
"""Tensors that take no more than this share of a GPU's memory are kept on it."""


class BatchRequest(NamedTuple):
    """The keys of one batch, with the place in the epoch from which their seeds follow."""

    epoch: int
    first_place: int
    keys: list[Any]


class IndexedSource(BatchSource):
    """A loader's dataset, collate function and workers, read in an order that we draw."""

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec) -> None:
        super().__init__(spec)
        self._loader, self._order = loader, SampleOrder(loader, spec)
        self.shuffles = self._order.is_random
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
        self._fetcher = _Fetcher(loader, dataset, spec)
        self._tensors: list[Tensor] | None = None
        if batched and _is_plain_tensors(dataset) and loader.collate_fn is default_collate:
            self._tensors = _resident(list(dataset.tensors), spec)
        self._requests = _PendingRequests()
        self._workers: DataLoader[Any] | None = None

    def count_steps(self, epoch: int) -> int | None:
        return self._order.count_steps(epoch)

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        order, start = self._order.draw(epoch), cursor.get("samples", 0)
        facts = {"the number of samples": order.length, "batch_size": self._order.batch_size}
        first = [batch for step in itertools.islice(order.steps(start), 1) for batch in step[:1]]
        with preserved():
            batches = list(map(self._fetcher.__getitem__, self._requests_for(epoch, order, first)))
        return facts | {"the hash of the first batch": fingerprint(batches)}

    def steps(self, epoch: int, cursor: Cursor) -> Generator[StepBatches, None, None]:
        set_epoch_of([self._loader.dataset], epoch)
        order, start = self._order.draw(epoch), cursor.get("samples", 0)
        length = order.length
        if cursor and cursor.get("length") != length:
            raise CheckpointError(
                f"The run stopped inside an epoch of {cursor.get('length', 'streamed')} samples, "
                f"and the data now has {length}. Finish that epoch on the same data."
            )
        steps, steps_to_load = itertools.tee(order.steps(start))
        places = (batch for step in steps_to_load for batch in self.spec.own(step))
        batches = self._load(epoch, order, places)
        seeds, batched = self.spec.seeds("draws", epoch), self._loader.batch_sampler is not None
        try:
            for step, last in with_last(steps):
                own = self.spec.own(step)
                yield StepBatches(
                    [next(batches) for _ in own],
                    {"samples": step[-1].stop, "length": length},
                    last=last,
                    seeds=[seeds[batch.start] for batch in own],
                    sizes=list(map(len, own)) if batched else (),
                    pool=functools.partial(self._pool, epoch, order, step) if batched else None,
                )
        finally:
            if not self._loader.persistent_workers:
                self.close()

    def _pool(self, epoch: int, order: EpochOrder, step: Sequence[range]) -> SamplePool:
        def load(number: int) -> Any:
            place = step[0].start + number
            (request,) = self._requests_for(epoch, order, [range(place, place + 1)])
            (sample,) = self._fetcher.samples_of(request)
            return sample

        count = step[-1].stop - step[0].start
        return sample_pool(count, max(map(len, step)), load, self._loader.collate_fn)

    def close(self) -> None:
        self._workers = None

    def _load(self, epoch: int, order: EpochOrder, places: Iterable[range]) -> Iterator[Any]:
        if self._tensors is not None and order.length is not None:
            return self._index(self._tensors, order, places)
        requests = self._requests_for(epoch, order, places)
        if not self._loader.num_workers:
            return map(self._fetcher.__getitem__, requests)
        self._requests.pending = requests
        if self._workers is None:
            self._workers = workers.worker_loader(
                self._loader,
                self._fetcher,
                pin_memory=not self.spec.device.is_host,
                sampler=self._requests,
                persistent_workers=self._loader.persistent_workers,
            )
        return workers.start(self._workers)

    def _requests_for(
        self, epoch: int, order: EpochOrder, places: Iterable[range]
    ) -> Iterator[BatchRequest]:
        for batch in places:
            keys = order.keys[batch.start : batch.stop]
            keys = keys.tolist() if isinstance(keys, Tensor) else keys
            for subset in self._subsets:
                keys = [subset.indices[key] for key in keys]
            yield BatchRequest(epoch, batch.start, keys)

    def _index(
        self, tensors: list[Tensor], order: EpochOrder, places: Iterable[range]
    ) -> Iterator[Any]:
        """One `index_select` a batch, in place of a lookup for each sample and a stack."""
        rows = np.asarray(order.keys, dtype=np.int64)
        for subset in self._subsets:
            rows = np.asarray(subset.indices, dtype=np.int64)[rows]
        rows = np.where(rows < 0, rows + len(tensors[0]), rows)
        on_device = {t.device: torch.from_numpy(rows).to(t.device) for t in tensors}
        columns = [(t, t.device) for t in tensors]
        for batch in places:
            own = {device: rows[batch.start : batch.stop] for device, rows in on_device.items()}
            yield [t.index_select(0, own[device]) for t, device in columns]


class _Fetcher(Dataset[Any]):
    """Makes a batch, in a worker or here, with the random numbers that belong to its places."""

    def __init__(self, loader: DataLoader[Any], dataset: Any, spec: ShardSpec) -> None:
        self.users_dataset, self._dataset, self._spec = loader.dataset, dataset, spec
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None

    def __getitem__(self, request: BatchRequest) -> Any:
        samples = self.samples_of(request)
        self._spec.seeds("collate", request.epoch).apply(request.first_place)
        return self._collate(samples if self._batched else samples[0])

    def samples_of(self, request: BatchRequest) -> Any:
        seeds = self._spec.seeds("sample", request.epoch)
        if self._batched and getattr(self._dataset, "__getitems__", None):
            seeds.apply(request.first_place)
            return self._dataset.__getitems__(request.keys)
        samples = []
        for place, key in enumerate(request.keys, request.first_place):
            seeds.apply(place)
            samples.append(self._dataset[key])
        return samples


class _PendingRequests:
    """The sampler of the workers' loader, which may outlive an epoch."""

    pending: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.pending


def _is_plain_tensors(dataset: Any) -> bool:
    return (
        isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and all(isinstance(t, Tensor) and t.layout == torch.strided for t in dataset.tensors)
    )


def _resident(tensors: list[Tensor], spec: ShardSpec) -> list[Tensor]:
    # Ranks must count their targets on the host, to tell each other without waiting for a GPU.
    if spec.device.is_host or spec.ranks > 1 or spec.own_share_of is not None:
        return tensors
    room = RESIDENT_SHARE * spec.device.memory_bytes()
    return (
        [t.to(spec.device.location) for t in tensors]
        if sum(t.nbytes for t in tensors) <= room
        else tensors
    )
