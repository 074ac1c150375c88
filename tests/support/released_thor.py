"""A program that uses THOR's defaults. Release 0.1.0 ran it to make `optim/thor_v1`."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts


def train(folder, max_steps):
    """The weights after `max_steps`, with a checkpoint in `folder`."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    x = torch.randn(200, 5)
    data = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8)
    trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), ts.THOR(network, 0.1), device="cpu")
    trainer.train(1, data, callbacks=[ts.Checkpoint(folder)], max_steps=max_steps)
    return network.state_dict()
