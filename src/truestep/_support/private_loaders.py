"""The uses of `DataLoader`'s private `_iterator`, which holds its persistent workers."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset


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
