"""The forward pass, from a batch to its loss, as one module that DDP can wrap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truestep.objective import Objective
from truestep.precision.levels import Precision


class Forward(nn.Module):
    """Runs the network at its precision, and in its memory layout.

    Channels-last is applied to the images alone. Convolutions follow their input's layout, so
    the weights keep theirs: the network stays fit for `.view`, safetensors and any optimizer.
    """

    _call: Callable[..., Any]

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        precision: Precision,
        *,
        channels_last: bool,
        compiled: bool,
    ) -> None:
        super().__init__()
        self.network = network
        self.loss = objective.loss  # As a submodule, its parameters and buffers are the step's too.
        self.objective, self.precision, self.channels_last = objective, precision, channels_last
        self.outputs: Any = None
        """What else the last pass returned. DDP must see the loss alone."""
        # Not as a submodule, or the compiled network's parameters would be listed twice.
        vars(self)["_call"] = torch.compile(network) if compiled else network

    def forward(self, batch: Any) -> Tensor:
        args, kwargs, target = self.objective.split(batch)
        loss, self.outputs = self.objective.score(self.run(*args, **kwargs), target)
        return loss

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        """The network's output."""
        if self.channels_last:
            args = tuple(map(_channels_last, args))
            kwargs = {name: _channels_last(value) for name, value in kwargs.items()}
        return self.precision.forward(self._call, *args, **kwargs)

    def in_any_layout(
        self, attempt: Callable[[], Any], undo: Callable[[], Any] = lambda: None
    ) -> Any:
        """`attempt()`. If it fails in channels-last, as a `.view` does, give that layout up."""
        if not self.channels_last:
            return attempt()
        try:
            return attempt()
        except AssertionError:
            pass
        except RuntimeError as error:
            if not any(word in str(error) for word in ("stride", "contiguous")):
                raise
        self.channels_last = False
        undo()
        return attempt()


def channels_last_pays(network: nn.Module, device: torch.device, dtype: torch.dtype) -> bool:
    """By rule, since a choice made by timing would differ between a run and its resumption."""
    convolves = any(isinstance(module, nn.Conv2d) for module in network.modules())
    # Tensor cores want it; cuDNN's fp32 kernels are faster without.
    return convolves and (device.type != "cuda" or dtype != torch.float32)


def _channels_last(value: Any) -> Any:
    if isinstance(value, Tensor) and value.ndim == 4 and value.is_floating_point():
        # Not `.contiguous(...)`, which leaves an image of one channel as it is.
        return value.to(memory_format=torch.channels_last)
    return value
