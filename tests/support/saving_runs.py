"""Small runs that save, for the tests of checkpoints."""

import functools
import multiprocessing
import os
import signal
import time

import torch

from support import jobs, tiny
from support.tiny import batches, mlp, snapshot, trainer_for
from truestep.checkpoint import resume
from truestep.checkpoint.format import Reader


def trainer(network=None):
    return trainer_for(network or mlp(batchnorm=True), metrics={"acc"}, ema=True)


def run(folder, steps, callbacks=(), network=None, going_on=None, **options):
    """Train up to that step, saving every second one. `going_on` is a trainer to go on with."""
    used = going_on or trainer(network)
    checkpoint = folder.checkpoint(**{"every_steps": 2} | options)
    used.train(None, batches(20), max_steps=steps, callbacks=[*callbacks, checkpoint])
    return used


@functools.cache
def unbroken(steps):
    """The state after that many steps without a checkpoint."""
    used = trainer()
    used.train(None, batches(20), max_steps=steps)
    return snapshot(used)


def assert_resumes(folder, after, until):
    """That the folder's run goes on after that step, to the bits of an unbroken one."""
    steps = tiny.Steps()
    resumed = run(folder, until, [steps])
    assert steps.column("step") == list(range(after + 1, until + 1))
    tiny.assert_identical(snapshot(resumed), unbroken(until))


def cut(file):
    file.write_bytes(file.read_bytes()[:-20])


def change(file):
    data = bytearray(file.read_bytes())
    data[len(data) // 2] ^= 1
    file.write_bytes(bytes(data))


def lose(file):
    file.unlink()


def with_variables(variables, function, *args):
    """In a new process: those that point an S3 client at the test's server."""
    os.environ.update({k: v for k, v in variables.items() if k.startswith("AWS_")})
    return function(*args)


def with_a_changed_shard(job, folder, variables):
    """Train, damage rank 1's last shard and train again, noting the files that this rank checks."""
    with_variables(variables, jobs.train_one, job)
    if torch.distributed.get_rank() == 0:
        change(folder / "step-00000004/rank-00001.safetensors")
    torch.distributed.barrier()
    checked, verify = set(), Reader.verify
    Reader.verify = lambda reader, names: (checked.update(names), verify(reader, names))
    return jobs.train_one(job) | {"checked": checked}


def in_a_folder_of_its_own(parent):
    resume.SHARING_SECONDS = 0.2
    return jobs.train_one(jobs.Job(checkpoint={"directory": parent / os.environ["RANK"]}))


def killed_after_a_fork(folder):
    def fork_and_die(trainer):
        started = multiprocessing.Event()
        fork = multiprocessing.Process(target=lambda: (started.set(), time.sleep(600)))
        fork.start()
        started.wait()
        (folder / "fork").write_bytes(b"%d" % fork.pid)
        signal.raise_signal(signal.SIGKILL)

    run(folder, 2, [tiny.Steps(1, fork_and_die)])
