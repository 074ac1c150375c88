"""Runs with a `Profile`, and sleeps that are planted in them."""

import contextlib
import json
import time
from unittest import mock

import torch
from torch import nn

import truestep as ts
from support import tiny

NAP = 0.02


class Sleeps(nn.Module):
    """Passes its input on, and sleeps in "forward", in "backward", or where DDP waits: "reduce"."""

    def __init__(self, part):
        super().__init__()
        self.part = part

    def forward(self, x):
        if self.part == "forward":
            time.sleep(NAP)
        copy = x.clone()
        if self.part == "backward" and copy.requires_grad:
            copy.grad_fn.register_hook(lambda *_: time.sleep(NAP))
        if self.part == "reduce":
            engine = torch.autograd.Variable._execution_engine
            copy.grad_fn.register_hook(lambda *_: engine.queue_callback(lambda: time.sleep(NAP)))
        return copy


@contextlib.contextmanager
def only_sleeps_take_time():
    """Makes `time.perf_counter` a clock that only `time.sleep` advances."""
    now = [0.0]

    def sleep(seconds):
        now[0] += seconds

    with mock.patch.multiple(time, perf_counter=lambda: now[0], sleep=sleep):
        yield


def figures_in(folder, name="profile.json"):
    return json.loads((folder / name).read_text())


def on_a_rank(folder):
    """The weights with and without a profile."""
    weights = []
    for callbacks in ([], [ts.Profile(folder, (2, 3))]):
        network = tiny.mlp(batchnorm=True, dropout=0.2)
        network.append(Sleeps("reduce"))
        trainer = tiny.trainer_for(network, strategy=ts.DataParallel(bucket_mb=1e-5))
        with only_sleeps_take_time():
            trainer.train(1, tiny.batches(8), callbacks=callbacks)
        weights.append(torch.nn.utils.parameters_to_vector(network.parameters()).detach())
    return weights
