"""The trainer holds nothing on the device that a large model can't spare."""

import gc
import types

import pytest
import torch
from torch import nn

import truestep as ts
from support import tiny
from support.command import summary, truestep
from support.picture_folders import write_splits
from support.simulated import STATE
from truestep.parallel.choice import STATE_SHARE, choose_strategy
from truestep.recipes.classify import Classify


def test_the_fp32_gradients_of_half_weights_are_gone_before_the_next_pass():
    network, held = tiny.mlp().bfloat16(), []
    trainer = tiny.trainer_for(network, amp_level="O2", amp_dtype="bfloat16")
    optimizer = trainer.optimizers[0]

    def fail_once(*_):
        if len(held) == 1:
            raise ZeroDivisionError

    def note(*_):
        held.append([p.grad is not None for p in optimizer.param_groups[0]["params"]])

    network.register_forward_hook(note)
    optimizer.register_step_pre_hook(fail_once)
    (batch,) = tiny.batches(1)
    with pytest.raises(ZeroDivisionError):
        trainer.step(batch)
    assert [trainer.step(batch).skipped for _ in range(2)] == [False, False]
    assert held == [[False] * 4] * 3


@pytest.mark.parametrize(
    ("dtype", "trainable", "bytes_each"),
    [
        (torch.float32, False, 4),
        (torch.bfloat16, False, 2),
        (torch.uint8, False, 1),
        (torch.float32, True, 4 + 4 + 8),  # The weight, its gradient and Adam's moments.
        (torch.bfloat16, True, 2 + 2 + 8 + 4 + 4),  # Also the master and its gradient.
    ],
)
def test_auto_counts_each_weight_at_its_size(dtype, trainable, bytes_each):
    network = nn.ParameterList([nn.Parameter(torch.zeros(1000, dtype=dtype), trainable)])
    optimizers = [torch.optim.AdamW(network.parameters())]

    def chosen(room):
        device = types.SimpleNamespace(memory_bytes=lambda: room / STATE_SHARE)
        ranks = types.SimpleNamespace(rank=0, size=2, device=device, gather=lambda own: [own] * 2)
        return choose_strategy(ranks, network, optimizers, copies=0)

    assert chosen(1010 * bytes_each) == ts.DataParallel()
    assert chosen(990 * bytes_each) == ts.Sharded()


@pytest.mark.simulated
def test_the_best_network_is_scored_without_the_last_on_the_device(tmp_path, monkeypatch):
    score, beside = Classify.score, []

    def watched(recipe, trainer):
        weights = sum(tensor.nbytes for tensor in trainer.network.state_dict().values())
        beside.append((STATE.used_bytes - before - weights) / weights)
        return score(recipe, trainer)

    monkeypatch.setattr(Classify, "score", watched)
    keys = "model=cnn image_size=16 batch_size=8 epochs=1 workers=0 ema=true"
    best = "checkpoint.best=loss", "checkpoint.use_best=true"
    data, run = write_splits(tmp_path / "data", train=8), tmp_path / "run"
    gc.collect()
    before = STATE.used_bytes
    truestep("train", "classify", *keys.split(), *best, "--data", data, "--out", run)
    assert summary(run)["weights"] == "best"
    assert 0 <= beside[0] < 0.5
