"""A signal saves the run, whatever its loader and its output are doing."""

import dataclasses
import os
import signal
import sys
import time

import pytest

import truestep as ts
from benchmarks import soak
from support import jobs, ranks, signalled_runs, tiny
from support.jobs import Job
from support.tiny import assert_identical, batches, mlp, trainer_for
from support.waiting import eventually, is_running
from truestep.checkpoint.writer import Writer


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_to_the_process_group_saves_and_exits(number, tmp_path):
    job = Job(workers=2, network={"dropout": 0.2}, checkpoint={"directory": tmp_path})
    signalled = dataclasses.replace(job, event=(0, 4, number))
    assert ranks.outcomes(1, jobs.train_one, signalled) == [128 + number]
    resumed, expected = (
        jobs.train_one(job),
        jobs.train_one(dataclasses.replace(job, checkpoint=None)),
    )
    assert_identical(resumed["steps"], expected["steps"][4:])
    assert_identical(resumed["weights"], expected["weights"])


def test_a_signal_inside_an_evaluation(tmp_path):
    assert ranks.outcomes(1, jobs.signalled_in_evaluation, tmp_path / "a", signal.SIGTERM) == [143]
    assert [path.name for path in (tmp_path / "a").glob("step-*")] == ["step-00000005"]
    resumed, expected = (jobs.signalled_in_evaluation(tmp_path / name, None) for name in "ab")
    assert_identical(resumed, expected)


def test_a_second_ctrl_c_interrupts_and_the_handlers_are_restored(tmp_path):
    def twice(trainer):
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)

    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGUSR1)
    before = list(map(signal.getsignal, numbers))
    with pytest.raises(KeyboardInterrupt):
        trainer_for(mlp()).train(
            1, batches(3), callbacks=[ts.Checkpoint(tmp_path), tiny.Steps(1, twice)]
        )
    assert list(map(signal.getsignal, numbers)) == before


def test_kills_exceptions_signals_and_write_errors_at_random_moments(tmp_path):
    counts = soak.soak(tmp_path, kills=4, seed=0, faults=12)
    assert counts["kills"] == 4 and counts["other faults"] >= 12


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        (signalled_runs.with_output_piped, ()),
        (signalled_runs.with_a_stuck_loader, (0,)),
        (signalled_runs.with_a_stuck_loader, (1,)),
        (signalled_runs.with_a_spawned_worker, ()),
    ],
)
def test_sigterm_saves_at_an_awkward_moment(run, arguments, tmp_path):
    assert ranks.outcomes(1, run, tmp_path, *arguments, seconds=120) == [143]
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000002"]
    assert_identical(signalled_runs.train(tmp_path), signalled_runs.train(tmp_path / "unbroken"))


def test_piped_output_arrives_after_a_signal_through_the_users_stream(tmp_path):
    run = signalled_runs.with_a_reader_that_survives
    assert ranks.outcomes(1, run, tmp_path, seconds=120) == [143]
    assert (tmp_path / "log").read_text() == "same stream: True\nafter train\n"


def test_a_program_that_a_worker_starts_can_be_terminated(tmp_path):
    trained = signalled_runs.train(
        tmp_path / "a", happen=signalled_runs.end_a_program, num_workers=1
    )
    assert_identical(trained, signalled_runs.train(tmp_path / "b"))


def test_a_worker_does_not_outlive_a_killed_run(tmp_path):
    assert ranks.outcomes(1, signalled_runs.killed_as_its_worker_starts, tmp_path) == [-9]
    worker = int((tmp_path / "worker").read_text())
    if not eventually(lambda: not is_running(worker)):
        os.kill(worker, signal.SIGKILL)
        pytest.fail("The worker is still there.")


def test_a_run_exits_after_a_second_ctrl_c_while_its_worker_starts(tmp_path):
    run = signalled_runs.interrupted_as_its_worker_starts
    assert ranks.outcomes(1, run, tmp_path, seconds=120) == [1]


def test_in_a_notebook_ctrl_c_saves_and_is_a_keyboard_interrupt(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    with pytest.raises(KeyboardInterrupt):
        signalled_runs.train(tmp_path, tiny.Steps(2, lambda _: signal.raise_signal(signal.SIGINT)))
    assert [path.name for path in tmp_path.glob("step-*")] == ["step-00000002"]


def test_a_write_that_ctrl_c_has_left_running_ends_before_the_next_train(tmp_path, monkeypatch):
    def interrupted(writer):
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Writer, "close", interrupted)
        slow = ts.Checkpoint(tmp_path, every_steps=1, before_commit=lambda: time.sleep(0.5))
        trainer_for(mlp()).train(1, batches(3), callbacks=[slow, tiny.Steps(2, interrupted)])
    steps = tiny.Steps()
    trainer_for(mlp()).train(1, batches(3), callbacks=[steps, ts.Checkpoint(tmp_path)])
    assert steps.column("step") == [2, 3]
