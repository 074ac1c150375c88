"""Runs whose learning rate shows the share of the run that is done."""

import torch.nn.functional as F
from torch.utils.data import DataLoader

import truestep as ts
from support import tiny


class Seen(ts.Callback):
    """Keeps each step's result, and the trainer's `total_steps`."""

    def __init__(self):
        self.results = []

    def on_train_begin(self, trainer):
        self.total_steps = trainer.total_steps

    def on_step_end(self, trainer, result):
        self.results.append(result)

    def column(self, name):
        return [getattr(result, name) for result in self.results]


def by_progress(**options):
    """A trainer whose rate is the share itself."""
    options = {"lr_schedule": lambda share: share, "lr_schedule_interval": "progress"} | options
    return tiny.trainer_for(tiny.mlp(), **options)


def read_loss():
    return ts.Objective(lambda network, batch: F.cross_entropy(network(batch[0]), batch[1]))


def with_ignored(steps):
    """Batches of 8 samples, of which 8, 7, 6, 8, ... have a target."""
    data = tiny.batches(steps)
    for number, (_, y) in enumerate(data):
        y[: number % 3] = -100
    return data


def on_ranks():
    """The rates and items of a run on shares of 10 and 4 samples, and of one that ends by items."""
    trainer, seen = by_progress(data_is_sharded=True), Seen()
    trainer.train(2, DataLoader(tiny.dataset(4 if trainer.rank else 10), 4), callbacks=[seen])
    trainer, counted = by_progress(loss=read_loss()), Seen()
    trainer.train(None, with_ignored(6), callbacks=[counted], max_items=40)
    return seen.column("lr"), seen.total_steps, counted.column("lr"), trainer.items_seen
