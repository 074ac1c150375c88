"""Saves and restores the `state_dict` of the network and of the loss."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from truestep._support.quantised import is_four_bit_record
from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError
from truestep.model.loading import is_extra_state, is_placeholder, load_values, may_be_buffer
from truestep.model.network import NetworkWithLoss


class SavedWeights(Stateful):
    """Saves and restores the parameters, buffers and extra state of the network and the loss.

    A saved buffer of another shape is refused, unless training is what changes its shape.
    """

    def __init__(self, model: NetworkWithLoss) -> None:
        self._network = model.network
        self._loss = nn.Module() if model.loss is None else model.loss
        self._first_shapes = self._buffer_shapes()
        self._reshaped: set[str] = set()

    def _buffer_shapes(self) -> dict[str, Any]:
        buffers = self._network.named_buffers(remove_duplicate=False)
        return {key: buffer.shape for key, buffer in buffers}

    def _reshaped_buffers(self) -> set[str]:
        """Return the keys of the buffers that training has added, removed or reshaped so far."""
        self._reshaped |= {k for k, _ in self._first_shapes.items() ^ self._buffer_shapes().items()}
        return self._reshaped

    def replica_state(self) -> dict[str, Any]:
        return {"network": self._network.state_dict(), "loss": self._loss.state_dict()}

    def shared_state(self) -> dict[str, Any]:
        return {"reshaped_buffers": sorted(self._reshaped_buffers())}

    def changes(self, saved: SavedState) -> Iterable[Change]:
        network, then, now = self._network, saved.entries["network"], self._network.state_dict()
        listed = saved.entries["reshaped_buffers"]  # None allows any buffer another shape.
        reshaped = {*(then if listed is None else listed), *self._reshaped_buffers()}
        for key in dict.fromkeys([*now, *then]):
            if (difference := _difference(key, then, now)) is None:
                continue
            is_listed = key in reshaped and may_be_buffer(network, key)
            if not (is_listed or (key in then and is_placeholder(network, key))):
                raise CheckpointError(f"it is of another network ({difference})")
        return ()

    def restore(self, saved: SavedState) -> None:
        self._reshaped |= set(saved.entries["reshaped_buffers"] or ())
        live = self._network.state_dict()
        load_values(self._network, dict.fromkeys(live) | saved.placed("network", like=live))
        load_values(self._loss, saved.placed("loss", like={}), strict=False)


def _difference(key: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> str | None:
    """Describe how `key` differs between a saved and a live `state_dict`, or return None."""
    if key not in then or key not in now:
        has, lacks = ("this run's", "it") if key in now else ("it", "this run's")
        return f"{has} has {key!r}, which {lacks} lacks"
    if is_extra_state(key) or is_four_bit_record(key) or not isinstance(now[key], Tensor):
        return None
    there, here = tuple(then[key].shape), tuple(now[key].shape)
    return None if there == here else f"{key!r} has shape {there} there, and {here} here"
