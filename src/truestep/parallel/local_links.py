"""Unix sockets between ranks on one machine, for the numbers that they exchange before each step.

gloo hands every collective to other threads and back, which takes several tenths of a millisecond.
A socket that the training thread reads itself takes a tenth of that time.
"""

import array
import contextlib
import secrets
import socket
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist

MOST_RANKS = 16
"""With more ranks, writing to each in turn would be no faster than a collective."""

_MOST_BYTES = 2**16


class LocalLinks:
    """A connection from this rank to each other rank. `peers` has None at this rank's index."""

    def __init__(self, peers: list[socket.socket | None]) -> None:
        self._peers, self._unread = peers, [0] * len(peers)
        for peer in filter(None, peers):
            weakref.finalize(self, peer.close)

    def gather(self, numbers: Sequence[float], timeout_seconds: float) -> list[list[float]]:
        """Send `numbers` to the other ranks, and return each rank's numbers.

        Raises:
            DistError: If a rank has ended, or is silent for `timeout_seconds`.
        """
        messages = [array.array("d", numbers).tobytes()] * len(self._peers)
        try:
            for rank, peer in enumerate(self._peers):
                if peer is not None:
                    if peer.gettimeout() != timeout_seconds:
                        peer.settimeout(timeout_seconds)
                    peer.send(messages[rank], socket.MSG_NOSIGNAL)
                    self._unread[rank] += 1
            for rank, peer in enumerate(self._peers):
                # If Ctrl-C has ended an earlier call, the answer to that call comes first.
                while peer is not None and self._unread[rank]:
                    messages[rank] = peer.recv(_MOST_BYTES)
                    self._unread[rank] -= 1
                    if not messages[rank]:
                        raise ConnectionResetError
        except TimeoutError:
            waited = f"{1000 * timeout_seconds:.0f}ms"
            raise dist.DistError(f"Timed out waiting {waited} for rank {rank}.") from None
        except ConnectionError:
            raise dist.DistError(f"Rank {rank} has closed its connection.") from None
        return [array.array("d", message).tolist() for message in messages]


def link_ranks(rank: int, size: int, gather: Callable[[Any], list[Any]]) -> LocalLinks | None:
    """Connect every two ranks, or return None on all ranks if some can't be. All must call this.

    That is so if they are on several machines or in separate network namespaces, and off Linux.
    """
    if size > MOST_RANKS:
        return None
    # Any local user can see the name and connect, so a rank proves itself by the password.
    name, password = f"\0truestep-{secrets.token_hex(16)}", secrets.token_bytes(16)
    peers: list[socket.socket | None] = [None] * size
    with contextlib.ExitStack() as unless_linked, contextlib.ExitStack() as always:
        address, is_connected = None, False
        with contextlib.suppress(OSError, AttributeError):
            listener = always.enter_context(_new_socket())
            listener.bind(name)
            listener.listen()
            address = name, password
        if not all(addresses := gather(address)):
            return None
        with contextlib.suppress(OSError):
            for lower, (its_name, its_password) in enumerate(addresses[:rank]):
                peers[lower] = peer = unless_linked.enter_context(_new_socket())
                peer.connect(its_name)
                peer.send(its_password + bytes([rank]))
            is_connected = True
        if not all(gather(is_connected)):
            return None
        while None in peers[rank + 1 :]:
            peer = unless_linked.enter_context(listener.accept()[0])
            peer.setblocking(False)  # Every rank's greeting has arrived.
            with contextlib.suppress(OSError):
                if (greeting := peer.recv(len(password) + 1))[:-1] == password:
                    peers[greeting[-1]] = peer
        unless_linked.pop_all()
    return LocalLinks(peers)


def _new_socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
