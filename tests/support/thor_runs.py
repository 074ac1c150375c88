"""The network, data and optimizer that THOR's tests share with the ranks that they start."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from truestep._support.tensors import is_sharded


class Attending(nn.Module):
    """Self-attention over the channels of an image."""

    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, bias=False, batch_first=True)

    def forward(self, x):
        x = x.flatten(2)
        return (x + self.attention(x, x, x)[0]).flatten(1)


def cnn(last=nn.Flatten):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ELU(inplace=True),
        nn.Conv2d(4, 6, 3, stride=2, groups=2),
        nn.GroupNorm(1, 6),
        last(),
        nn.Linear(24, 3),
    )


def images(count, seed):
    x = torch.randn(count, 2, 6, 6, generator=torch.Generator().manual_seed(seed))
    return x, x[:, 0, 0, :3].argmax(1)


def thor(network, **options):
    return ts.THOR(network, 0.05, refresh_steps=2, block_size=16, **options)


def factors(optimizer):
    return {
        name: {side: curvature[side] for side in ("left", "right")}
        for name, curvature in optimizer.state_dict()["curvatures"].items()
    }


def train(batch_size, strategy="auto", folder=None, max_steps=None, kind="THOR"):
    """Three epochs of 17 images, whose last step leaves a second rank without a batch."""
    network = cnn(Attending)
    optimizer = thor(network) if kind == "THOR" else getattr(ts.optim, kind)(network.parameters())
    trainer = ts.create_trainer(
        network, nn.CrossEntropyLoss(), optimizer, device="cpu", strategy=strategy
    )
    data = DataLoader(TensorDataset(*images(17, 0)), batch_size, shuffle=True)
    callbacks = [ts.Checkpoint(folder)] if folder else []
    trainer.train(3, data, callbacks=callbacks, max_steps=max_steps)
    weights = {k: v.full_tensor() if is_sharded(v) else v for k, v in network.state_dict().items()}
    return {"weights": weights, "factors": factors(optimizer) if kind == "THOR" else None}


def train_on_ranks(folder):
    train(4, "sharded", folder, max_steps=3)
    return {
        "data parallel": train(4, "data_parallel"),
        "sharded": train(4, "sharded"),
        "resumed": train(4, "sharded", folder),
        "local": train(4, ts.LocalSGD(2), max_steps=1),
        "adams": [train(4, "sharded", kind=kind) for kind in ("MindSporeAdam", "AdamWeightDecay")],
    }
