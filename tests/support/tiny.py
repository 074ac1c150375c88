"""Tiny networks and datasets, and ways to compare runs."""

import copy
import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset, default_collate

import truestep as ts

FEATURES, CLASSES = 6, 4


def mlp(batchnorm=False, dropout=0.0, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(
        nn.Linear(FEATURES, 10, bias=not batchnorm),
        nn.BatchNorm1d(10) if batchnorm else nn.Identity(),
        nn.Tanh(),
        nn.Dropout(dropout),
        nn.Linear(10, CLASSES),
    )


def samples(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(count, FEATURES, generator=generator)
    return x, x[:, :CLASSES].argmax(1)


def dataset(count, seed=0):
    return TensorDataset(*samples(count, seed))


def batches(count, size=8, seed=0):
    return list(zip(*(t.split(size) for t in samples(count * size, seed)), strict=True))


def poisoned(batch, factor=torch.nan):
    x = batch[0].clone()
    x[0] *= factor
    return x, batch[1]


def trainer_for(network, optimizer=None, loss=None, metrics=None, **options):
    optimizer = optimizer or torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    options.setdefault("device", "cpu")
    return ts.create_trainer(network, loss or nn.CrossEntropyLoss(), optimizer, metrics, **options)


class Augmented(Dataset):
    """Samples with noise from each of the three global generators."""

    def __init__(self, count):
        self.x, self.y = samples(count)
        self.loaded = []

    def __len__(self):
        return len(self.y)

    def __getitem__(self, index):
        self.loaded.append(index)
        noise = torch.randn(FEATURES) + np.random.randn() + random.random()
        return self.x[index] + 0.1 * noise, self.y[index]


def mixup(items):
    x, y = default_collate(items)
    share, y = np.random.beta(1, 1), nn.functional.one_hot(y, CLASSES).float()
    return share * x + (1 - share) * x.flip(0), share * y + (1 - share) * y.flip(0)


class Steps(ts.Callback):
    """Keeps each step's figures, and calls `action(trainer)` after step number `at`."""

    def __init__(self, at=None, action=None):
        self.rows, self._at, self._action = [], at, action

    def on_step_end(self, trainer, result):
        self.rows.append({k: v for k, v in result.as_dict().items() if k != "data_seconds"})
        if result.step == self._at:
            self._action(trainer)

    def column(self, name):
        return [row[name] for row in self.rows]


class Calls(ts.Callback):
    """Has `function` as its one hook."""

    def __init__(self, hook, function):
        setattr(self, hook, function)


def snapshot(trainer):
    """A copy of all that a step changes."""
    state = trainer.state_dict()
    parts = {name: state[name] for name in ("network", "ema", "ema_updates", "loss_scale")}
    parts["optimizers"] = [saved["state_dict"]["state"] for saved in state["optimizers"]]
    return copy.deepcopy(parts)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def assert_near(actual, expected, tolerance=1e-5):
    """For sums that differ only in their order: a few dozen fp32 roundings of values near 1."""
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)
