"""What the environment says about this process's launcher: torchrun, SLURM's srun or `--nproc`."""

import dataclasses
import functools
import logging
import os
import signal
import sys
import threading
import time
import zlib

from truestep.errors import InputError

logger = logging.getLogger("truestep")

NPROC_INBOX = "TRUESTEP_LAUNCHER_INBOX"
"""Set by `--nproc`, to the folder in which its ranks leave their errors."""

FROM_ANY_RANK = {"from_any_rank": True}
"""The `extra` of a log record that the command line shows even if it is not from rank 0."""

_failure = threading.Event()


@dataclasses.dataclass(frozen=True)
class Placement:
    """A process's position among the ranks of its run, and among the ranks on its machine.

    Attributes:
        rank: The process's index among all ranks, from 0.
        world_size: The number of ranks in the run.
        local_rank: The process's index among the ranks on its machine, from 0.
        local_world_size: The number of ranks on its machine.
    """

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def placement() -> Placement:
    """Return this process's rank and local rank, as its launcher has set them.

    It reads the environment of `torchrun`, `srun` or `--nproc`, so it works before a trainer or a
    process group exists. A process without a launcher is rank 0 of 1.
    """
    if _joined_by_srun():
        return Placement(
            rank=_number("SLURM_PROCID", 0),
            world_size=srun_tasks(),
            local_rank=_number("SLURM_LOCALID", 0),
            local_world_size=len(os.environ.get("SLURM_GTIDS", "").split(",")),
        )
    return Placement(
        rank=_number("RANK", 0),
        world_size=_number("WORLD_SIZE", 1),
        local_rank=_number("LOCAL_RANK", 0),
        local_world_size=_number("LOCAL_WORLD_SIZE", 1),
    )


def device_index(visible: int) -> int:
    """Return the index of this rank's device, among the `visible` devices that the process sees.

    That is the local rank, unless srun shows each task a single device.
    """
    if _is_separate_task() and "LOCAL_RANK" not in os.environ:
        return _number("SLURM_LOCALID", 0) % max(visible, 1)  # Separate runs may share a GPU.
    return 0 if visible == 1 and _joined_by_srun() else placement().local_rank


def prepare_meeting() -> None:
    """Make sure that the environment has what the ranks need to form a process group.

    Under srun, a missing MASTER_PORT is derived from the job's and the step's ids. Otherwise this
    raises `InputError` if RANK, MASTER_ADDR or MASTER_PORT is not set.
    """
    if _joined_by_srun():
        # The same for all tasks, and unlike that of another job on the same machine.
        step = f"{os.environ.get('SLURM_JOB_ID')}.{os.environ.get('SLURM_STEP_ID')}"
        os.environ.setdefault("MASTER_PORT", str(20_000 + zlib.crc32(step.encode()) % 10_000))
    elif unset := [n for n in ("RANK", "MASTER_ADDR", "MASTER_PORT") if not os.environ.get(n)]:
        raise InputError(
            f"WORLD_SIZE is {placement().world_size}, but the environment lacks "
            f"{' and '.join(unset)}. Start the ranks with torchrun or srun, or unset WORLD_SIZE."
        )


def srun_tasks() -> int:
    """Return how many tasks srun has started, or 1 without srun.

    SLURM_NTASKS won't do, since it is also set in a batch script, which is a single process.
    """
    return _number("SLURM_STEP_NUM_TASKS", 1)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def torchrun_restarts() -> bool:
    """Return whether torchrun may start the ranks again after a failure."""
    return _number("TORCHELASTIC_MAX_RESTARTS", 0) > 0


def may_be_restart() -> bool:
    """Return whether a launcher may have started this job before, and left some of it running.

    torchrun's count of restarts doesn't say, since it is 0 on a machine that comes back.
    """
    return torchrun_restarts() or _number("SLURM_RESTART_COUNT", 0) > 0


def _joined_by_srun() -> bool:
    """Return whether this is one of several tasks of srun that form one run."""
    return srun_tasks() > 1 and bool(os.environ.get("MASTER_ADDR")) and "RANK" not in os.environ


def _is_separate_task() -> bool:
    """Return whether this is one of several tasks of srun that each train separately."""
    return srun_tasks() > 1 and not os.environ.get("MASTER_ADDR") and "RANK" not in os.environ


def _number(name: str, default: int) -> int:
    """Return the environment variable `name` as an integer, or `default` if it is not set."""
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"The environment variable {name} must be a number, got {text!r}.")
    return int(text)


@functools.cache
def tell_separate_tasks_how_to_join() -> None:
    """Warn once, on the first task, if srun's tasks train separately for lack of MASTER_ADDR."""
    if _is_separate_task() and _number("SLURM_PROCID", 0) == 0:
        logger.warning(
            "srun has started %d tasks, and each trains on its own. To make them one run, put "
            'this before srun: export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" '
            "| head -n 1)",
            srun_tasks(),
        )


@functools.cache
def end_with_launcher() -> None:
    """Start a thread that sends this process SIGTERM if torchrun or `--nproc` dies.

    Plain torchrun dies of SIGUSR1, for example. Each rank has a separate session, so it would
    otherwise go on training where no signal to the launcher can stop it.
    """

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if under_torchrun() or NPROC_INBOX in os.environ:
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def note_failure() -> None:
    """Record that this rank has met an error, which may leave the others inside a collective."""
    _failure.set()


def has_failed() -> bool:
    """Return whether `note_failure` was called, or an uncaught exception is ending the program."""
    return _failure.is_set() or hasattr(sys, "last_value")
