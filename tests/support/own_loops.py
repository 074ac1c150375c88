"""Loops of the user's that draw their batches from the three global generators."""

import contextlib
import functools
import os
import random
import shutil
import signal

import numpy as np
import torch

import truestep as ts
from support import tiny
from support.logged_runs import read_rows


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


def evaluated_loop(folder, above, below, visit=lambda point: None, *, follows=True, **saving):
    """Take up to 6 steps, with evaluations above and below `step` whenever `global_step` is even.

    Each iteration first reads its batch, from the global generators and a position in `state`.
    `visit` is called with each point that the loop passes. With `follows`, the scores move a
    plateau schedule, a best checkpoint, an early stop, and a hook that changes `state` and a group.
    """
    network, position = tiny.mlp(), {"read": 0, "scored": 0, "drawn": 0}
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9)
    options = {"lr_schedule": plateau if follows else None, "state": {"position": position}}
    trainer, validation = tiny.trainer_for(network, optimizer, **options), tiny.batches(1)
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed(trainer.rank)

    def note_scores(*_):
        position["scored"] += 1
        optimizer.param_groups[0]["momentum"] *= 0.9

    def read_validation(name):
        visit((trainer.global_step, f"in {name}"))
        yield from validation

    def evaluate(name, times):
        for index in range(times if trainer.global_step % 2 == 0 else 0):
            position["drawn"] += random.random()  # As if to choose the batches to evaluate.
            assert trainer.eval(read_validation(f"{name} {index}")) == trainer.scores
            visit((trainer.global_step, f"after {name} {index}"))

    saving = {"every_steps": 2, "keep": 1, "background": False} | saving
    checkpoint = ts.Checkpoint(folder, best="loss" if follows else None, **saving)
    stopping = ts.EarlyStopping(patience=2 * (above + below) + 1, min_delta=9)
    followers = [tiny.Calls("on_eval_end", note_scores), stopping] if follows else []
    with trainer.running([*followers, ts.JsonLinesLog(folder / "log.jsonl"), checkpoint]):
        first = trainer.global_step
        while trainer.global_step < 6:
            position["read"] += 1
            x, y = batch()
            visit((trainer.global_step, "after read"))
            evaluate("above", above)
            trainer.step((x + position["read"] / 8, y))
            visit((trainer.global_step, "after step"))
            evaluate("below", below)
    rows = [row for row in read_rows(folder / "log.jsonl") if row["event"] in ("step", "eval")]
    log = [(row["step"], row.get("eval")) for row in rows]
    facts = log, position, stopping.state_dict(), follows and checkpoint.best_path.name
    return first, tiny.snapshot(trainer), facts


def killed_at_each_point(folder, *shape, **options):
    """Return an unbroken loop's outcome, and by point the outcome of a restart after a kill there.

    Nothing is written in the background, so a copy of the folder is what a kill would leave.
    """
    copies = {}

    def copy(point):
        copies[point] = folder / str(len(copies))
        shutil.copytree(folder / "unbroken", copies[point])

    unbroken, outcomes, restarts = (
        evaluated_loop(folder / "unbroken", *shape, copy, **options),
        {},
        {},
    )
    for point, left in copies.items():
        files = tuple((path.name, path.read_bytes()) for path in sorted(left.rglob("*.json")))
        if files not in restarts:
            restarts[files] = evaluated_loop(left, *shape, **options)
        outcomes[point] = restarts[files]
    return unbroken, outcomes


def failed_and_resumed(folder, failures):
    """Return the outcomes of an unbroken loop and of a restart, for each error or signal.

    A failure is the numbers of evaluations above and below `step`, a point, and what comes there.
    """

    def fail(point, fault, reached):
        if reached == point:
            1 / 0 if fault is ZeroDivisionError else signal.raise_signal(fault)

    @functools.cache
    def unbroken(*shape):
        return evaluated_loop(folder / str(shape), *shape)

    outcomes = []
    for index, (above, below, *failure) in enumerate(failures):
        loop = functools.partial(evaluated_loop, folder / str(index), above, below)
        with contextlib.suppress(SystemExit, ZeroDivisionError):
            loop(functools.partial(fail, *failure), background=True)
        outcomes.append((unbroken(above, below), loop()))
    return outcomes
