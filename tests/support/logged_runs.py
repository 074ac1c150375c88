"""A tiny run for the tests of logs, monitors and reports."""

import json

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts

STEPS_PER_EPOCH = 6
BAD_STEP = 3


def loader(bad=False):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(8 * STEPS_PER_EPOCH, 4, generator=generator)
    if bad:
        inputs[8 * (BAD_STEP - 1)] = torch.nan
    return DataLoader(TensorDataset(inputs, torch.arange(len(inputs)) % 3), batch_size=8)


def make_trainer(lr=0.1, metrics=("acc",), **options):
    torch.manual_seed(0)
    network = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(network.parameters(), lr, momentum=0.9)
    metrics = metrics if isinstance(metrics, dict) else set(metrics)
    return ts.create_trainer(
        network, nn.CrossEntropyLoss(), optimizer, metrics, device="cpu", **options
    )


class Results(ts.Callback):
    """What the trainer said, to compare with what was shown of it."""

    def __init__(self):
        self.steps, self.scores = [], []

    def on_step_end(self, trainer, result):
        self.steps.append(result)

    def on_eval_end(self, trainer, scores):
        self.scores.append(scores)


class Crash(Exception):
    pass


class CrashAt(ts.Callback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, trainer, result):
        if result.step == self.step:
            raise Crash


def read_rows(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]
