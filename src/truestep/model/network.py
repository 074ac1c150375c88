"""The forward pass, from a batch to its loss."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError
from truestep.model.memory_format import MemoryFormat
from truestep.model.objective import Objective


class NetworkWithLoss(nn.Module):
    """The network and its loss as one module, run at the level's precision and memory format.

    Args:
        at_precision: `at_precision(function, *args, **kwargs)` calls the function at the level.
    """

    _call: Callable[..., Any]

    def __init__(
        self,
        network: nn.Module,
        objective: Objective,
        at_precision: Callable[..., Any],
        memory_format: MemoryFormat,
        *,
        compiled: bool,
    ) -> None:
        super().__init__()
        self.network = network
        self.loss = objective.loss  # As a submodule, its parameters and buffers are the step's too.
        self.objective, self.memory_format = objective, memory_format
        self._at_precision = at_precision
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
        args, kwargs = self.memory_format.of_inputs(args, kwargs)
        return self._at_precision(self._call, *args, **kwargs)


class SavedWeights(Stateful):
    """The parameters and buffers of the network and of its loss, as part of the state."""

    def __init__(self, model: NetworkWithLoss) -> None:
        self._network = model.network
        self._loss = model.loss if isinstance(model.loss, nn.Module) else nn.Module()

    def replica_state(self) -> dict[str, Any]:
        return {"network": self._network.state_dict(), "loss": self._loss.state_dict()}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        _require_same_tensors(self._network.state_dict(), saved.entries["network"])
        return ()

    def restore(self, saved: SavedState) -> None:
        weights = self._network.state_dict()  # It has the layers' versions, which loading consults.
        weights.update(saved.placed("network", like=weights))
        self._network.load_state_dict(weights)
        self._loss.load_state_dict(saved.placed("loss", like={}), strict=False)


def _require_same_tensors(live: Mapping[str, Any], saved: Mapping[str, Any]) -> None:
    for key in (*live, *saved):
        if key not in saved or key not in live:
            has, lacks = ("this run's", "it") if key in live else ("it", "this run's")
            raise CheckpointError(
                f"it is of another network ({has} has {key!r}, which {lacks} lacks)"
            )
        if isinstance(live[key], Tensor) and tuple(saved[key].shape) != live[key].shape:
            raise CheckpointError(
                f"it is of another network ({key!r} has shape {tuple(saved[key].shape)} there, and "
                f"{tuple(live[key].shape)} here)"
            )
