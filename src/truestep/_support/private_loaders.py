"""The uses of the private names of `DataLoader` and its iterator, which holds the workers."""

from collections.abc import Iterable
from types import FrameType
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.dataloader import _BaseDataLoaderIter


class AwaitedBatch(NamedTuple):
    """The number of the batch that a loader is asked for, and the worker that has to load it."""

    number: int
    worker: int | None = None
    pid: int | None = None


def awaited_batch(frames: Iterable[FrameType]) -> AwaitedBatch | None:
    """Return the batch that another thread waits for, given its frames with the outermost first."""
    for frame in frames:
        if frame.f_code is _BaseDataLoaderIter.__next__.__code__:
            iterator = frame.f_locals.get("self")
            if iterator is None:  # The call has ended meanwhile.
                return None
            tasks = getattr(iterator, "_task_info", None)
            if task := tasks and tasks.get(iterator._rcvd_idx):
                return AwaitedBatch(iterator._num_yielded, task[0], iterator._workers[task[0]].pid)
            return AwaitedBatch(iterator._num_yielded)
    return None


def _workers_hold_a_stream(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and isinstance(loader.dataset, IterableDataset)


def attributes_without_iterator(value: Any) -> dict[str, Any]:
    """Return a copy of `vars(value)`, without the iterator that a `DataLoader` has cached.

    The iterator is kept if its persistent workers read an `IterableDataset`, because their copies
    of the dataset carry state from one epoch to the next.
    """
    if isinstance(value, DataLoader) and not _workers_hold_a_stream(value):
        return {name: item for name, item in vars(value).items() if name != "_iterator"}
    return dict(vars(value))


def persistent_iterator(loader: DataLoader[Any]) -> Any:
    """Return the iterator that holds the loader's persistent workers, or None if there is none."""
    return loader._iterator if loader.persistent_workers else None


def renew_workers(loader: DataLoader[Any]) -> None:
    """Make the loader start new workers next time, unless they read an `IterableDataset`."""
    if loader.persistent_workers and not _workers_hold_a_stream(loader):
        loader._iterator = None
