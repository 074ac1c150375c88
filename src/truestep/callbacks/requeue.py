"""Putting a SLURM job back in the queue when its time is nearly up."""

import logging
import os
import shutil
import signal
import subprocess

from truestep._support import launcher
from truestep.checkpoint.resume import on_every_rank
from truestep.errors import CheckpointError
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


def check_requeue(trainer: Trainer) -> None:
    """Refuse, before training, a job that the warning would not requeue."""
    if job := _job():
        on_every_rank(trainer, lambda: _check(job) if trainer.rank == 0 else None)
    elif trainer.rank == 0:
        logger.info("requeue=True has no effect outside a SLURM job.")


def requeue_if_warned(trainer: Trainer) -> None:
    """Call it on every rank, once the checkpoint is saved."""
    job = _job()
    if job is None:
        return
    warned = any(trainer.gather(trainer.caught_signal == signal.SIGUSR1))
    if trainer.rank == 0 and warned:
        try:
            _scontrol("requeue", job)
            logger.warning("Job %s is back in the queue.", job)
        except CheckpointError as error:
            logger.warning("%s Submit the job again to go on.", error)
    elif trainer.rank == 0:
        logger.warning(
            "Job %s is not requeued: only SIGUSR1 does that, since scancel must be able to end "
            "it. For a warning of the time limit, use #SBATCH --signal=USR1@120.",
            job,
        )
    # Under --kill-on-bad-exit, a rank that left now would have rank 0 killed too soon.
    trainer.gather(None)


def _job() -> str | None:
    # One task of an array has the id of the whole array, and would requeue all the others.
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _check(job: str) -> None:
    if shutil.which("scontrol") is None:
        raise CheckpointError("requeue=True needs SLURM's scontrol. Put it on the PATH.")
    handed_on = os.environ.get("TORCHELASTIC_SIGNALS_TO_HANDLE", "")
    if launcher.under_torchrun() and "SIGUSR1" not in handed_on:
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
    if done.returncode > 0:  # Below 0, the SIGTERM that follows a requeue has reached it.
        raise CheckpointError(f"`{' '.join(command)}` failed: {done.stderr.strip()}.")
    return done.stdout
