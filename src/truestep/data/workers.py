"""Loader workers that leave signals to the training process."""

import contextlib
import functools
import os
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)


def worker_loader(
    loader: DataLoader[Any], source: Dataset[Any], pin_memory: bool, **options: Any
) -> DataLoader[Any]:
    """A loader with the workers of `loader`, which hands on each item of `source` as it is."""
    return DataLoader(
        source,
        batch_size=None,
        collate_fn=_unchanged,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        worker_init_fn=functools.partial(_start_worker, loader.worker_init_fn),
        pin_memory=pin_memory,
        generator=torch.Generator(),
        **options,
    )


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Start the workers with the stop signals blocked, which they inherit.

    Schedulers and Ctrl-C signal the whole process group. Workers that died of it would make the
    training process raise before it had saved.
    """
    with _blocked():
        return iter(loader)


@contextlib.contextmanager
def _blocked() -> Iterator[None]:
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _start_worker(users_start: Callable[[int], None] | None, worker: int) -> None:
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_exit_on_parents_signal, daemon=True).start()
    else:  # macOS can't tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    # Users' code looks for its own dataset here.
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.users_dataset)
    if users_start is not None:
        users_start(worker)


def _exit_on_parents_signal() -> None:
    """The loader ends a worker that is stuck with SIGTERM, and that one must get through."""
    while signal.sigwaitinfo([signal.SIGTERM]).si_pid != os.getppid():
        pass
    os._exit(0)


def _unchanged(item: Any) -> Any:
    return item
