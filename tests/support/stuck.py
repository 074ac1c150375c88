"""Jobs in which a rank stands still, and what the watchdog says about them."""

import contextlib
import logging
import os
import signal
import threading
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truestep as ts
from support import tiny
from support.waiting import eventually, wait_until


class Messages(logging.Handler):
    """The watchdog's messages. A file, if given, is made at the first that has `word`."""

    def __init__(self, file=None, word="stuck"):
        super().__init__()
        self.texts, self.file, self.word = [], file, word

    def emit(self, record):
        if "watchdog" in record.pathname:
            self.texts.append(record.getMessage())
            if self.file and self.word in self.texts[-1]:
                self.file.touch()


@contextlib.contextmanager
def messages(*arguments):
    logging.getLogger("truestep").addHandler(handler := Messages(*arguments))
    try:
        yield handler.texts
    finally:
        logging.getLogger("truestep").removeHandler(handler)


class Obstacle:
    """Sleeps until the file `release` exists, if the last rank gets to the part of the job."""

    def __init__(self, part, release):
        self.part, self.release = part, release

    def __call__(self, part):
        place, deadline = ts.placement(), time.monotonic() + 120
        if part == self.part and place.rank == place.world_size - 1:
            while not self.release.exists() and time.monotonic() < deadline:
                time.sleep(0.5)  # The obstacle


class Samples(Dataset):
    def __init__(self, obstacle, part):
        self.rows, self.obstacle, self.part = tiny.dataset(32), obstacle, part

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        if index >= 16:
            self.obstacle(self.part)
        return self.rows[index]


class Network(nn.Linear):
    def __init__(self, obstacle):
        super().__init__(tiny.FEATURES, tiny.CLASSES)
        self.obstacle, self.steps = obstacle, lambda: 0

    def forward(self, x):
        y = super().forward(x)
        if self.training and self.steps() == 2:
            self.obstacle("forward")
            y.register_hook(lambda _: self.obstacle("backward"))
        return y


class Uploads(ts.Callback):
    def __init__(self, obstacle):
        self.obstacle = obstacle

    def on_step_end(self, trainer, result):
        if result.step == 2:
            self.obstacle("hook")


def train(part, folder, timeout_seconds, *, own_loop=False, start_method=None):
    """Four steps, an evaluation and a save, which stop in `part` until `folder/go` exists."""
    torch.manual_seed(0)
    obstacle, size = Obstacle(part, folder / "go"), 8 // ts.placement().world_size
    trainer = tiny.trainer_for(network := Network(obstacle), timeout_seconds=timeout_seconds)
    network.steps = lambda: trainer.global_step
    workers = {"num_workers": 2, "multiprocessing_context": start_method} if start_method else {}
    loader = DataLoader(Samples(obstacle, "data"), size, **workers)
    callbacks = [Uploads(obstacle)]
    if part == "save":
        callbacks.append(ts.Checkpoint(folder / "run", before_commit=lambda: obstacle("save")))
    if own_loop:
        with trainer.running(callbacks):
            for batch in loader:
                trainer.step(batch)
    else:
        trainer.train(1, loader, callbacks=callbacks)
    trainer.eval(DataLoader(Samples(obstacle, "eval"), size))
    return network.state_dict()


def _warm_up():
    """Slow first calls must not count towards a short timeout."""
    trainer = tiny.trainer_for(tiny.mlp())
    trainer.train(1, DataLoader(tiny.dataset(8), 2))
    return trainer


def time_out(part, folder, start_method):
    """The error gets the rank's messages. The last rank goes on once rank 0 has its error."""
    _warm_up().gather(None)
    with messages() as texts:
        try:
            train(part, folder, 8, start_method=start_method)
        except RuntimeError as error:
            (folder / "go").touch()
            error.texts, error.hides_gloo = texts, error.__suppress_context__
            raise


def freeze_rank_0(folder):
    """Rank 0, which holds the store, is stopped until rank 1 has reported it."""
    pid = _warm_up().gather(os.getpid())[0]
    trainer = tiny.trainer_for(tiny.mlp(), timeout_seconds=8)

    def thaw():
        eventually((folder / "told").exists)
        os.kill(pid, signal.SIGCONT)

    if trainer.rank == 1:
        threading.Thread(target=thaw).start()
    freeze = tiny.Steps(2, lambda _: trainer.rank or os.kill(pid, signal.SIGSTOP))
    with messages(folder / "told") as texts:
        trainer.train(1, DataLoader(tiny.dataset(16), 2), callbacks=[freeze])
    return texts


def straggle(folder):
    """Rank 1 is slow in a hook, until rank 0 has said so and for 60 more steps."""
    trainer, since = tiny.trainer_for(tiny.mlp()), []

    def lag(trainer, result):
        time.sleep(0.05 * trainer.rank)
        since.extend([result.step] * (folder / "told").exists())
        if len(since) > 60:
            trainer.stop()

    with messages(folder / "told", "slower") as texts:
        loader = DataLoader(tiny.dataset(8000), 2)
        trainer.train(1, loader, callbacks=[tiny.Calls("on_step_end", lag)])
    wait_until(lambda: not [t for t in threading.enumerate() if "watchdog" in t.name])
    return texts
