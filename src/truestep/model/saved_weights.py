"""The network's part of a checkpoint."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError
from truestep.model.network import NetworkWithLoss


class SavedWeights(Stateful):
    """The parameters and buffers of the network and of its loss, as part of the state."""

    def __init__(self, model: NetworkWithLoss) -> None:
        self._network = model.network
        self._loss = nn.Module() if model.loss is None else model.loss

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
