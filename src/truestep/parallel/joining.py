"""Forming the process groups of a run, from what its launcher has put in the environment."""

import atexit
import datetime
import os
import secrets
import time
from typing import Any

import torch.distributed as dist

from truestep.devices import Device


def join(device: Device, timeout: datetime.timedelta) -> None:
    """Make the default group, unless the script has, or this process is the only one."""
    if dist.is_initialized() or int(os.environ.get("WORLD_SIZE", "1")) == 1:
        return
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    attempt = _name_attempt(dist.PrefixStore("truestep", store), rank, size, timeout)
    dist.init_process_group(
        device.backend,
        store=dist.PrefixStore(f"truestep/{attempt}", store),
        rank=rank,
        world_size=size,
        timeout=timeout,
    )
    atexit.register(_leave)


def new_host_group(timeout: datetime.timedelta) -> Any:
    """A group for the host's values, which must not queue behind a device's work."""
    return dist.new_group(backend="gloo", timeout=timeout)


def _name_attempt(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """A name that only the ranks now alive know.

    torchrun's store outlives a restart, with the addresses of the dead ranks still in it. Its
    count of restarts can't tell the attempts apart: a machine that comes back counts from 0.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"hello/{rank}", token)
        attempt = store.get(f"answer/{token}").decode()
        store.add(f"heard/{attempt}", 1)
        return attempt
    deadline = time.monotonic() + timeout.total_seconds()
    while (heard := store.add(f"heard/{token}", 0)) < size - 1:
        if time.monotonic() > deadline:
            raise TimeoutError(f"Only {heard + 1} of {size} ranks had started after {timeout}.")
        for key in (f"hello/{other}" for other in range(1, size)):
            if store.check([key]):
                store.set(f"answer/{store.get(key).decode()}", token)
        time.sleep(0.02)
    return token


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
