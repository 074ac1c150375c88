import socket
import sys
from unittest import mock

import pytest
import torch.distributed as dist

from support import links, ranks
from truestep.parallel.local_links import LocalLinks

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The sockets are Linux's.")


def test_ranks_of_one_machine_need_no_collective_and_others_get_the_same_by_one():
    arrived = [(rank, rank == 1, [rank / 3]) for rank in range(3)]
    assert ranks.run(3, links.exchanges) == [[(arrived, 0), (arrived, 0), (arrived, 1)]] * 3


def test_an_exchange_that_was_interrupted_does_not_shift_the_later_ones():
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    first, second = LocalLinks([None, near]), LocalLinks([far, None])
    interrupted = mock.patch.object(socket.socket, "recv", side_effect=KeyboardInterrupt)
    for each, number in (first, 1), (second, 2), (second, 4):
        with interrupted, pytest.raises(KeyboardInterrupt):
            each.gather([number], 60)
    assert first.gather([3], 60) == [[3], [4]]
    far.close()
    with pytest.raises(dist.DistError, match="Rank 1 has closed its connection"):
        first.gather([5], 60)
