"""Keep your own loop, and let the trainer do AMP, accumulation, EMA, logging and resuming."""

import torch
from torch import nn

import truestep as ts


def batch(size):
    points = torch.randn(size, 2)
    return points, (points.norm(dim=1) > 1.2).long()


torch.manual_seed(0)
network = nn.Sequential(nn.Linear(2, 32), nn.GELU(), nn.Linear(32, 2))
optimizer = torch.optim.AdamW(network.parameters(), lr=0.02)
trainer = ts.create_trainer(
    network, nn.CrossEntropyLoss(), optimizer, {"acc"}, amp_level="O2", clip_grad=True, ema=True
)

# Stop the program at any time. Run again, it goes on from its last checkpoint.
callbacks = [ts.JsonLinesLog("runs/own/metrics.jsonl"), ts.Checkpoint("runs/own", every_steps=50)]
with trainer.running(callbacks):
    while trainer.global_step < 150:
        result = trainer.step(batch(48), batch(16))  # One update, as from a single batch of 64.
        if result.step % 50 == 0:
            print(f"step {result.step}: loss {result.loss:.3f} at scale {result.loss_scale:g}")

print(f"accuracy {trainer.eval([batch(1000)])['acc']:.3f}")
