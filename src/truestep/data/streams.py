"""Batches from sources that can only be read in order: iterable datasets, lists and the like.

Every rank reads the whole stream and keeps its share. Resuming reads up to the cursor again,
unless the dataset has a `state_dict`.
"""

import copy
import dataclasses
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from truestep._support.samples import CannotSplit, count_samples, take_samples
from truestep._support.tree import leaves_in
from truestep.data import workers
from truestep.data.source import (
    BatchSource,
    Cursor,
    ShardSpec,
    StepBatches,
    fingerprint,
    sample_pool,
    set_epoch_of,
    spread,
    steps_in,
    with_last,
)
from truestep.devices.randomness import Seeds
from truestep.errors import CheckpointError


class _StreamSource(BatchSource):
    """A source of which each rank reads every step whole, and keeps its own batches."""

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        """Each step with the batches of all ranks."""
        raise NotImplementedError

    def steps(self, epoch: int, cursor: Cursor) -> Generator[StepBatches, None, None]:
        compare = self.spec.ranks > 1
        for whole, last in with_last(self._whole_steps(epoch, cursor)):
            yield StepBatches(
                self.spec.own(whole.batches),
                whole.cursor,
                last,
                fingerprint=fingerprint(whole.batches) if compare else None,
                sizes=self.spec.own(whole.sizes) if whole.sizes_are_known else (),
                pool=whole.pool,
            )
            compare = False


class ReadyBatchesSource(_StreamSource):
    """Any re-iterable of ready batches."""

    def __init__(self, batches: Iterable[Any], spec: ShardSpec) -> None:
        super().__init__(spec)
        self._batches = batches
        self._drop_last = spec.training and getattr(batches, "drop_last", False) is True

    def count_steps(self, epoch: int) -> int | None:
        try:
            length = len(self._batches)  # type: ignore[arg-type]
        except TypeError:
            return None
        return steps_in(length, self.spec.batches, self._drop_last)

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        return {"the number of steps": self.count_steps(epoch)}

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        set_epoch_of([self._batches], epoch)
        source = self._batches
        batches = (
            iter(source)
            if isinstance(source, Sequence)
            else _seeded(source, self.spec.seeds("batch", epoch))
        )
        samples, batches = _after(cursor, batches)
        while step := list(itertools.islice(batches, self.spec.batches)):
            if self._drop_last and len(step) < self.spec.batches:
                return
            samples += sum(map(count_samples, step))
            yield StepBatches(step, {"samples": samples, "of_all_parts": True}, last=False)


class IterableSource(_StreamSource):
    """A `DataLoader` over an `IterableDataset`. Each worker reads a stream of its own.

    The cursor has the place in each worker's stream under "lanes", and the worker whose batch
    comes next under "next_lane".
    """

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec) -> None:
        super().__init__(spec)
        self._loader, self._workers = loader, max(loader.num_workers, 1)
        self._drop_last = spec.training and loader.drop_last

    def count_steps(self, epoch: int) -> int | None:
        if not isinstance(self._loader.dataset, Sized):
            return None
        per_step = (self._loader.batch_size or 1) * self.spec.batches
        return steps_in(len(self._loader.dataset), per_step, self._drop_last)

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        return {"batch_size": self._loader.batch_size, "the number of workers": self._workers}

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        set_epoch_of([self._loader.dataset], epoch)
        cursor = cursor or {"lanes": [{"samples": 0}] * self._workers, "next_lane": 0}
        if len(cursor.get("lanes", ())) != self._workers:
            raise CheckpointError(
                "The run stopped inside an epoch that was read from an iterable dataset with "
                f"num_workers={len(cursor.get('lanes', ()))}, and it is now "
                f"{self._loader.num_workers}. Finish that epoch with the same workers."
            )
        streams = _WorkerStreams(self._loader, self.spec, epoch, cursor)
        return (
            self._from_workers(streams, cursor) if self._loader.num_workers else self._here(streams)
        )

    def _here(self, streams: "_WorkerStreams") -> Iterator[StepBatches]:
        size = self._loader.batch_size or 1
        for samples, place, after in streams.read(0, size * self.spec.batches, self._drop_last):
            parts = spread(0, len(samples), size)
            batches = [
                streams.collate(0, samples[p.start : p.stop], place + p.start) for p in parts
            ]
            step = StepBatches(batches, {"lanes": [after], "next_lane": 0}, last=False)
            if self._loader.batch_size:
                collate = self._loader.collate_fn
                pool = functools.partial(
                    sample_pool, len(samples), size, samples.__getitem__, collate
                )
                step = dataclasses.replace(step, sizes=list(map(len, parts)), pool=pool)
            yield step

    def _from_workers(self, streams: "_WorkerStreams", cursor: Cursor) -> Iterator[StepBatches]:
        loader = workers.worker_loader(self._loader, streams, not self.spec.device.is_host)
        items = (item for item in workers.start(loader) if item is not None)
        places = list(cursor["lanes"])
        while step := list(itertools.islice(items, self.spec.batches)):
            if self._drop_last and len(step) < self.spec.batches:
                return
            sizes = []
            for _, worker, after in step:
                sizes.append(after["samples"] - places[worker]["samples"])
                places[worker] = after
            yield StepBatches(
                [item[0] for item in step],
                {"lanes": list(places), "next_lane": worker + 1},
                last=False,
                sizes=sizes if self._loader.batch_size else (),
            )


class _WorkerStreams(IterableDataset[Any]):
    """Reads a worker's stream from the cursor on, with the random numbers of each place."""

    def __init__(
        self, loader: DataLoader[Any], spec: ShardSpec, epoch: int, cursor: Cursor
    ) -> None:
        self.users_dataset: Any = loader.dataset
        self._collate, self._batch_size = loader.collate_fn, loader.batch_size
        self._drop_last = spec.training and loader.drop_last
        self._spec, self._epoch, self._cursor = spec, epoch, cursor

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        if info.id < self._cursor["next_lane"]:
            yield None  # A loader starts with worker 0, whose turn in this round has passed.
        for samples, place, after in self.read(info.id, self._batch_size or 1, self._drop_last):
            yield self.collate(info.id, samples, place), info.id, after

    def read(
        self, worker: int, count: int, drop_last: bool
    ) -> Iterator[tuple[list[Any], int, Cursor]]:
        """`count` samples at a time, with the first one's place and the stream's state after."""
        dataset, start = self.users_dataset, self._cursor["lanes"][worker]
        seeds, place = self._spec.seeds("sample", self._epoch, worker), start["samples"]
        if "state" in start:
            dataset.load_state_dict(copy.deepcopy(start["state"]))
            samples = _seeded(dataset, seeds, place)
        else:
            samples = itertools.islice(_seeded(dataset, seeds), place, None)
        stateful = hasattr(dataset, "state_dict") and hasattr(dataset, "load_state_dict")
        while chunk := list(itertools.islice(samples, count)):
            if drop_last and len(chunk) < count:
                return
            after = {"samples": place + len(chunk)}
            # A dataset that has run out may have started over, so its state is then left out.
            if stateful and len(chunk) == count:
                after["state"] = copy.deepcopy(dataset.state_dict())
            yield chunk, place, after
            place += len(chunk)

    def collate(self, worker: int, samples: list[Any], place: int) -> Any:
        self._spec.seeds("collate", self._epoch, worker).apply(place)
        return self._collate(samples if self._batch_size else samples[0])


def _seeded(source: Iterable[Any], seeds: Seeds, start: int = 0) -> Iterator[Any]:
    """The items of `source`, each made with the random numbers of its place."""
    seeds.apply(-1)
    items, end = workers.start(source) if isinstance(source, DataLoader) else iter(source), object()
    for place in itertools.count(start):
        seeds.apply(place)
        if (item := next(items, end)) is end:
            return
        yield item


def _after(cursor: Cursor, batches: Iterator[Any]) -> tuple[int, Iterator[Any]]:
    """How many samples lie before the cursor, and the batches after it."""
    length_of = count_samples if cursor.get("of_all_parts") else _length_of_first_tensor
    left, passed = cursor.get("samples", 0), 0
    while left and (batch := next(batches, None)) is not None:
        size = length_of(batch)
        if left < size:  # The batch size has changed.
            try:
                rest = take_samples(batch, size, range(left, size))
            except CannotSplit:
                raise CheckpointError(
                    "The run stopped inside what is now one batch, and that can't be split into "
                    "its samples. Finish that epoch with the same batches."
                ) from None
            return passed + left, itertools.chain([rest], batches)
        left, passed = left - size, passed + count_samples(batch)
    return passed, batches


def _length_of_first_tensor(batch: Any) -> int:
    """How a cursor without "of_all_parts" has counted a batch's samples."""
    leaves = leaves_in(batch, lambda value: not isinstance(value, list | tuple | Mapping))
    return next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.ndim), 1)
