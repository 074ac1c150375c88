"""Batches from a `DataLoader` over an `IterableDataset`."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate, get_worker_info

from truestep.data import workers
from truestep.data.lanes import Lane, Mismatch, Read
from truestep.data.memory import DataMemory
from truestep.data.reading import StepReader, StreamSource
from truestep.data.snapshot import DataSnapshot
from truestep.data.source import (
    Cursor,
    RestOfEpoch,
    ShardSpec,
    StepBatches,
    rest_after,
    sample_pool,
    spread,
    steps_in,
)
from truestep.data.states import States, is_stateful_stream, pass_from, states_of, unsavable_in
from truestep.errors import CheckpointError, InputError

logger = logging.getLogger("truestep")


class IterableSource(StreamSource):
    """The `BatchSource` for a `DataLoader` over an `IterableDataset`.

    Each worker reads its copy of the dataset through a `Lane`. The saved position (the cursor) has
    each worker's own position under "lanes", and the worker whose batch comes next under
    "next_lane".
    """

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec, memory: DataMemory) -> None:
        super().__init__(loader.dataset, spec, memory)
        self._loader, self._workers = loader, max(loader.num_workers, 1)
        self._drop_last = spec.training and loader.drop_last
        self.may_be_read_ahead = loader.num_workers > 0
        self._has_warned = False
        self.batch_size, size = loader.batch_size, loader.batch_size or 1
        self._samples = spec.samples_in_step(size)
        if loader.num_workers and self._samples % size:
            raise InputError(
                f"A stream's workers make whole batches of {size}, of which no number gives the "
                f"{self._samples} samples that samples_per_step asks for. Change batch_size."
            )

    def count_steps(self, epoch: int) -> int | None:
        if not isinstance(self._loader.dataset, Sized):
            return None
        return steps_in(len(self._loader.dataset), self._samples, self._drop_last)

    def rest_of_epoch(self, epoch: int, cursor: Cursor) -> RestOfEpoch | None:
        if not isinstance(self._loader.dataset, Sized):
            return None
        done = sum(lane["samples"] for lane in cursor.get("lanes", ()))
        rest = rest_after(done, len(self._loader.dataset), self._samples, self._drop_last)
        return rest if self.batch_size else RestOfEpoch(rest.steps)

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        return {"batch_size": self._loader.batch_size, "the number of workers": self._workers}

    def _whole_steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        start = cursor or {"lanes": [{"samples": 0}] * self._workers, "next_lane": 0}
        if len(start.get("lanes", ())) != self._workers:
            raise CheckpointError(
                "The run stopped inside an epoch that was read from an iterable dataset with "
                f"num_workers={len(start.get('lanes', ()))}, and it is now "
                f"{self._loader.num_workers}. Finish that epoch with the same workers."
            )
        streams = _WorkerStreams(self._loader, self.spec, epoch, start)
        read = self._from_workers if self._loader.num_workers else self._here
        return read(streams, cursor)

    def _here(self, streams: "_WorkerStreams", cursor: Cursor) -> Iterator[StepBatches]:
        """Yield the steps of a loader without workers, by reading the dataset in this process."""
        size, epoch = self._loader.batch_size or 1, streams.epoch
        count, start = self._samples, streams.start["lanes"][0]["samples"]

        def enter(read: Read) -> Iterator[Any]:
            return self._read(self._epoch_reader(read, loads_samples=True), epoch, cursor)

        def begin() -> StepReader:
            chunks = lane.chunks(count, self._drop_last, enter)
            return StepReader(chunks, lambda chunk: len(chunk.samples), start, per_step=1)

        lane = streams.lane(0)
        reading = self._reading(epoch, start, count, begin)
        while taken := reading.take():
            self._warn_of(lane.mismatch, epoch)
            samples, place, after, note_next = taken[0].item
            parts = self.spec.short_step(0, len(samples), size)
            if len(samples) == count:
                parts = spread(0, count, size, self.spec.batches)
            batches = [
                streams.collate(0, samples[p.start : p.stop], place + p.start) for p in parts
            ]
            step = StepBatches(
                batches,
                {"lanes": [after], "next_lane": 0},
                self._is_end(place + len(samples), len(samples)),
            )
            step.complete_cursor = note_next
            if self._loader.batch_size:
                local = [
                    sample
                    for part in self.spec.for_this_rank(parts)
                    for sample in samples[part.start : part.stop]
                ]
                step = dataclasses.replace(
                    step,
                    sizes=list(map(len, parts)),
                    pool=sample_pool(local.__getitem__, self._loader.collate_fn),
                    is_stacked=self._loader.collate_fn is default_collate,
                    is_cut=len(samples) == count and len(parts[-1]) < size,
                )
            yield step
        self._warn_of(lane.mismatch, epoch)

    def _is_end(self, place: int, in_step: int) -> bool:
        """Return whether the step of `in_step` samples that ends at index `place` is the last.

        That is expected if the step is not full, or if the dataset's length leaves no further step.
        """
        dataset, least = self._loader.dataset, self._samples if self._drop_last else 1
        is_at_length = isinstance(dataset, Sized) and 0 <= len(dataset) - place < least
        return is_at_length or in_step < self._samples

    def _from_workers(self, streams: "_WorkerStreams", cursor: Cursor) -> Iterator[StepBatches]:
        # The dataset in this process only gets `set_epoch`. The workers read copies of it.
        list(
            self._read(
                self._epoch_reader(lambda _: iter(()), loads_samples=False), streams.epoch, cursor
            )
        )
        items, places = self._batches_of_workers(streams), list(streams.start["lanes"])
        per_step = self._samples // (self.batch_size or 1)
        while step := list(itertools.islice(items, per_step)):
            if self._drop_last and len(step) < per_step:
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

    def _batches_of_workers(self, streams: "_WorkerStreams") -> Iterator[tuple[Any, int, Cursor]]:
        """Yield each batch of an epoch, with its worker's id and that worker's position after it.

        Every epoch starts new workers. To emulate `persistent_workers`, each then loads the dataset
        state with which the same worker ended the previous epoch.
        """
        epoch, record = streams.epoch, self._memory.record
        goes_on = self.spec.training and self._loader.persistent_workers
        if record and goes_on:
            states = record.worker_states.get(epoch, [])
            streams.states = states if len(states) == self._workers else [{}] * self._workers
        ends: list[States] = [{}] * self._workers
        loader = workers.worker_loader(self._loader, streams, not self.spec.device.is_host)
        for item in workers.start(loader):
            if isinstance(item, _End):
                ends[item.worker] = item.states
                self._warn_of(item.mismatch, epoch)
                self._check_nothing_is_lost(item.changing)
            elif item is not None:
                self._warn_of(item[3], epoch)
                yield item[0], item[1], item[2]
        if record and goes_on:
            record.worker_states[epoch + 1] = ends

    def _warn_of(self, mismatch: Mismatch | None, epoch: int) -> None:
        if mismatch is Mismatch.OTHER_ORDER:
            self._memory.warn_of_other_order(epoch)
        elif mismatch is Mismatch.CHANGED_STREAM:
            self._memory.warn_of_changed_stream(self.ordered_by)

    def _check_nothing_is_lost(self, changing: str | None) -> None:
        """Warn once that the attribute `changing` of a worker's dataset resets in every epoch.

        `changing` is the path of state that reading changed and no `state_dict` saves. None gives
        no warning.
        """
        if changing and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "A pass changes %s%s, but each epoch's workers get a new copy of the dataset, "
                "even with persistent_workers. If it is to go on from epoch to epoch, give it "
                "state_dict and load_state_dict.",
                type(self.ordered_by).__name__,
                changing,
            )


@dataclasses.dataclass
class _End:
    """A worker's last message in an epoch, with the final state of its copy of the dataset."""

    worker: int
    mismatch: Mismatch | None
    states: States = dataclasses.field(default_factory=dict)
    changing: str | None = None


class _WorkerStreams(IterableDataset[Any]):
    """A wrapper of an iterable dataset that yields each worker's batches, with their positions.

    A worker yields (batch, worker id, position after the batch, `Mismatch` or None), and finally an
    `_End`.

    Attributes:
        states: The dataset's states with which each worker starts. None without
            `persistent_workers`.
    """

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec, epoch: int, start: Cursor) -> None:
        self.users_dataset: Any = loader.dataset
        self.epoch, self.start, self._spec = epoch, start, spec.for_workers()
        self.states: list[States] | None = None
        self._collate, self._batch_size = loader.collate_fn, loader.batch_size
        self._drop_last = spec.training and loader.drop_last

    def __iter__(self) -> Iterator[Any]:
        info = get_worker_info()
        assert info is not None
        worker, dataset, lane = info.id, self.users_dataset, self.lane(info.id)
        if worker < self.start["next_lane"]:
            yield None  # A loader starts with worker 0, whose turn in this round has passed.
        states = self.states[worker] if self.states else {}
        unsaved = DataSnapshot(dataset, is_stateful_stream) if self.states else None

        def enter(read: Read) -> Iterator[Any]:
            return pass_from(dataset, states, functools.partial(read, self.epoch))

        chunks = lane.chunks(self._batch_size or 1, self._drop_last, enter)
        for samples, place, after, note_next in chunks:
            note_next()
            yield self.collate(worker, samples, place), worker, after, lane.mismatch
        end = _End(worker, lane.mismatch)
        if unsaved:
            end.states = states_of(dataset, streams=True)
            end.changing = unsaved.change() or unsaved.iterator or unsavable_in(dataset)
        yield end

    def lane(self, worker: int) -> Lane:
        return Lane(self.users_dataset, self._spec, self.epoch, worker, self.start["lanes"][worker])

    def collate(self, worker: int, samples: list[Any], place: int) -> Any:
        self._spec.seeds("collate", self.epoch, worker).apply(place)
        return self._collate(samples if self._batch_size else samples[0])
