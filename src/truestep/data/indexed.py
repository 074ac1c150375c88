"""Batches from a `DataLoader` over a map-style dataset."""

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate

from truestep.data import workers
from truestep.data.epochs import EpochReader
from truestep.data.fetching import BatchRequest, Fetcher, PendingRequests
from truestep.data.fingerprints import SAMPLED, fingerprint, quick_fingerprint
from truestep.data.memory import DataMemory
from truestep.data.order import Division, EpochOrder, SampleOrder
from truestep.data.parts import parts_with_set_epoch
from truestep.data.source import (
    BatchSource,
    Cursor,
    RestOfEpoch,
    SamplePool,
    ShardSpec,
    StepBatches,
    call_set_epoch,
    rest_after,
    sample_pool,
    with_last,
)
from truestep.data.transforms import Transformed
from truestep.devices.randomness import preserved
from truestep.errors import CheckpointError


class IndexedSource(BatchSource):
    """The `BatchSource` for a map-style dataset, whose order follows from the trainer's seed.

    It uses the loader's dataset, collate function and worker settings, but not its iterator.
    """

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec, memory: DataMemory) -> None:
        self._loader, self._order = loader, SampleOrder(loader, spec)
        super().__init__(self._order.sampler, spec, memory)
        self.shuffles, self.division = self._order.is_random, self._order.division
        self.steady = self.division.batch_size is not None or not self._samplers_with_set_epoch()
        self.dataset, self.batch_size = loader.dataset, self.division.batch_size
        self._drawn: tuple[int, EpochOrder] | None = None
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
        self._fetcher = Fetcher(loader, dataset, spec)
        self._table: TensorDataset | None = None
        if batched and _is_plain_tensors(dataset) and loader.collate_fn is default_collate:
            self._table = dataset
        self._requests = PendingRequests()
        self._workers: DataLoader[Any] | None = None

    def count_steps(self, epoch: int) -> int | None:
        parts = self._samplers_with_set_epoch()
        if not parts and not (self.spec.samples and self.batch_size is None):
            return self._order.count_steps()
        before = self._orders().snapshot()  # Counting must leave no trace in the order.
        try:
            call_set_epoch(parts, epoch, self.spec.seed)
            return self._order.count_steps()
        finally:
            before.restore()

    def rest_of_epoch(self, epoch: int, cursor: Cursor) -> RestOfEpoch | None:
        if not self._order.is_sized:
            return None
        done, length, division = cursor.get("samples", 0), cursor.get("length"), self.division
        if length is None or division.step_size is None:
            with self.orders_aside() as draw:
                order = self.continued(draw(epoch), epoch, cursor)
            length = len(order.keys)
        if division.step_size is None:
            steps = order.count_steps(done, None, division)
            end = order.places_of_step(steps - 1, done, division).stop if steps else done
            return RestOfEpoch(steps, end - done, done)
        rest = rest_after(done, length, division.step_size, division.drop_last)
        return rest if self._loader.batch_sampler is not None else RestOfEpoch(rest.steps)

    def _samplers_with_set_epoch(self) -> list[Any]:
        return parts_with_set_epoch(self._order.samplers, behind_wrappers=False)

    def _outer_parts(self) -> list[Any]:
        return [self._loader.dataset, *self._order.samplers]

    def _orders(self) -> EpochReader:
        return self._epoch_reader(
            self._order.chunks,
            loads_samples=False,
            fingerprinted=self._some_rows,
            ignored=self._loader.dataset,
        )

    def _some_rows(self, chunk: Any) -> list[Any]:
        """Return the length and about 32 keys of `chunk`, a sampler's output, for fingerprinting.

        The keys are mapped through any subsets, so that an unseeded split changes the fingerprint.
        """
        some = chunk[:: len(chunk) // SAMPLED + 1]
        some = some.tolist() if isinstance(some, Tensor) else some
        if self.division.batch_size is None:
            some = [key for batch in some for key in list(batch)[:1]]
        return [len(chunk), *self._rows_of(some)]

    def _rows_of(self, keys: list[Any]) -> list[Any]:
        """Map the sampler's `keys` through any nested `Subset`s to the inner dataset's keys."""
        for subset in self._subsets:
            keys = [subset.indices[key] for key in keys]
        return keys

    def _draw(self, epoch: int, cursor: Cursor) -> EpochOrder:
        """Return an epoch's order of samples, running the sampler if the order is not cached.

        Training caches it, since a sampler may give another order if it is iterated again.
        """
        if self._drawn is not None and self._drawn[0] == epoch and self.spec.training:
            self._drawn = epoch, self.continued(self._drawn[1], epoch, cursor)
            return self._drawn[1]
        order = self._memory.opened(self.ordered_by, epoch) if self.spec.training else None
        if order is None:
            self._drawn, is_counted = None, self._has_sized_batch_sampler and self.steady
            if self.spec.training and self._memory.record and is_counted:
                self._memory.record.note_batches(len(self._order.sampler))
            order = EpochOrder(self._order, self._read(self._orders(), epoch, cursor))
            if self.spec.training and self._memory.record and is_counted:
                self._memory.record.batches = len(order.first_chunk)
        order = self.continued(order, epoch, cursor)
        if self.spec.training:
            self._memory.keep_open(self.ordered_by, epoch, order)
            self._drawn = epoch, order
        self._fetcher.begin(epoch)
        return order

    @property
    def _has_sized_batch_sampler(self) -> bool:
        return self.batch_size is None and self._order.is_sized

    def _mark(self, order: EpochOrder) -> int:
        return quick_fingerprint(self._some_rows(order.first_chunk))

    def continued(self, order: EpochOrder, epoch: int, cursor: Cursor) -> EpochOrder:
        """Return the order in which `epoch` goes on from `cursor`.

        A batch sampler's order may depend on its batch size. If that order has changed, the samples
        that are done are taken out of the new batches, so that each sample still comes once.
        """
        order = order.original or order
        if not (cursor.get("done") and self._has_sized_batch_sampler):
            return order
        if cursor.get("is_regrouped") or cursor["order"] != self._mark(order):
            return order.after(cursor["done"]) or order
        return order

    @contextlib.contextmanager
    def orders_aside(self) -> Iterator[Callable[[int], EpochOrder]]:
        """Yield a function that returns any epoch's order of samples, without affecting training.

        The sampler is reset to its state at the start of training, and restored on exit. So the
        function must be called with increasing epochs.
        """
        orders = self._orders()
        with contextlib.ExitStack() as exits:
            coming: int | None = None

            def draw(epoch: int) -> EpochOrder:
                nonlocal coming
                if self._drawn is not None and self._drawn[0] == epoch:
                    return self._drawn[1]
                if coming is None:
                    coming = exits.enter_context(self._memory.rewound(orders))
                    exits.callback(self._set_trainings_epoch)
                for earlier in () if self._order.is_stateless else range(coming, epoch):
                    collections.deque(orders.read(earlier), maxlen=0)
                coming = epoch + 1
                return EpochOrder(self._order, orders.read(epoch))

            yield draw

    def divisions_in(self, epoch: int) -> list[tuple[int, Division]]:
        """Return (first sample index, `Division`) for each batch and step size used in `epoch`.

        There are several if those sizes were changed in the middle of the epoch.
        """
        record = self._memory.record
        changes = {0: self.division}
        for then, place, *division in record.divisions if record else ():
            if then <= epoch:
                changes[place if then == epoch else 0] = Division(*division)
        return list(changes.items())

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        order, start = self._draw(epoch, cursor), cursor.get("samples", 0)
        facts = {"the number of samples": order.length, "batch_size": self.division.batch_size}
        steps = itertools.islice(order.steps(start, self.division), 1)
        first = [batch for step in steps for batch in step[:1]]
        with preserved():
            batches = list(map(self._fetcher.__getitem__, self._requests_for(epoch, order, first)))
        return facts | {"the hash of the first batch": fingerprint(batches)}

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        order, start = self._draw(epoch, cursor), cursor.get("samples", 0)
        length, mark = order.length, self._mark(order)
        if cursor and cursor.get("length") != length:
            raise CheckpointError(
                f"The run stopped inside an epoch of {cursor.get('length') or 'streamed'} samples, "
                f"and the data now has {length or 'no length'}. Finish that epoch on the same data."
            )
        if cursor.get("order", mark) != mark and order.original:
            self._memory.warn_of_other_batches(epoch)
        elif cursor.get("order", mark) != mark:
            self._memory.warn_of_other_order(epoch)
        regrouped = {"is_regrouped": True, "done": cursor["done"]} if order.original else {}
        if self.spec.training and self._memory.record:
            self._memory.record.note_division(epoch, start, self.division)
        steps, steps_to_load = itertools.tee(order.steps(start, self.division))
        places = (batch for step in steps_to_load for batch in self.spec.for_this_rank(step))
        batches = self._load(epoch, order, places)
        seeds, batched = self.spec.seeds("draws", epoch), self._loader.batch_sampler is not None
        try:
            for step, last in with_last(steps):
                local = self.spec.for_this_rank(step)
                after = {"samples": step[-1].stop, "length": length, "order": mark} | regrouped
                yield StepBatches(
                    [next(batches) for _ in local],
                    after,
                    last=last,
                    seeds=[seeds[batch.start] for batch in local] if self.transform else (),
                    sizes=list(map(len, local)) if batched else (),
                    pool=self._pool(epoch, order, local) if batched else None,
                    is_stacked=self._loader.collate_fn is default_collate,
                    is_cut=order.cuts_batches(step, self.division),
                    complete_cursor=functools.partial(_note_done, order, after)
                    if self._has_sized_batch_sampler
                    else None,
                )
        finally:
            if not self._loader.persistent_workers:
                self._workers = None

    def _pool(self, epoch: int, order: EpochOrder, local: Sequence[range]) -> SamplePool:
        """Return a function that reloads chosen samples of a step, and collates them as a batch.

        `local` has the range of indices in the epoch for each of this rank's batches in the step.
        The function's indices count through those samples from 0.
        """

        def load(number: int) -> Any:
            place = list(itertools.chain(*local))[number]
            (request,) = self._requests_for(epoch, order, [range(place, place + 1)])
            (sample,) = self._fetcher.samples_of(request)
            return sample

        return sample_pool(load, self._loader.collate_fn)

    def close(self) -> None:
        super().close()
        self._workers = None

    def _load(self, epoch: int, order: EpochOrder, places: Iterable[range]) -> Iterator[Any]:
        """Return an iterator over the batches with the given ranges of indices in the epoch."""
        if self._table is not None and order.length is not None:
            return self._index(self._table, order, places)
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
            yield BatchRequest(epoch, batch.start, self._rows_of(order.keys_at(batch)))

    def _index(
        self, table: TensorDataset, order: EpochOrder, places: Iterable[range]
    ) -> Iterator[Any]:
        """Yield a `TensorDataset`'s batches with one `index_select` for each tensor.

        That is much faster than looking up each sample and stacking them.
        """
        keys = order.keys
        rows = keys.numpy() if isinstance(keys, Tensor) else np.asarray(keys, dtype=np.int64)
        for subset in self._subsets:
            rows = np.asarray(subset.indices, dtype=np.int64)[rows]
        if rows.min(initial=0) < 0:
            rows = np.where(rows < 0, rows + len(table), rows)
        rows_on = functools.cache(torch.from_numpy(rows).to)
        for batch in places:
            span = slice(batch.start, batch.stop)
            on_host = torch.from_numpy(rows[span])
            yield [
                t.index_select(0, on_host if t.is_cpu else rows_on(t.device)[span])
                for t in table.tensors
            ]


def _note_done(order: EpochOrder, cursor: Cursor, may_read_ahead: bool) -> bool:
    """Add to `cursor` which samples are done. See `StepBatches.complete_cursor`."""
    cursor["done"] = order.pack_first(cursor["samples"])
    return False


def _is_plain_tensors(dataset: Any) -> bool:
    return (
        isinstance(dataset, TensorDataset)
        and type(dataset).__getitem__ is TensorDataset.__getitem__
        and not hasattr(dataset, "__getitems__")
        and all(isinstance(t, Tensor) and t.layout == torch.strided for t in dataset.tensors)
    )
