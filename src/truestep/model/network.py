"""The forward pass, from a batch to its loss, as one module that DDP can wrap."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from truestep.model.memory_format import Layout
from truestep.model.objective import Objective
from truestep.precision.levels import Precision


class Forward(nn.Module):
    """Runs the network at its precision, and in its memory layout."""

    _call: Callable[..., Any]

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        precision: Precision,
        layout: Layout,
        *,
        compiled: bool,
    ) -> None:
        super().__init__()
        self.network = network
        self.loss = objective.loss  # As a submodule, its parameters and buffers are the step's too.
        self.objective, self.precision, self.layout = objective, precision, layout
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
        if self.layout.channels_last:
            args = tuple(map(self.layout.of_input, args))
            kwargs = {name: self.layout.of_input(value) for name, value in kwargs.items()}
        return self.precision.forward(self._call, *args, **kwargs)
