"""Changes that a callback may make to a network, which a recorded step must not miss."""

import torch
from torch import nn

from support.tiny import mlp


class Scaled(nn.Sequential):
    def __init__(self):
        super().__init__(*mlp(batchnorm=True, dropout=0.2))
        self.temperature = 1.0

    def forward(self, x):
        return super().forward(x) / self.temperature


CHANGES = {
    "nothing": lambda network: None,
    "mode": lambda network: network[1].eval(),
    "frozen layer": lambda network: network[0].requires_grad_(False),
    "number": lambda network: setattr(network, "temperature", 2.0),
    "dropout": lambda network: setattr(network[3], "p", 0.5),
    "layer": lambda network: setattr(network, "2", nn.ReLU()),
    "hook": lambda network: network[2].register_forward_hook(lambda *call: 2 * call[-1]),
    "gradient hook": lambda network: network[0].weight.register_hook(torch.zeros_like),
    "buffer": lambda network: setattr(network[1], "running_mean", torch.ones_like(network[1].bias)),
}
