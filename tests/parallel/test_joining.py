"""Making, sharing and ending process groups."""

import contextlib
import subprocess
import sys
import types

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from benchmarks import two_nodes
from support import launched, ranks
from truestep.parallel.ranks import Ranks


def test_further_trainers_hold_no_more_handles_or_threads(tmp_path):
    assert ranks.run(2, launched.left_by_further_trainers, tmp_path) == [set(), set()]


@pytest.mark.parametrize("group", [None, "gloo"], ids=["the trainer's group", "the script's group"])
def test_timeout_seconds_ends_the_wait_for_a_silent_rank(group):
    waiting, _ = ranks.outcomes(2, launched.wait_for_a_silent_rank, group)
    assert "Timed out waiting 3000ms" in str(waiting)
    assert "Rank 1 does not answer" in str(waiting)
    assert "silent for 0:00:03" in " ".join(waiting.__notes__)


def test_only_the_scripts_own_timeout_outlasts_the_default():
    asked = {}, {"timeout_seconds": 90}
    assert ranks.run(2, launched.timeouts, 7200, *asked)[0] == [7200, 90]
    assert ranks.run(2, launched.timeouts, None, *asked[::-1])[0] == [90, 600]


@pytest.mark.parametrize("failure", ["error", "sys.exit"])
def test_the_group_is_destroyed_only_after_a_clean_end(failure, tmp_path):
    for destroyed in ranks.run(
        2, launched.destroys_at_exit, tmp_path, ["finish", "signal", failure]
    ):
        assert destroyed == {"finish": True, "signal": True, failure: False}


@pytest.mark.parametrize(("last_line", "has_failed"), [("pass", "False"), ("1 / 0", "True")])
def test_an_exception_outside_train_is_a_failure_too(last_line, has_failed):
    program = "import atexit; from truestep._support.launcher import has_failed\n"
    program += f"atexit.register(lambda: print(has_failed())); {last_line}"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout.strip() == has_failed


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_weights_that_are_on_gpu_0_are_broadcast_from_the_ranks_own(monkeypatch):
    """NCCL refuses two ranks on one GPU, which is where `network.cuda()` leaves them."""
    second = object.__new__(Ranks)
    second.size, second.device = 2, types.SimpleNamespace(location=torch.device("cuda:1"))
    second._group, sent = None, []
    monkeypatch.setattr("torch.distributed.broadcast", lambda t, *_, **__: sent.append(t.device))
    with FakeTensorMode():
        second.broadcast_([torch.empty(2, 3, device="cuda:0")])
    assert sent == [torch.device("cuda:1")]


@pytest.fixture
def namespaces():
    """The names of two network namespaces, and the address of the first."""
    with contextlib.ExitStack() as made:
        try:
            prefixes, address = made.enter_context(two_nodes.namespaces())
        except (OSError, subprocess.CalledProcessError):
            pytest.skip("needs root and iproute2, to make two network namespaces")
        yield [prefix[-1] for prefix in prefixes], address


def test_machines_whose_names_are_loopback_find_each_other(namespaces, tmp_path):
    found = ranks.run(2, launched.train_in_namespace, *namespaces, tmp_path)
    assert found == [("link0", launched.STEPS)] * 2


def test_a_rank_that_torchrun_can_restart_does_not_wait_for_a_lost_machine(namespaces):
    survivor, _ = ranks.outcomes(2, launched.lose_a_machine, *namespaces, seconds=120)
    assert "Connection timed out" in str(survivor)


def test_an_earlier_failure_in_the_store_is_not_taken_for_the_cause():
    survivor, _ = ranks.outcomes(2, launched.fail_and_restart)
    assert "Another rank has died" in " ".join(survivor.__notes__)
    assert "ZeroDivisionError" not in str(survivor)
