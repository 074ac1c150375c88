"""A run whose batches need far more memory than its weights, under a limit that the OS sets."""

import re
import resource
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

from support import tiny


class Wide(nn.Module):
    """Each sample's activations take 2 MB apiece."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.dense = nn.Linear(tiny.FEATURES, tiny.CLASSES)

    def forward(self, x):
        return (self.dense(x)[..., None] * torch.linspace(0, 2, 2**17)).tanh().mean(-1)


def train(megabytes):
    """The weights, the scores and the largest batch that went backward."""
    network, sizes = Wide(), []
    network.dense.register_full_backward_hook(lambda _, x, y: sizes.append(len(y[0])))
    trainer = tiny.trainer_for(network)
    trainer.step(tiny.batches(1, size=2)[0])  # Whatever is loaded on first use is now loaded.
    if megabytes:
        used = int(re.search(r"VmSize:\s+(\d+)", Path("/proc/self/status").read_text())[1])
        resource.setrlimit(resource.RLIMIT_AS, (1024 * used + 2**20 * megabytes, -1))
    data = DataLoader(tiny.dataset(96), 48, shuffle=True)
    (summary,) = trainer.train(1, data, eval_data=DataLoader(tiny.dataset(96), 96))
    return network.state_dict(), summary["eval"], max(sizes)
