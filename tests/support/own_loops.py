"""A loop of the user's that draws its batches from the three global generators."""

import contextlib
import os
import random
import signal

import numpy as np
import torch

import truestep as ts
from support import tiny


def batch():
    x = torch.randn(8, tiny.FEATURES) + np.random.randn() + random.random()
    return x, x[:, : tiny.CLASSES].argmax(1)


def own_loop(folder=None, number=None, at=None, on_rank=0):
    """Take 9 steps, and send this process a signal after step `at`. No folder means no block."""
    trainer = tiny.trainer_for(tiny.mlp(batchnorm=True, dropout=0.2), ema=True)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(trainer.rank)
    block = contextlib.nullcontext()
    if folder:
        saving = ts.Checkpoint(folder, every_steps=3, background=False)
        block = trainer.running([ts.JsonLinesLog(folder / "log.jsonl"), saving])
    with block:
        first = trainer.global_step
        while trainer.global_step < 9:
            if trainer.step(batch()).step == at and trainer.rank == on_rank:
                os.kill(os.getpid(), number)
    return first, tiny.snapshot(trainer)


def stopped_and_resumed(folder):
    """On several ranks: an unbroken loop, and one that a signal to the last rank has stopped."""
    with contextlib.suppress(SystemExit):
        own_loop(folder, signal.SIGTERM, at=4, on_rank=1)
    return own_loop(), own_loop(folder)
