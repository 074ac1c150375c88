"""Dropout that is cheap on a CPU."""

import torch
from torch import Tensor, nn


class Dropout(nn.Dropout):
    """A faster `nn.Dropout` for the CPU, where it rounds `p` to a multiple of 2**-16.

    PyTorch's CPU kernel draws one random number per element, serially, which can cost more than the
    preceding layer. Here each 64-bit random number decides four elements.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or self.p in (0, 1) or input.device.type != "cpu":
            return super().forward(input)
        draws = torch.randint(-(2**63), 2**63 - 1, ((input.numel() + 3) // 4,))
        lanes = draws.view(torch.int16)[: input.numel()].view(input.shape)
        factor = lanes.float().ge_(round(self.p * 2**16) - 2**15).mul_(1 / (1 - self.p))
        return input * factor.to(input.dtype)
