"""Train a custom model and dataset. Kill it and run it again: it resumes, with the same result.

python examples/own_data.py [FOLDER]
torchrun --standalone --nproc-per-node 2 examples/own_data.py [FOLDER]
"""

import random
import sys

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

import truestep as ts


class Waves(Dataset):
    """Noisy sine waves of four frequencies, at a random phase."""

    def __len__(self):
        return 512

    def __getitem__(self, index):
        label = index % 4
        wave = torch.sin(torch.arange(64) * 0.3 * (label + 1) + random.uniform(0, 6.3))
        return (wave + 0.5 * torch.randn(64))[None], label


class WaveClassifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.filters = nn.Sequential(nn.Conv1d(1, 16, 15), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, 4)

    def forward(self, waves):
        return self.head(self.filters(waves).mean(2))


def main(folder="runs/waves"):
    torch.manual_seed(0)
    network, epochs = WaveClassifier(), 4
    optimizer = torch.optim.AdamW(ts.optim.parameter_groups(network, 0.05), lr=0.02)
    trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, {"acc"}, ema=True)

    data = DataLoader(Waves(), batch_size=32, shuffle=True)
    trainer.set_lr_schedule(ts.schedules.polynomial(0.02, trainer.count_steps(epochs, data)))
    history = trainer.train(
        epochs,
        data,
        eval_data=DataLoader(Waves(), batch_size=128),
        callbacks=[ts.ProgressBar(), ts.Checkpoint(folder, every_steps=10, best="acc")],
    )
    if trainer.rank == 0:
        print(f"accuracy {history[-1]['eval']['acc']:.3f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
