"""A training script for launchers to start, and what its ranks do in the tests of joining.

    python -m support.launched FOLDER [EVENT...]

An event is "WHEN:RANK:WHAT". WHEN is a step, "begin" or "after". WHAT is a signal for the rank
itself, or after "launcher-" for its launcher. If the variable ONCE names a file, an event happens
only while that file exists, and deletes it.
"""

import atexit
import contextlib
import ctypes
import datetime
import gc
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny
from support.waiting import eventually, is_running, wait_until
from truestep.parallel import keepalive

STEPS = 8


def loader():
    return DataLoader(tiny.dataset(8 * STEPS), 8 // ts.placement().world_size, shuffle=True)


class Events(ts.Callback):
    def __init__(self, events):
        self.events = [event.split(":") for event in events]

    def happen(self, trainer, now):
        for when, rank, what in self.events:
            if (when, int(rank)) == (str(now), trainer.rank):
                if once := os.environ.get("ONCE"):
                    if not Path(once).exists():
                        return
                    Path(once).unlink()
                number = signal.Signals[what.removeprefix("launcher-")]
                os.kill(os.getppid() if what.startswith("launcher-") else os.getpid(), number)
                wait_until(lambda: now == "after" or trainer.caught_signal)

    def on_train_begin(self, trainer):
        self.happen(trainer, "begin")

    def on_step_end(self, trainer, result):
        self.happen(trainer, result.step)


class Job(ts.Recipe):
    """For `truestep train`, with its events in the variable EVENTS. A save takes half a second."""

    def build_network(self, *, pretrained):
        return tiny.mlp()

    def build_loss(self):
        return torch.nn.CrossEntropyLoss()

    def build_optimizer(self, network):
        return torch.optim.SGD(network.parameters(), 0.1)

    def train_data(self):
        return loader()

    def callbacks(self):
        slow = tiny.Calls("on_interrupt", lambda trainer: time.sleep(0.5 * (trainer.rank == 0)))
        return [Events(os.environ["EVENTS"].split()), slow]


def train(folder, *events):
    trainer, events = tiny.trainer_for(tiny.mlp()), Events(events)
    checkpoint = ts.Checkpoint(folder, requeue="SLURM_JOB_ID" in os.environ)
    trainer.train(1, loader(), callbacks=[events, checkpoint])
    events.happen(trainer, "after")
    print(f"rank {trainer.rank} of {trainer.world_size} has finished")


def _own_group(kind):
    """ "no gloo" stands in for NCCL, beside which the trainer needs a gloo group of its own."""
    if kind:
        address = "tcp://{MASTER_ADDR}:{MASTER_PORT}".format_map(os.environ)
        del os.environ["MASTER_ADDR"]
        dist.init_process_group("gloo", address, rank=ts.placement().rank, world_size=2)
    if kind == "no gloo":
        dist.get_backend = lambda group=None: "nccl"


def _handles_and_threads():
    held = {("thread", thread.id) for thread in psutil.Process().threads()}
    for number in (int(path.name) for path in Path("/dev/fd").iterdir()):
        with contextlib.suppress(OSError):  # The listing's descriptor is closed again.
            held.add(("file", number, os.fstat(number).st_ino))
    return held


def left_by_further_trainers(folder):
    """The open files and threads that a second and a third trainer add to those of the first."""
    _own_group("no gloo")

    def train_and_drop(name):
        trainer = tiny.trainer_for(tiny.mlp(), strategy=ts.DataParallel(communicators=2))
        trainer.train(1, loader(), callbacks=[ts.Checkpoint(folder / name)], max_steps=1)
        del trainer
        gc.collect()
        dist.barrier()

    train_and_drop("first")
    first = _handles_and_threads()
    dist.barrier()  # The other rank must not open a connection while this rank looks.
    train_and_drop("second")
    train_and_drop("third")
    # The system still lists a thread for a moment after it has been joined.
    eventually(lambda: _handles_and_threads() <= first)
    return _handles_and_threads() - first


def timeouts(own_seconds, *asked):
    """The default group's timeout after each trainer."""
    if own_seconds:
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=own_seconds))
    found = []
    for options in asked:
        tiny.trainer_for(tiny.mlp(), **options)
        backend = dist.group.WORLD._get_backend(torch.device("cpu"))
        found.append(backend.options._timeout.total_seconds())
    return found


def wait_for_a_silent_rank(group):
    """Rank 1 is silent for as long as rank 0 lives. Only rank 0's timeout is short."""
    _own_group(group)
    warm = tiny.trainer_for(tiny.mlp())  # Slow first calls must not count towards the timeout.
    first_pid = warm.gather(os.getpid())[0]
    trainer = tiny.trainer_for(tiny.mlp(), timeout_seconds=500 if warm.rank else 3)
    if trainer.rank == 1:
        eventually(lambda: not is_running(first_pid))
        os._exit(0)
    trainer.train(1, loader())


def lose_a_machine(names, address):
    """Rank 1's link goes down, so that rank 0 hears nothing more, not even that it has ended."""
    os.environ["TORCHELASTIC_MAX_RESTARTS"], keepalive.LOST_SECONDS = "3", 2
    _enter_namespace(names, address)
    os.environ["GLOO_SOCKET_IFNAME"] = "link0"

    def cut(trainer):
        if trainer.rank == 1:
            subprocess.run(["ip", "link", "set", "link0", "down"], check=True)
            os._exit(0)

    tiny.trainer_for(tiny.mlp()).train(1, loader(), callbacks=[tiny.Steps(2, cut)])


def fail_and_restart():
    """Rank 1 raises in one trainer, and dies in the next, which has the same store."""
    earlier, later = (tiny.trainer_for(tiny.mlp()) for _ in range(2))
    with contextlib.suppress(ZeroDivisionError):
        earlier.train(1, loader(), callbacks=[tiny.Steps(1, lambda _: 1 / 0)])
    later.train(1, loader(), callbacks=[tiny.Steps(2, lambda _: later.rank and os._exit(0))])


def destroys_at_exit(folder, endings):
    """For each way in which `train` may end, whether the exit would destroy the default group."""
    destroyed = {}
    actions = {
        "finish": lambda trainer: None,
        "signal": lambda trainer: signal.raise_signal(signal.SIGTERM),
        "error": lambda trainer: 1 / 0,
        "sys.exit": lambda trainer: sys.exit(1),
    }
    with mock.patch.object(atexit, "register") as register:
        tiny.trainer_for(tiny.mlp())
    (leave,) = (c.args[0] for c in register.call_args_list if "truestep" in c.args[0].__module__)
    for ending in endings:
        callbacks = [tiny.Steps(2, actions[ending]), ts.Checkpoint(folder / ending)]
        try:  # noqa: SIM105
            tiny.trainer_for(tiny.mlp()).train(1, loader(), callbacks=callbacks)
        except (ZeroDivisionError, SystemExit):
            pass
        with mock.patch.object(dist, "destroy_process_group") as destroy:
            leave()
        destroyed[ending] = destroy.called
    return destroyed


def _enter_namespace(names, address):
    """The master knows itself by a loopback address, as it does where its name stands for one."""
    rank = ts.placement().rank
    with Path("/run/netns", names[rank]).open() as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.pop("GLOO_SOCKET_IFNAME", None)
    os.environ["MASTER_ADDR"] = address if rank else "127.0.0.1"


def train_in_namespace(names, address, folder):
    _enter_namespace(names, address)
    with mock.patch("socket.gethostname", return_value="localhost"):
        trainer = tiny.trainer_for(tiny.mlp(), timeout_seconds=120)
        trainer.train(1, loader(), callbacks=[ts.Checkpoint(folder)])
    return os.environ.get("GLOO_SOCKET_IFNAME"), trainer.global_step


if __name__ == "__main__":
    train(*sys.argv[1:])
