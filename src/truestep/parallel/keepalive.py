"""Makes a collective fail soon after another rank's machine is lost, so that torchrun can restart.

A killed process's connections are closed for it, but those of a machine that loses its power or its
network just fall silent, and torchrun restarts nothing until a rank fails. TCP's keepalive tells
the two silences apart: the peer's kernel answers it even for a rank that is busy or frozen.
"""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator

from truestep._support import launcher

LOST_SECONDS = 20
"""A machine that has acknowledged no packet for this long is lost."""


@contextlib.contextmanager
def noticing_lost_machines() -> Iterator[None]:
    """Turn keepalive on for the connections made in a `with` block, if torchrun restarts ranks.

    gloo has no option for it. Without restarts, it is better to wait for the network to come back.
    """
    if sys.platform != "linux" or not launcher.torchrun_restarts():
        yield
        return
    before = _connections()
    yield
    for descriptor, _ in _connections() - before:
        # Another thread may have closed the connection meanwhile.
        with contextlib.suppress(OSError), socket.socket(fileno=os.dup(descriptor)) as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            for option, value in (
                (socket.TCP_KEEPIDLE, max(LOST_SECONDS // 4, 1)),
                (socket.TCP_KEEPINTVL, 1),
                (socket.TCP_USER_TIMEOUT, 1000 * LOST_SECONDS),
            ):
                connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _connections() -> set[tuple[int, object]]:
    """Return the file descriptor and the peer's address of each TCP connection of this process."""
    import psutil

    connections = psutil.Process().net_connections("tcp")
    return {(each.fd, each.raddr) for each in connections if each.raddr}
