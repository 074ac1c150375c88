"""Train a GAN as two phases of one step, and show its samples in the HTML report.

python examples/gan.py [FOLDER] [EPOCHS]
"""

import sys
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from truestep.report import write_report

SIDE, CODE = 8, 8


class Gan(nn.Module):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(
            nn.Linear(CODE, 64), nn.ReLU(), nn.Linear(64, SIDE * SIDE), nn.Sigmoid()
        )
        self.critic = nn.Sequential(
            nn.Flatten(), spectral_norm(nn.Linear(SIDE * SIDE, 64)), nn.ReLU(), nn.Linear(64, 1)
        )

    def forward(self, count):
        codes = torch.randn(count, CODE, device=self.generator[0].weight.device)
        return self.generator(codes).view(count, 1, SIDE, SIDE)


def critic_loss(gan, batch):
    (real,) = batch
    return {
        "real": F.softplus(-gan.critic(real)).mean(),
        "fake": F.softplus(gan.critic(gan(len(real)))).mean(),
    }


def generator_loss(gan, batch):
    return F.softplus(-gan.critic(gan(len(batch[0])))).mean()


class Samples(ts.Callback):
    def on_epoch_end(self, trainer, summary):
        images = trainer.predict(16)  # This uses the EMA's weights, and the same codes each time.
        trainer.log_image("samples", F.interpolate(images, scale_factor=6))


def blobs(count):
    """Return images of shape (1, SIDE, SIDE), each with one blurred spot near the middle."""
    centres = 3.5 + torch.randn(count, 2, 1, 1).clamp(-2, 2)
    grid = torch.stack(torch.meshgrid(*[torch.arange(SIDE)] * 2, indexing="ij"))
    return (-(grid - centres).square().sum(1, keepdim=True) / 3).exp()


def main(folder="runs/gan", epochs=20):
    torch.manual_seed(0)
    gan, folder, real = Gan(), Path(folder), blobs(1024)

    def phase(loss, part):
        optimizer = torch.optim.Adam(part.parameters(), 2e-3, betas=(0.5, 0.99))
        return ts.Phase(ts.Objective(loss, count="samples"), optimizer)

    phases = {
        "critic": phase(critic_loss, gan.critic),
        "generator": phase(generator_loss, gan.generator),
    }
    trainer = ts.create_trainer(gan, phases, None, ema=ts.EMA(0.98, ramp_updates=50))
    trainer.train(
        int(epochs),
        DataLoader(TensorDataset(real), 32, shuffle=True),
        callbacks=[
            Samples(),
            ts.JsonLinesLog(folder / "metrics.jsonl"),
            ts.Checkpoint(folder / "checkpoints"),
        ],
    )
    error = (trainer.predict(1024).cpu().mean(0) - real.mean(0)).abs().mean()
    if trainer.rank == 0:
        print(f"error of the mean image {error:.3f}")
        print(write_report([folder]))


if __name__ == "__main__":
    main(*sys.argv[1:])
