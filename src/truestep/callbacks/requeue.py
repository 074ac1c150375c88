"""Putting a SLURM job back in the queue when its time is nearly up."""

import functools
import logging
import os
import shutil
import signal
import subprocess
import threading
from typing import Any

from truestep._support import launcher
from truestep.checkpoint.resume import on_every_rank
from truestep.errors import CheckpointError
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")

_has_trained = False
"""Whether this process has taken a step. It is global, since a script may call `train` again."""


def check_requeue(trainer: Trainer) -> None:
    """Raise if SIGUSR1, SLURM's warning of the time limit, could not requeue this job.

    It also installs a handler that requeues on SIGUSR1 outside `train`, where the signal would kill
    a job that is still scoring its result. Call it before `trainer.catch_signals`.
    """
    job = _job()
    if job is None:
        if trainer.rank == 0:
            logger.info("requeue=True has no effect outside a SLURM job.")
        return
    on_every_rank(trainer.gather, lambda: _check(job) if trainer.rank == 0 else None)
    is_main_thread = threading.current_thread() is threading.main_thread()
    if is_main_thread and signal.getsignal(signal.SIGUSR1) == signal.SIG_DFL:
        requeuer = os.getpid() if trainer.rank == 0 else None
        signal.signal(signal.SIGUSR1, functools.partial(_handle_outside_train, job, requeuer))


def note_progress() -> None:
    """Record that this process has taken a step. A job that has taken none is not requeued."""
    global _has_trained
    _has_trained = True


def requeue_if_warned(trainer: Trainer) -> None:
    """Requeue the SLURM job if any rank got SIGUSR1. Call it on every rank, after the save.

    SLURM sends that signal as a warning of the time limit. Other signals don't requeue the job.
    """
    job = _job()
    if job is None:
        return
    warned = any(trainer.gather(trainer.caught_signal == signal.SIGUSR1))
    if trainer.rank == 0 and warned:
        _requeue(job)
    elif trainer.rank == 0:
        logger.warning(
            "Not requeuing job %s: only SIGUSR1 asks for that, so that scancel can end a job. "
            "For a warning of the time limit, use #SBATCH --signal=USR1@120.",
            job,
        )
    # Under --kill-on-bad-exit, a rank that left now would have rank 0 killed too soon.
    trainer.gather(None)


def _handle_outside_train(job: str, requeuer: int | None, *_: Any) -> None:
    """Handle SIGUSR1 outside `train`: requeue the job if this process's id is `requeuer`.

    Other ranks and forked processes ignore the signal, and run until SLURM ends the job.
    """
    if os.getpid() == requeuer:
        _requeue(job)


def _requeue(job: str) -> None:
    if not _has_trained:
        logger.warning(
            "Not requeuing job %s: its time ran out before it took a step, and would again. "
            "Raise --time.",
            job,
        )
        return
    # Logged first, because the SIGTERM that follows a requeue may end this process.
    logger.warning("Putting job %s back in the queue.", job)
    try:
        _scontrol("requeue", job)
    except CheckpointError as error:
        logger.warning("%s Submit the job again to go on.", error)


def _job() -> str | None:
    """Return the id by which `scontrol` knows this job or array task, or None outside SLURM."""
    # One task of an array has the id of the whole array, and would requeue all the others.
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _check(job: str) -> None:
    """Raise if `scontrol` is missing, SIGUSR1 would kill torchrun, or SLURM forbids a requeue."""
    if shutil.which("scontrol") is None:
        raise CheckpointError("requeue=True needs SLURM's scontrol. Put it on the PATH.")
    forwarded_signals = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if launcher.under_torchrun() and "SIGUSR1" not in forwarded_signals:
        raise CheckpointError(
            "requeue=True needs SIGUSR1, which would kill this torchrun. Give torchrun "
            "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1, or let srun start the ranks."
        )
    try:
        facts = _scontrol("show", "job", job).split()
    except CheckpointError as error:  # The controller may be busy, and need not be later.
        logger.warning("Can't tell whether this job may be requeued. %s", error)
        return
    if "BatchFlag=0" in facts:
        logger.warning("requeue=True has no effect: SLURM requeues only jobs made by sbatch.")
    elif "Requeue=0" in facts:
        raise CheckpointError(
            f"requeue=True, but SLURM may not requeue job {job}. Add #SBATCH --requeue."
        )


def _scontrol(*words: str) -> str:
    command = ["scontrol", *words]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode > 0:  # It is negative if the SIGTERM after a requeue killed scontrol.
        raise CheckpointError(f"`{' '.join(command)}` failed: {done.stderr.strip()}.")
    return done.stdout
