"""srun, torchrun and --nproc: forming the job, and saving when the launcher is signalled.

The tasks get the variables that srun sets, and a stand-in for scontrol. `benchmarks/slurm.py` runs
a real SLURM.
"""

import contextlib
import dataclasses
import os
import signal
from pathlib import Path

import pytest
import torch

import truestep as ts
from support import launched, ranks, tiny
from support.command import refusal
from support.processes import python
from truestep.checkpoint import InUse, open_storage, read_weights
from truestep.checkpoint.storage import restarts
from truestep.devices import resolve_device

ROOT = Path(__file__).parents[2]
JOB = f"{launched.__file__}:Job"
SCONTROL = """\
#!/bin/sh
if [ "$1" = show ]; then echo "JobId=$3 $JOB_FACTS"; exit; fi
echo "$@" $(ls "$CHECKPOINTS") >> "$CALLS"
"""


def task_variables(rank, joined=True):
    names = ("PROCID", "LOCALID", "STEP_NUM_TASKS", "NTASKS", "GTIDS", "JOB_ID", "STEP_ID")
    values = (rank, rank, 2, 2, "0,1", 41, 0)
    variables = {f"SLURM_{name}": str(value) for name, value in zip(names, values, strict=True)}
    return variables | ({"MASTER_ADDR": "127.0.0.1"} if joined else {})


@pytest.fixture
def calls(tmp_path, monkeypatch):
    """Gives each call that changed the job, with the checkpoints that there were at that time."""
    (tmp_path / "scontrol").write_text(SCONTROL)
    (tmp_path / "scontrol").chmod(0o755)
    (tmp_path / "calls").touch()
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("CALLS", str(tmp_path / "calls"))
    monkeypatch.setenv("CHECKPOINTS", str(tmp_path / "run"))
    monkeypatch.setenv("JOB_FACTS", "Requeue=1 BatchFlag=1")
    return lambda: (tmp_path / "calls").read_text().splitlines()


def ended(*processes):
    """The exit statuses, and all that they and their children printed before they ended."""
    output = "".join(process.communicate(timeout=120)[0] for process in processes)
    return [process.returncode for process in processes], output


def srun(folder, *events, **variables):
    command = ("-m", "support.launched", folder, *events)
    with ranks.reserved_port() as port:
        shared = os.environ | {"MASTER_PORT": str(port)} | variables
        return ended(*(python(*command, env=shared | task_variables(rank)) for rank in range(2)))


def saved_steps(folder):
    return sorted(int(path.name[5:]) for path in folder.glob("step-*"))


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (task_variables(1), (1, 2, 1, 2)),
        (task_variables(1) | {"SLURM_LOCALID": "0", "SLURM_GTIDS": "1"}, (1, 2, 0, 1)),
        (task_variables(1, joined=False), (0, 1, 0, 1)),
        ({"SLURM_NTASKS": "2", "SLURM_PROCID": "0", "MASTER_ADDR": "127.0.0.1"}, (0, 1, 0, 1)),
        (task_variables(1) | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1"}, (5, 8, 1, 1)),
    ],
    ids=["srun", "a task a node", "sweep", "batch script without srun", "torchrun inside srun"],
)
def test_placement(variables, place, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert dataclasses.astuple(ts.placement()) == place


@pytest.mark.parametrize(
    ("variables", "visible", "index"),
    [
        (task_variables(1), 4, 1),
        (task_variables(1), 1, 0),
        (task_variables(1, joined=False), 4, 1),
        (task_variables(1, joined=False), 1, 0),
        (task_variables(1, joined=False) | {"SLURM_LOCALID": "5"}, 2, 1),
        (task_variables(1, joined=False) | {"RANK": "2", "LOCAL_RANK": "2"}, 4, 2),
    ],
    ids=["srun", "its own GPU", "sweep", "sweep, its own GPU", "sweep, shared GPUs", "torchrun"],
)
def test_each_task_takes_another_of_the_gpus_that_it_sees(variables, visible, index, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: visible)
    assert resolve_device("cuda").location == torch.device("cuda", index)


def test_a_warned_job_saves_requeues_once_and_ends_as_an_unbroken_one(calls, tmp_path):
    statuses, output = srun(tmp_path / "run", "3:1:SIGUSR1")
    assert statuses == [138, 138], output
    assert calls() == ["requeue 41 step-00000003"]
    statuses, output = srun(tmp_path / "run")
    assert statuses == [0, 0] and "rank 1 of 2 has finished" in output
    assert len(calls()) == 1
    ranks.run(2, launched.train, tmp_path / "unbroken")
    tiny.assert_identical(read_weights(tmp_path / "run"), read_weights(tmp_path / "unbroken"))


def test_a_warning_after_training_requeues_only_this_task_of_an_array(calls, tmp_path):
    array = {"SLURM_ARRAY_JOB_ID": "41", "SLURM_ARRAY_TASK_ID": "7"}
    statuses, output = srun(tmp_path / "run", "after:0:SIGUSR1", "after:1:SIGUSR1", **array)
    assert statuses == [0, 0], output
    assert calls() == ["requeue 41_7 step-00000008"]


@pytest.mark.parametrize(
    ("event", "status", "reason"),
    [("3:0:SIGTERM", 143, "only SIGUSR1 asks"), ("begin:0:SIGUSR1", 138, "before it took a step")],
)
def test_a_job_that_was_cancelled_or_took_no_step_is_not_requeued(
    event, status, reason, calls, tmp_path
):
    statuses, output = srun(tmp_path / "run", event)
    assert (statuses, calls()) == ([status, status], [])
    assert output.count(reason) == 1


@pytest.mark.parametrize(
    ("variables", "repair"),
    [
        ({"JOB_FACTS": "Requeue=0 BatchFlag=1"}, "Add #SBATCH --requeue"),
        ({"PATH": ""}, "needs SLURM's scontrol"),
        ({"TORCHELASTIC_RUN_ID": "1"}, "--signals-to-handle"),
    ],
)
def test_a_job_that_could_not_requeue_is_refused(variables, repair, calls, tmp_path, monkeypatch):
    trainer = tiny.trainer_for(tiny.mlp())
    for name, value in (variables | {"SLURM_JOB_ID": "41"}).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(ts.CheckpointError, match=repair):
        trainer.train(1, launched.loader(), callbacks=[ts.Checkpoint(tmp_path, requeue=True)])
    assert trainer.global_step == 0


def test_the_tasks_of_a_sweep_stay_apart_and_are_told_once_how_to_join(calls, tmp_path):
    command = ("-m", "support.launched")
    tasks = [
        python(*command, tmp_path / str(task), env=os.environ | task_variables(task, joined=False))
        for task in range(2)
    ]
    statuses, output = ended(*tasks)
    assert statuses == [0, 0] and output.count("rank 0 of 1 has finished") == 2
    assert output.count("export MASTER_ADDR=") == 1


def test_the_manual_shows_the_batch_file():
    batch_file = (ROOT / "examples" / "job.sbatch").read_text()
    assert f"```sh\n{batch_file}```" in (ROOT / "docs" / "clusters.md").read_text()


def test_ranks_save_and_end_when_sigusr1_kills_torchrun(tmp_path):
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    with ranks.reserved_port() as port:
        torchrun += (f"--master-port={port}", "-m", "support.launched")
        statuses, output = ended(python(*torchrun, tmp_path, "3:0:launcher-SIGUSR1"))
    assert statuses == [-signal.SIGUSR1], output
    assert saved_steps(tmp_path) == [3]


def nproc(folder, event, *options, **variables):
    """Ranks that outlive a failed one get less time than a save takes."""
    program = "import sys; from truestep.cli import launch, main; launch.GRACE_SECONDS = 0.2\n"
    program += "import signal; signal.signal(signal.SIGHUP, signal.SIG_DFL)\n"  # Undoes nohup.
    program += "launch.MAX_RESTARTS = 1; sys.exit(main(sys.argv[1:]))"
    command = ("-c", program, "train", JOB, "--nproc=2", "--out", folder, *options)
    (status,), output = ended(python(*command, env=os.environ | {"EVENTS": event} | variables))
    return status, output


@pytest.mark.parametrize(("name", "expected"), [("SIGUSR1", 138), ("SIGKILL", -9)])
def test_nproc_has_its_ranks_save_however_long_that_takes(name, expected, tmp_path):
    status, output = nproc(tmp_path, f"3:0:launcher-{name}")
    assert status == expected, output
    assert saved_steps(tmp_path / "checkpoints") == [3]


def test_nproc_names_the_rank_that_was_killed(tmp_path):
    status, output = nproc(tmp_path, "3:1:SIGKILL")
    assert status == 137 and output.endswith("error: rank 1 was killed by SIGKILL.\n")
    assert output.count("Restarting the ranks") == 1 and "Traceback" not in output


def test_nproc_restarts_a_killed_job_which_ends_as_an_unbroken_one(tmp_path):
    options = ("--max-steps=6", "checkpoint.every_steps=2", "checkpoint.background=false")
    (once := tmp_path / "once").touch()
    status, output = nproc(tmp_path / "killed", "5:1:SIGKILL", *options, ONCE=str(once))
    assert status == 0, output
    assert "rank 1 was killed by SIGKILL. Restarting the ranks (1 of 1)" in output
    assert "step-00000004" in output and saved_steps(tmp_path / "killed/checkpoints")[-1] == 6
    assert nproc(tmp_path / "whole", "", *options)[0] == 0
    killed, whole = (read_weights(tmp_path / run / "checkpoints") for run in ("killed", "whole"))
    tiny.assert_identical(killed, whole)


@pytest.mark.parametrize(
    ("events", "expected"),
    [("3:1:NO_SUCH_SIGNAL", 1), ("3:1:SIGHUP", 129), ("3:1:launcher-SIGTERM 3:1:SIGKILL", 137)],
    ids=["an exception", "a rank is told to stop", "killed after a pre-emption"],
)
def test_nproc_restarts_no_job_that_has_raised_or_was_told_to_stop(events, expected, tmp_path):
    status, output = nproc(tmp_path, events)
    assert status == expected and "Restarting" not in output, output


@pytest.mark.parametrize("variable", ["TORCHELASTIC_MAX_RESTARTS", "SLURM_RESTART_COUNT"])
def test_only_a_restart_waits_for_the_lock_of_the_earlier_start(variable, tmp_path, monkeypatch):
    with contextlib.ExitStack() as earlier:
        earlier.enter_context(open_storage(tmp_path).held())
        with pytest.raises(InUse), open_storage(tmp_path).held():
            pass
        monkeypatch.setenv(variable, "1")
        with monkeypatch.context() as patch, pytest.raises(InUse):
            patch.setattr(restarts, "HANDOVER_SECONDS", 0.1)
            open_storage(tmp_path).held().__enter__()
        monkeypatch.setattr(restarts.logger, "warning", lambda *_: earlier.close())
        with open_storage(tmp_path).held():
            pass


def test_nproc_is_refused_where_srun_has_started_the_ranks(monkeypatch):
    for name, value in task_variables(0).items():
        monkeypatch.setenv(name, value)
    assert "srun has already started the ranks" in refusal("train", "demo", "--nproc=2")
