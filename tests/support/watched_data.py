"""Data whose samples tell where they came from, and a network that keeps its batches."""

import random

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, Subset, get_worker_info

import truestep as ts


class Numbered(Dataset):
    """Each sample is its number, and a draw from each global generator."""

    def __init__(self, count):
        self.count, self.loaded = count, []

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        self.loaded.append(index)
        return torch.tensor([index, torch.rand(()), np.random.rand(), random.random()]).float()


class Stream(IterableDataset):
    def __init__(self, count):
        self.samples, self.done = Numbered(count), 0

    def indices(self):
        info = get_worker_info()
        lane, lanes = (info.id, info.num_workers) if info else (0, 1)
        return range(lane, len(self.samples), lanes)

    def __iter__(self):
        return (self.samples[index] for index in self.indices())


class StatefulStream(Stream):
    def __iter__(self):
        for index in self.indices()[self.done :]:
            self.done += 1
            yield self.samples[index]
        self.done = 0

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


class Watcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.batches = nn.Parameter(torch.ones(())), []

    def forward(self, x):
        self.batches.append(x)
        return self.weight * x.mean()


def watching(**options):
    network = Watcher()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.01)
    return ts.create_trainer(network, None, optimizer, device="cpu", **options)


def seen(data, epochs=1, **options):
    trainer = watching(**options)
    trainer.train(epochs, data)
    return trainer.network.batches


def numbers(batches):
    return torch.cat(batches)[:, 0].long().tolist()


def stopped_and_resumed(before, after, at, epochs=2):
    first, second = watching(), watching()
    first.train(epochs, before, max_steps=at)
    second.load_state_dict(first.state_dict())
    second.train(epochs, after)
    return first.network.batches + second.network.batches


def samples_on_ranks():
    """This rank's batches in six steps, and what `samples_of` says of those steps."""
    trainer, data = watching(loss_weight=len), DataLoader(Numbered(12), 2, shuffle=True)
    trainer.train(2, data)
    return trainer.network.batches, [trainer.samples_of(step, data) for step in range(1, 7)]


def mixture_of(weights, lengths):
    """A mixture in which sample `i` of the source "3" has the number 3000 + `i`."""
    sources = {
        name: Subset(Numbered(10_000), range(1000 * int(name), 1000 * int(name) + lengths[name]))
        for name in weights
    }
    return ts.data.Mixture(sources, weights)


def mixed_on_ranks(state, weights, lengths, steps):
    """This rank's batches of 2 samples from `state` on, and the trainer's state after them."""
    trainer = watching(loss_weight=len)
    trainer.load_state_dict(state)
    trainer.train(None, DataLoader(mixture_of(weights, lengths), 2), max_steps=steps)
    return trainer.network.batches, trainer.state_dict()
