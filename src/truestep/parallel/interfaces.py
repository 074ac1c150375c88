"""Choosing the network interface on which gloo listens.

gloo listens at the address of the host's name. Where that is loopback, as in many containers and on
Debian, the other machines would be told to connect to themselves.
"""

import ipaddress
import os
import socket

import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Set GLOO_SOCKET_IFNAME to the interface that leads to the master, if gloo would use loopback.

    Every rank must call this. On the master's machine its name may resolve to loopback too, so the
    ranks there learn its address from the other ranks, through `store`.
    """
    master = _remote_address(_master_of(store))
    store.set(f"master-address/{rank}", master)
    if _VARIABLE in os.environ or _remote_address(socket.gethostname()):
        return
    found = (store.get(f"master-address/{other}").decode() for other in range(size))
    master = master or next(filter(None, found), "")
    if master and (interface := _interface_towards(master)):
        os.environ[_VARIABLE] = interface


def _master_of(store: dist.Store) -> str:
    """Return the master's host name. A group made from a `tcp://` address has no MASTER_ADDR."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "localhost")


def _remote_address(host: str) -> str:
    """Return the host's IP address, or "" if it has none that another machine could use."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    """Return the name of the local network interface through which `address` is reached."""
    import psutil

    with socket.socket(
        socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((address, 1))  # With UDP this picks a route, and sends nothing.
        local = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if any(a.address == local for a in held)), None)
