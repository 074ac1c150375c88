"""Drawn kinds of state, places, options and stops, against a plain loop and an unbroken run."""

import pytest
import torch

from support import ranks, stateful_jobs
from support.stateful_jobs import KINDS, PLACES, Case
from support.tiny import assert_identical, assert_near

CASES = len(KINDS) * len(PLACES)


def assert_right(seed, outcomes):
    by_hand, unbroken, resumed = outcomes
    try:
        assert_near(unbroken, by_hand)
        assert_identical(resumed, unbroken)
    except AssertionError as error:
        error.add_note(repr(Case.drawn(seed)))
        raise


@pytest.mark.parametrize("seed", range(CASES))
def test_on_one_rank(seed, tmp_path, caplog):
    assert_right(seed, Case.drawn(seed).outcomes(tmp_path))
    assert "state=" not in caplog.text


def test_on_two_ranks(tmp_path):
    for outcomes in ranks.run(2, stateful_jobs.on_two_ranks, range(CASES, 2 * CASES, 3), tmp_path):
        for seed, own in outcomes.items():
            assert_right(seed, own)


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["frozen parameter", "carried tensor", "teacher", "counter"])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_on_a_gpu(kind, bad_step, tmp_path):
    case = Case(kind, "module", True, "read", 2, True, True, bad_step, stop=3)
    case.by_trainer(tmp_path, case.stop, device="cuda")
    assert_near(case.by_trainer(tmp_path, device="cuda"), case.by_hand(1), 1e-4)


def test_buffers_of_any_size_follow_rank_0_but_for_the_local_ones(tmp_path):
    first, second = ranks.run(2, stateful_jobs.with_buffers, tmp_path)
    for case in first:
        for unbroken, resumed in (first[case], second[case]):
            assert_identical(resumed, unbroken)
        (own, _), (other, _) = first[case], second[case]
        assert torch.equal(own["book"], other["book"]) and own["loss"] == other["loss"]
        assert not torch.equal(own["carried"], other["carried"])
        assert own["tally"] != other["tally"]


@pytest.mark.cuda
@pytest.mark.parametrize("kind", ["frozen parameter", "carried tensor", "counter"])
def test_the_sink_replays_only_what_needs_no_python(kind, replays, caplog):
    case = Case(kind, "module", False, "known", 1, False, False, None, stop=3, sizes=1)
    assert_near(case.by_trainer(device="cuda", sink=True), case.by_hand(1), 1e-4)
    assert bool(replays) == (kind == "frozen parameter") != ("held is changed by" in caplog.text)
