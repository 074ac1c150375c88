"""Dataloader workers that ignore stop signals, so that the training process has time to save."""

import contextlib
import functools
import inspect
import itertools
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Callable, Iterator
from multiprocessing import forkserver, resource_tracker, util
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from truestep._support import worker_stacks
from truestep._support.private_loaders import persistent_iterator
from truestep._support.tensors import pinnable
from truestep._support.tree import map_tensors

STOP_SIGNALS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGINT)
SHUTDOWN_SECONDS = 5
"""How long a worker that is not needed any more may take to exit, before it is forced to."""


def worker_loader(
    loader: DataLoader[Any], source: Dataset[Any], pin_memory: bool, **options: Any
) -> DataLoader[Any]:
    """Return a loader with the worker settings of `loader`, which yields `source`'s items as is."""
    return DataLoader(
        source,
        batch_size=None,
        collate_fn=functools.partial(map_tensors, pinnable) if pin_memory else _unchanged,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        timeout=loader.timeout,
        multiprocessing_context=loader.multiprocessing_context,
        worker_init_fn=functools.partial(_show_users_dataset, loader.worker_init_fn),
        pin_memory=pin_memory,
        generator=torch.Generator(),
        **options,
    )


def start(loader: DataLoader[Any]) -> Iterator[Any]:
    """Return `iter(loader)`, with workers that ignore stop signals for as long as they are needed.

    Job schedulers and Ctrl-C signal the whole process group. If the workers died of that, the
    training process would raise before it had saved.
    """
    if not loader.num_workers or persistent_iterator(loader) is not None:
        return iter(loader)
    released, release = multiprocessing.Pipe(duplex=False)
    # At exit this runs before `multiprocessing` sends the workers SIGTERM and waits for them. It is
    # registered before they start, because an error or a second Ctrl-C may end this function early.
    at_exit = util.Finalize(None, _release, (released, release), exitpriority=0)
    users_start = loader.worker_init_fn
    loader.worker_init_fn = functools.partial(
        _ignore_signals, released, worker_stacks.answers(), users_start
    )
    try:
        with _blocked(loader):
            items: Iterator[Any] = iter(loader)
        if inspect.isgenerator(items):  # A subclass's, which starts the workers at its first item.
            items = _chained(list(itertools.islice(items, 1)), items)
    finally:
        loader.worker_init_fn = users_start
    owner = items if (lasting := persistent_iterator(loader)) is None else lasting
    util.Finalize(owner, _release, (released, release, at_exit))
    return items


def _chained(first: list[Any], rest: Iterator[Any]) -> Iterator[Any]:
    yield from first
    yield from rest


def _release(released: Connection, release: Connection, at_exit: Any = None) -> None:
    """Tell the workers, through their pipe, to stop ignoring signals and to exit.

    They poll the message without reading it, so that one message reaches all of them. The pipe's
    end `released` is an argument so that it stays open until then. The finalizer `at_exit` is
    cancelled only after the message is sent, since Ctrl-C may interrupt this function too.
    """
    release.send_bytes(b"")
    if at_exit is not None:
        at_exit.cancel()


@contextlib.contextmanager
def _blocked(loader: DataLoader[Any]) -> Iterator[None]:
    """Block the stop signals while workers start, which protects them until they have handlers."""
    # Start these first: the resource tracker unblocks the signals as it starts, and a fork server
    # would keep them blocked in all its later children.
    method = (loader.multiprocessing_context or multiprocessing).get_start_method()
    if method != "fork":
        (forkserver if method == "forkserver" else resource_tracker).ensure_running()
    before = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def _ignore_signals(
    released: Connection, stacks: Connection, users_start: Callable[[int], None] | None, worker: int
) -> None:
    """Make this worker ignore stop signals, and then call the user's `worker_init_fn`.

    The worker obeys them again once the training process writes to the pipe `released`. A handler
    is used because programs that the worker starts would inherit SIG_IGN or a signal mask. The
    worker writes its stack to the pipe `stacks` when the watchdog asks.
    """
    pid = os.getpid()

    def handle(number: int, frame: Any) -> None:
        if os.getpid() != pid:  # A fork that the dataset has made.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        elif released.poll():
            os._exit(0)

    def end_if_stuck() -> None:
        # PyTorch's watchdog misses a parent that was killed before the worker had begun.
        parent: Any = multiprocessing.parent_process()
        wait([released, parent.sentinel])
        time.sleep(SHUTDOWN_SECONDS)
        os._exit(0)

    for number in STOP_SIGNALS:
        signal.signal(number, handle)
    worker_stacks.offer(stacks)
    threading.Thread(target=end_if_stuck, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    if users_start is not None:
        users_start(worker)


def _show_users_dataset(users_start: Callable[[int], None] | None, worker: int) -> None:
    """Make `get_worker_info().dataset` the user's dataset, and call the user's init function."""
    info: Any = get_worker_info()
    object.__setattr__(info, "dataset", info.dataset.users_dataset)
    if users_start is not None:
        users_start(worker)


def _unchanged(item: Any) -> Any:
    return item
