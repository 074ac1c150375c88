"""Programs that older releases ran to write the fixtures in `migrations/checkpoints/`."""

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts


def thor(folder, max_steps):
    """Return the weights after `max_steps` with THOR's defaults, and save in `folder`."""
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))
    x = torch.randn(200, 5)
    data = DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8)
    trainer = ts.create_trainer(network, nn.CrossEntropyLoss(), ts.THOR(network, 0.1), device="cpu")
    trainer.train(1, data, callbacks=[ts.Checkpoint(folder)], max_steps=max_steps)
    return network.state_dict()


class Lookup(nn.Module):
    """An embedding whose momentum is sparse, and a buffer that gains a row in each pass."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 3, sparse=True)
        self.register_buffer("seen", torch.zeros(2, 3))

    def forward(self, x):
        rows = self.table(x)
        self.seen = torch.cat([self.seen, rows[:1].detach()])
        return rows - self.seen.mean(0)


def ready_batches(**options):
    """Return a trainer with option objects, and its list of five batches."""
    torch.manual_seed(0)
    network = Lookup()
    data = [(x, x % 3) for x in torch.randint(9, (5, 6))]
    objects = {
        "loss_scale": ts.DynamicLossScale(np.float64(8), growth_interval=2),
        "clip_grad": [ts.ClipNorm(0.5)],
    }
    optimizer = torch.optim.SGD(network.parameters(), 0.1, momentum=0.9)
    loss = nn.CrossEntropyLoss()
    return ts.create_trainer(network, loss, optimizer, device="cpu", **objects | options), data
