"""The network, data and optimizer that THOR's tests share with the ranks that they start."""

import torch
from torch import nn

import truestep as ts


def cnn():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3, padding=1),
        nn.ELU(inplace=True),
        nn.Conv2d(4, 6, 3, stride=2, groups=2),
        nn.GroupNorm(1, 6),
        nn.Flatten(),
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
