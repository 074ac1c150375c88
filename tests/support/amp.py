"""Small networks and probes for the tests of mixed precision."""

import pytest
import torch
from torch import nn

from truestep._support.attempts import Attempts
from truestep.precision.levels import Precision

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]
HALF_LEVELS = ["O1", "O2", "O3"]


class Function(nn.Module):
    """A network whose forward is `fn(self, *inputs)`, over the given layers and parameters."""

    def __init__(self, fn, **members):
        super().__init__()
        self.fn = fn
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, *inputs):
        return self.fn(self, *inputs)


def every_kind_of_layer():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(3, 4, 3, padding=1),
        nn.BatchNorm2d(4),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 8),
        nn.LayerNorm(8),
        nn.Softmax(dim=1),
    )


def output_dtypes(network, *inputs, dtype="float16", **options):
    """The dtype of each module's output, by path."""
    seen = {}

    def note(path):
        return lambda module, args, output: seen.update({path: output.dtype})

    hooks = [m.register_forward_hook(note(path)) for path, m in network.named_modules()]
    Precision(network, inputs[0].device, dtype=dtype, **options).forward(network, *inputs)
    for hook in hooks:
        hook.remove()
    return seen


def gradient(network, *inputs, level, dtype="float16", fn=None, **options):
    """All parameters' gradients of a fixed random projection of the output, as one vector."""
    precision = Precision(network, inputs[0].device, level=level, dtype=dtype, **options)
    for attempt in Attempts([precision.remedy], undo=lambda: None):
        with attempt:
            return gradient_under(precision, network, *inputs, fn=fn)


def gradient_under(precision, network, *inputs, fn=None):
    network.zero_grad()
    torch.manual_seed(1)
    output = precision.forward(network if fn is None else fn, *inputs)
    assert output.dtype == torch.float32
    direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(2))
    precision.backward(output, direction.to(output.device))
    return torch.cat([p.grad.flatten() for p in network.parameters() if p.grad is not None])


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())
