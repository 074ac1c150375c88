"""What started this process: torchrun, SLURM's srun, `--nproc`, or nothing."""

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

_failure = threading.Event()


@dataclasses.dataclass(frozen=True)
class Placement:
    """A process's number among those of its run, and among those on its machine."""

    rank: int = 0
    world_size: int = 1
    local_rank: int = 0
    local_world_size: int = 1


def placement() -> Placement:
    """Where the launcher has put this process. It is known before any trainer is made."""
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
    """Which of the visible devices is this rank's. srun may show each task only its own."""
    if _is_separate_task() and "LOCAL_RANK" not in os.environ:
        return _number("SLURM_LOCALID", 0) % max(visible, 1)  # Separate runs may share a GPU.
    return 0 if visible == 1 and _joined_by_srun() else placement().local_rank


def prepare_meeting() -> None:
    """Make sure that MASTER_ADDR and MASTER_PORT say where the ranks of a run meet."""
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
    """How many tasks srun has started. A batch script has SLURM_NTASKS too, yet is alone."""
    return _number("SLURM_STEP_NUM_TASKS", 1)


def under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _joined_by_srun() -> bool:
    return srun_tasks() > 1 and bool(os.environ.get("MASTER_ADDR")) and "RANK" not in os.environ


def _is_separate_task() -> bool:
    """Whether this is one of several tasks of srun that each train on their own."""
    return srun_tasks() > 1 and not os.environ.get("MASTER_ADDR") and "RANK" not in os.environ


def _number(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdecimal():
        raise InputError(f"The environment variable {name} must be a number, got {text!r}.")
    return int(text)


@functools.cache
def tell_separate_tasks_how_to_join() -> None:
    """Say it once, on the first task."""
    if _is_separate_task() and _number("SLURM_PROCID", 0) == 0:
        logger.warning(
            "srun has started %d tasks, and each trains on its own. To make them one run, put "
            'this before srun: export MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" '
            "| head -n 1)",
            srun_tasks(),
        )


@functools.cache
def end_with_launcher() -> None:
    """Send this process SIGTERM if its launcher dies, as plain torchrun does of SIGUSR1.

    Ranks have sessions of their own, and would otherwise train on where nobody can stop them.
    """

    def watch(launcher: int) -> None:
        while os.getppid() == launcher:
            time.sleep(0.5)
        os.kill(os.getpid(), signal.SIGTERM)

    if under_torchrun() or NPROC_INBOX in os.environ:
        threading.Thread(target=watch, args=(os.getppid(),), daemon=True).start()


def note_failure() -> None:
    """This rank has met an error, so the others may be left inside a collective."""
    _failure.set()


def has_failed() -> bool:
    """Whether a failure was noted, or an exception is ending the program."""
    return _failure.is_set() or hasattr(sys, "last_value")
