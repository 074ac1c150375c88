"""Forming the process groups of a run, from the environment variables that its launcher has set."""

import atexit
import datetime
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from truestep._support import launcher, private
from truestep.devices import Device
from truestep.parallel.interfaces import choose_gloo_interface
from truestep.parallel.keepalive import noticing_lost_machines
from truestep.parallel.local_links import LocalLinks, link_ranks

TIMEOUT_SECONDS = 600

# Both are keyed by the default group, which a script may destroy and make again.
_made_here: "weakref.WeakSet[Any]" = weakref.WeakSet()
_shared_groups: "weakref.WeakKeyDictionary[Any, dict[Any, Any]]" = weakref.WeakKeyDictionary()


def join(device: Device, timeout: datetime.timedelta) -> None:
    """Make the default process group, unless it exists or this process is the only one.

    A group that the user's script has made keeps its timeout, unless `timeout` is not the default.
    """
    launcher.end_with_launcher()
    if dist.is_initialized():
        if dist.group.WORLD in _made_here or timeout.total_seconds() != TIMEOUT_SECONDS:
            private.set_group_timeout(timeout)
    elif launcher.placement().world_size > 1:
        _make_default_group(device, timeout)
    else:
        launcher.tell_separate_tasks_how_to_join()


@noticing_lost_machines()
def new_host_group(timeout: datetime.timedelta) -> Any:
    """Return a new gloo group of all ranks, for CPU values that must not wait for a device."""
    if "gloo" not in dist.get_backend():
        choose_gloo_interface(private.default_store(), dist.get_rank(), dist.get_world_size())
    return dist.new_group(backend="gloo", timeout=timeout)


def shared_group(purpose: str, timeout: datetime.timedelta, *, on_host: bool = False) -> Any:
    """Return the group of all ranks for `purpose`, which is made at the first call.

    Later trainers reuse it, since each group holds sockets and threads.
    """
    groups = _shared_groups.setdefault(dist.group.WORLD, {})
    if (key := (purpose, timeout, on_host)) not in groups:
        with noticing_lost_machines():
            groups[key] = new_host_group(timeout) if on_host else dist.new_group(timeout=timeout)
    return groups[key]


def shared_subgroup(members: list[list[int]], timeout: datetime.timedelta, backend: Any) -> Any:
    """Divide the ranks into the groups that `members` lists, and return this rank's group.

    Later trainers reuse the groups. A `backend` of None is the default group's backend.
    """
    groups = _shared_groups.setdefault(dist.group.WORLD, {})
    if (key := (repr(members), timeout, backend)) not in groups:
        with noticing_lost_machines():
            groups[key], _ = dist.new_subgroups_by_enumeration(members, timeout, backend)
    return groups[key]


def shared_links(gather: Callable[[Any], list[Any]]) -> LocalLinks | None:
    """Return the sockets between all ranks, or None unless they are on one machine.

    Later trainers reuse the sockets.
    """
    groups = _shared_groups.setdefault(dist.group.WORLD, {})
    if "links" not in groups:
        groups["links"] = link_ranks(dist.get_rank(), dist.get_world_size(), gather)
    return groups["links"]


@noticing_lost_machines()
def _make_default_group(device: Device, timeout: datetime.timedelta) -> None:
    launcher.prepare_meeting()
    place = launcher.placement()
    store, rank, size = next(
        dist.rendezvous("env://", place.rank, place.world_size, timeout=timeout)
    )
    attempt = _name_attempt(dist.PrefixStore("truestep", store), rank, size, timeout)
    store = dist.PrefixStore(f"truestep/{attempt}", store)
    choose_gloo_interface(store, rank, size)
    dist.init_process_group(
        device.backend, store=store, rank=rank, world_size=size, timeout=timeout
    )
    _made_here.add(dist.group.WORLD)
    atexit.register(_leave)


def _name_attempt(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> str:
    """Agree with the other ranks on a random name for this start, to prefix its keys in the store.

    torchrun's store outlives a restart, with the addresses of the dead ranks still in it. Its count
    of restarts can't tell the starts apart: a machine that comes back counts from 0.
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
    """Destroy the default group at exit, unless this rank has failed.

    Destroying an NCCL group waits for its collectives, which a failure may leave unfinished.
    PyTorch aborts a group that is still there when the process ends.
    """
    if dist.is_initialized() and not launcher.has_failed():
        dist.destroy_process_group()
