"""Runs that get a signal at an awkward moment. Each needs a process group of its own."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import torch
from torch.utils.data import DataLoader, Dataset

import truestep as ts
from support import tiny
from truestep.data import workers
from truestep.training import signals


class Samples(Dataset):
    """Calls `happen()` as it loads the first sample of the third batch."""

    def __init__(self, happen=int):
        self.happen = happen

    def __len__(self):
        return 24

    def __getitem__(self, index):
        if index == 8:
            self.happen()
        return torch.full((tiny.FEATURES,), index / 24), index % tiny.CLASSES


def train(folder, *callbacks, happen=int, **options):
    trainer, loader = tiny.trainer_for(tiny.mlp()), DataLoader(Samples(happen), 4, **options)
    trainer.train(1, loader, callbacks=[*callbacks, ts.Checkpoint(folder)])
    return tiny.snapshot(trainer)


def signal_the_group(*_):
    os.killpg(0, signal.SIGTERM)


def with_output_piped(folder):
    """As under `| tee log`, where the signal ends `tee` too."""
    reader = subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True)
    sys.stdout = reader.stdin
    signalling = tiny.Steps(2, lambda _: (signal_the_group(), reader.wait()))
    printing = tiny.Steps(2, lambda _: print("the user's line", flush=True))
    train(folder, signalling, printing, ts.LossMonitor())


def with_a_reader_that_survives(folder):
    """As under `| tee -i log`."""
    with (folder / "log").open("w") as log:
        reader = subprocess.Popen(
            ["cat"], stdin=subprocess.PIPE, stdout=log, text=True, start_new_session=True
        )
    sys.stdout = reader.stdin
    printing = tiny.Steps(2, lambda _: print("same stream:", sys.stdout is reader.stdin))
    try:
        train(folder, tiny.Steps(2, signal_the_group), printing)
    finally:
        print("after train", flush=True)
        sys.stdout = sys.__stdout__
        reader.communicate()


def with_a_stuck_loader(folder, num_workers):
    def stick():
        while not (folder / "second step").exists():
            time.sleep(0.01)
        time.sleep(0.1)
        signal_the_group()
        time.sleep(600)

    signals.LOADER_SECONDS, workers.SHUTDOWN_SECONDS = 0.3, 0.1
    torch.utils.data._utils.MP_STATUS_CHECK_INTERVAL = 0.5  # how long a worker gets to exit
    noting = tiny.Steps(2, lambda _: (folder / "second step").touch())
    train(folder, noting, happen=stick, num_workers=num_workers)


def with_a_spawned_worker(folder):
    def signal_and_look(trainer):
        signal_the_group()
        time.sleep(0.3)
        assert multiprocessing.active_children()

    train(folder, tiny.Steps(2, signal_and_look), num_workers=1, multiprocessing_context="spawn")


def interrupted_as_its_worker_starts(folder):
    """A first Ctrl-C arrives just before the worker is forked, and a second just after."""
    os.register_at_fork(
        before=lambda: signal.getsignal(signal.SIGINT)(signal.SIGINT, None),
        after_in_parent=lambda: signal.raise_signal(signal.SIGINT),
    )
    try:
        train(folder, num_workers=1)
    except KeyboardInterrupt as error:
        sys.last_value = error  # As for an uncaught error. Its frames keep the workers' iterator.
        return len(multiprocessing.active_children())


def end_a_program():
    with subprocess.Popen(["sleep", "120"]) as program:
        program.terminate()
    assert program.returncode == -signal.SIGTERM


def killed_as_its_worker_starts(folder):
    """PyTorch's own watch then takes the process that adopts the worker for its parent."""
    parent = psutil.Process()

    def kill_parent():
        Path(folder, "worker").write_text(str(os.getpid()))
        parent.kill()
        while os.getppid() == parent.pid:
            time.sleep(0.01)

    workers.SHUTDOWN_SECONDS = 0.1
    train(folder, num_workers=1, worker_init_fn=lambda _: kill_parent())
