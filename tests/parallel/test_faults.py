"""Checkpoints, signals and failures across ranks."""

import dataclasses
import functools
import shutil
import signal

import pytest

import truestep as ts
from support import jobs, ranks
from support.jobs import Job
from support.tiny import assert_identical, assert_near
from truestep.checkpoint import read_weights

STRATEGIES = {
    "data parallel": ts.DataParallel(),
    "sharded": ts.Sharded(block_parameters=60),
    "local": ts.LocalSGD(3),
}
RANDOM = Job(
    optimizer="AdamW",
    network={"batchnorm": True, "dropout": 0.2},
    options={"amp_level": "O2", "loss_scale": 2**18},
)


def saving(job, folder, **checkpoint):
    return dataclasses.replace(job, checkpoint={"directory": folder, **checkpoint})


def with_event(job, *event):
    return dataclasses.replace(job, event=event)


@functools.cache
def unbroken(strategy):
    return ranks.run(2, jobs.train_one, dataclasses.replace(RANDOM, strategy=STRATEGIES[strategy]))


def assert_ends_as_unbroken(results, strategy, first_step):
    for resumed, expected in zip(results, unbroken(strategy), strict=True):
        assert not isinstance(resumed, Exception), resumed
        for part in ("weights", "ema", "scores"):
            assert_identical(resumed[part], expected[part])
        assert resumed["steps"][0]["step"] in first_step
        assert_identical(resumed["steps"], expected["steps"][resumed["steps"][0]["step"] - 1 :])


@pytest.mark.parametrize("save_on", ["main", "rank"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_killed_run_ends_as_an_unbroken_one(strategy, save_on, tmp_path):
    job = dataclasses.replace(RANDOM, strategy=STRATEGIES[strategy])
    job = saving(job, tmp_path, every_steps=4, save_on=save_on)
    survivor, killed = ranks.outcomes(2, jobs.train_one, with_event(job, 1, 14, signal.SIGKILL))
    assert killed == -signal.SIGKILL
    assert isinstance(survivor, RuntimeError)
    # The kill may have cut the background write of step 12 short.
    assert_ends_as_unbroken(ranks.run(2, jobs.train_one, job), strategy, first_step=(10, 13))
    if save_on == "main":
        assert_identical(read_weights(tmp_path), dict(unbroken(strategy)[0]["weights"]))
        assert_identical(read_weights(tmp_path, ema=True), dict(unbroken(strategy)[0]["ema"]))


def test_resume_is_exact_on_three_ranks(tmp_path):
    """Unlike two, three ranks add in an order that depends on the buckets."""
    job = Job(ts.DataParallel(bucket_mb=3e-4), epochs=1)
    legs = {
        "whole": job,
        "first": dataclasses.replace(saving(job, tmp_path), max_steps=4),
        "rest": saving(job, tmp_path),
    }
    results = ranks.run(3, jobs.train_each, legs)[0]
    assert_identical(results["rest"]["weights"], results["whole"]["weights"])


def test_sigterm_on_one_rank_saves_on_all(tmp_path):
    job = saving(RANDOM, tmp_path)
    assert ranks.outcomes(2, jobs.train_one, with_event(job, 1, 5, signal.SIGTERM)) == [143, 143]
    assert_ends_as_unbroken(ranks.run(2, jobs.train_one, job), "data parallel", first_step=(6,))


def test_separate_copies_resume_from_the_newest_step_that_all_hold(tmp_path):
    job = saving(RANDOM, tmp_path, every_steps=2, save_on="rank")
    ranks.run(2, jobs.train_one, dataclasses.replace(job, max_steps=6))
    shutil.rmtree(tmp_path / "rank-00001" / "step-00000006")
    assert_ends_as_unbroken(ranks.run(2, jobs.train_one, job), "data parallel", first_step=(5,))


def test_checkpoints_move_between_ranks_and_strategies(tmp_path):
    """Within one epoch: sharded on 2, then on 3, data parallel on 2, sharded again, and alone."""
    job, sharded = saving(Job(optimizer="AdamW", epochs=1), tmp_path), STRATEGIES["sharded"]
    legs = [(2, sharded, 2), (3, sharded, 4), (2, "auto", 5), (3, sharded, 7), (1, "auto", None)]
    seen = []
    for size, strategy, until in legs:
        leg = dataclasses.replace(job, strategy=strategy, max_steps=until)
        results = ranks.run(size, jobs.train_one, leg)
        seen += [index for result in results for batch in result["seen"] for index in batch]
    assert sorted(seen) == list(range(101))
    alone = jobs.train_one(dataclasses.replace(job, checkpoint=None))
    assert_near(results[0]["weights"], alone["weights"])
    assert_near(results[0]["ema"], alone["ema"])


@pytest.mark.parametrize("strategy", ["data parallel", "local"])
def test_one_rank_with_half_the_batch_goes_on_at_the_next_sample(strategy, tmp_path):
    job = saving(Job(epochs=1), tmp_path)
    first = dataclasses.replace(job, strategy=STRATEGIES[strategy], max_steps=4)
    results = ranks.run(2, jobs.train_one, first)
    results.append(jobs.train_one(dataclasses.replace(job, batch_size=6)))
    seen = [index for result in results for batch in result["seen"] for index in batch]
    assert sorted(seen) == list(range(101))


def test_an_exception_on_one_rank_is_the_cause_on_the_others():
    cause, other = ranks.outcomes(2, jobs.train_one, Job(event=(1, 2, "raise")))[::-1]
    assert isinstance(cause, ZeroDivisionError)
    assert "Rank 1 failed with ZeroDivisionError: a bug in a callback" in str(other)


def test_ranks_that_differ_are_refused_by_name(tmp_path):
    expected = {
        "settings": "settings: clip_grad is ['ClipNorm(limit=1.0)'] on rank 0",
        "network": "network: body.0.bias is",
        "optimizer": "optimizer: SGD group 0",
        "length": "the number of samples is 101 on rank 0 and 102 on rank 1",
        "values": "the hash of the first batch",
        "stream": "data_is_sharded=True",
        "folder": "rank 1 can't see what rank 0 writes",
    }
    for refusals in ranks.run(2, jobs.refusals, tmp_path):
        for name, text in expected.items():
            assert text in str(refusals[name])
