"""The exchange before a step, with and without the sockets between the ranks of one machine."""

import socket
from unittest import mock

import torch.distributed as dist

from truestep.devices import HOST
from truestep.parallel.local_links import link_ranks
from truestep.parallel.ranks import Ranks, RankStatus


def exchanges():
    """Return what arrives and how many collectives that takes, with and then without sockets."""
    ranks = Ranks(HOST, 60)
    status = RankStatus(samples=ranks.rank, stop=ranks.rank == 1, numbers=[ranks.rank / 3])

    def exchange():
        with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as spy:
            arrived = [(s.samples, s.stop, s.numbers) for s in ranks.exchange_status(status)]
        return arrived, spy.call_count

    def with_strangers(value):
        """Connect to this rank's socket before the ranks do, silently and with a wrong password."""
        for greeting in (b"", bytes(16) + b"\2") if isinstance(value, tuple) else ():
            strangers.append(socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET))
            strangers[-1].connect(value[0])
            if greeting:
                strangers[-1].send(greeting)
        return ranks.gather(value)

    def on_another_machine(value):
        is_elsewhere = isinstance(value, tuple) and ranks.rank == 1
        return ranks.gather((f"{value[0]}-elsewhere", value[1]) if is_elsewhere else value)

    seen, strangers = [exchange()], []
    for gather in with_strangers, on_another_machine:
        ranks._links = link_ranks(ranks.rank, ranks.size, gather)
        seen.append(exchange())
    return seen
