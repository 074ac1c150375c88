"""The uses of a `DataLoader`'s private names."""

from typing import Any

from torch.utils.data import DataLoader, IterableDataset


def _workers_hold_a_stream(loader: DataLoader[Any]) -> bool:
    return loader.persistent_workers and isinstance(loader.dataset, IterableDataset)


def attributes_without_iterator(value: Any) -> dict[str, Any]:
    """`vars(value)`, without the iterator that a loader keeps of a pass that is over."""
    if isinstance(value, DataLoader) and not _workers_hold_a_stream(value):
        return {name: item for name, item in vars(value).items() if name != "_iterator"}
    return dict(vars(value))


def persistent_iterator(loader: DataLoader[Any]) -> Any:
    """What holds the loader's persistent workers, or None if none is running."""
    return loader._iterator if loader.persistent_workers else None


def renew_workers(loader: DataLoader[Any]) -> None:
    """Have the next pass start new workers, unless the persistent ones go on with a stream."""
    if loader.persistent_workers and not _workers_hold_a_stream(loader):
        loader._iterator = None
