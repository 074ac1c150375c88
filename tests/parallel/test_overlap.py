"""A step's small messages travel beside it or among its gradients."""

import pytest
import torch

from support import overlapped_runs, ranks
from support.tiny import assert_identical


@pytest.fixture(scope="module")
def outcomes():
    return ranks.run(2, overlapped_runs.everything)


def test_a_stop_on_one_rank_ends_training_after_that_step_and_loses_nothing(outcomes):
    for own in outcomes:
        for _, then, at_the_end in own["one stops"]:
            assert (then[0][0], at_the_end[0][0]) == (3, 6)
            assert_identical(*then)
            assert_identical(*at_the_end)


def test_a_stop_costs_no_pass(outcomes):
    for own in outcomes:
        for passes, then, _ in (own["all stop"], *own["one stops"]):
            assert passes == then[0][0] == 3


def test_a_count_that_a_hook_has_changed_is_the_one_used(outcomes):
    for own in outcomes:
        (state, rows), (expected_state, expected_rows) = own["changed"]
        assert_identical(state, expected_state)
        assert rows == expected_rows


def test_a_dataset_that_loads_in_the_training_process_is_not_read_early(outcomes):
    assert [own["loaded"][-6:] for own in outcomes] == [[0, 0, 1, 1, 2, 2]] * 2


def test_an_error_in_the_next_step_does_not_cost_this_one(outcomes):
    assert [own["bad count"] for own in outcomes] == [3, 3]


def test_what_travels_among_fp32_gradients_is_not_rounded(outcomes):
    for own in outcomes:
        loss, whole, fine = own["exact"]
        assert loss == 1e300 / 3 + 1e300 / 4
        assert (whole.tolist(), fine.tolist()) == ([2**62 + 1, -3], [1 / 3])


def test_bucket_views_keep_one_copy_of_the_gradients_under_accumulation(outcomes):
    assert [own["memory"] for own in outcomes] == [[1, 4]] * 2


def test_off_gloo_no_all_reduce_is_sparse_or_overlaps_another_groups(outcomes):
    for own in outcomes:
        (on_gloo, allowed), (on_nccl, faults) = own["nccl"]
        assert (allowed, faults) == ({"sparse", "overlap"}, set())
        torch.testing.assert_close(on_nccl, on_gloo)
