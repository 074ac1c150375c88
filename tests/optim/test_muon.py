"""Muon on the tuned path, alone and beside AdamW."""

import pytest
import torch
from torch import nn

from support import tiny
from support.tiny import assert_identical, assert_near, batches, mlp, poisoned, snapshot
from support.tracing import HOST_READS, Trace


def optimizers_of(network, beside_adamw=True, **settings):
    matrices = [p for p in network.parameters() if p.ndim == 2]
    others = [p for p in network.parameters() if p.ndim != 2]
    muon = torch.optim.Muon(matrices, lr=0.05, **settings)
    return [muon, torch.optim.AdamW(others, lr=0.05)] if beside_adamw else [muon]


@pytest.mark.parametrize("beside_adamw", [False, True])
@pytest.mark.parametrize(
    "settings", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw", "weight_decay": 0.5}]
)
def test_it_makes_pytorchs_updates_and_reads_nothing(settings, beside_adamw):
    network, by_hand, data = mlp(), mlp(), batches(4)
    trainer = tiny.trainer_for(
        network, optimizers_of(network, beside_adamw, **settings), loss_scale=1024
    )
    with Trace() as trace:
        for batch in [poisoned(data[0]), *data[:2], poisoned(data[0]), *data[2:]]:
            trainer.step(batch)
    assert not trace.names() & HOST_READS

    optimizers = optimizers_of(by_hand, beside_adamw, **settings)
    for x, y in data:
        by_hand.zero_grad()
        nn.functional.cross_entropy(by_hand(x), y).backward()
        for optimizer in optimizers:
            optimizer.step()
    assert_near(network.state_dict(), by_hand.state_dict(), 1e-6)
    assert_near(trainer.optimizers[0].state_dict()["state"], optimizers[0].state_dict()["state"])


@pytest.mark.cuda
def test_replays_give_the_eager_run(replays):
    def run(sink):
        network, data = mlp(), batches(8)
        data[5] = poisoned(data[5])
        options = {"device": "cuda", "sink": sink, "lr_schedule": lambda n: 0.05 / (1 + n)}
        trainer = tiny.trainer_for(network, optimizers_of(network), **options)
        trainer.train(1, data)
        return snapshot(trainer)

    assert_identical(run(sink=True), run(sink=False))
    assert len(replays) == 5
