"""The network interface on which gloo listens.

gloo listens at the address of the host's name. Where that is loopback, as in many containers and
on Debian, the other machines are told to connect to themselves.
"""

import ipaddress
import os
import socket

import torch.distributed as dist

_VARIABLE = "GLOO_SOCKET_IFNAME"


def choose_gloo_interface(store: dist.Store, rank: int, size: int) -> None:
    """Name the interface that leads to the master, if gloo's own choice would be loopback.

    Every rank must call it. The master's name may be loopback on its own machine too, so the
    ranks there ask the others at which address they found it.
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
    """A script that makes its group from a `tcp://` address needs no MASTER_ADDR."""
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    if isinstance(store, dist.TCPStore):
        return store.host
    return os.environ.get("MASTER_ADDR", "localhost")


def _remote_address(host: str) -> str:
    """The host's address, or "" if it has none that another machine could use."""
    try:
        address = str(socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)[0][4][0])
    except socket.gaierror:
        return ""
    return "" if ipaddress.ip_address(address).is_loopback else address


def _interface_towards(address: str) -> str | None:
    import psutil

    with socket.socket(
        socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM
    ) as probe:
        probe.connect((address, 1))  # With UDP this picks a route, and sends nothing.
        own = probe.getsockname()[0]
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, held in interfaces if any(a.address == own for a in held)), None)
