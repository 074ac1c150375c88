"""Runs in which each batch dictates the norm of its gradient."""

import torch
from torch import nn

import truestep as ts
from support.tiny import Steps, trainer_for


def batches(sizes):
    return [(torch.full((2, 2), size / 2**0.5), torch.zeros(2)) for size in sizes]


def trainer_with(**options):
    return trainer_for(nn.Linear(2, 1, bias=False), loss=lambda out, _: out.mean(), **options)


def spikes_in(sizes, **options):
    steps = Steps()
    trainer_with(**options).train(1, batches(sizes), callbacks=[steps])
    return [row["step"] for row in steps.rows if row.get("spike") and row["skipped"]]


def under_each_strategy():
    """On two ranks. Only the first has the large batch of step 7."""
    sizes = [1] * 12 + [99, 1, 1, 1]
    strategies = ts.DataParallel(), ts.LocalSGD(2), ts.Sharded()
    return [spikes_in(sizes, skip_spikes=10, strategy=strategy) for strategy in strategies]
