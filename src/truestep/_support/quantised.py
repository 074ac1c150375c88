"""Quantised tensors and layers, which keep their values outside ordinary parameters.

torchao's tensors are subclasses that wrap plain tensors. bitsandbytes' layers save their scales
under extra `state_dict` keys. Neither library is imported here.
"""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.private import is_sharded, local
from truestep.errors import CheckpointError

_FOUR_BIT_RECORD = "weight.quant_state.bitsandbytes__"
_EIGHT_BIT_SCALES = "SCB"


class SavedParts:
    """The plain tensors of a quantised tensor, as read from a checkpoint, which omits its class."""

    def __init__(self, shape: Any, dtype: torch.dtype, parts: dict[str, Tensor]) -> None:
        self.shape, self.dtype, self.parts = torch.Size(shape), dtype, parts


def is_quantised(value: Any) -> bool:
    """Return whether `value` is a tensor subclass that stores its values in another dtype."""
    if not hasattr(type(value), "__tensor_flatten__") or is_sharded(value) or value.is_nested:
        return False
    return any(getattr(value, name).dtype != value.dtype for name in value.__tensor_flatten__()[0])


def plain_parts(tensor: Any) -> dict[str, Tensor]:
    """Return the plain tensors that hold this rank's values of `tensor`, by attribute path.

    A tensor that is not quantised is returned under the empty path.
    """
    if not is_quantised(tensor := local(tensor)):
        return {"": tensor}
    return {
        f"{name}.{path}".rstrip("."): part
        for name in tensor.__tensor_flatten__()[0]
        for path, part in plain_parts(getattr(tensor, name)).items()
    }


@torch.no_grad()
def copy_parts(target: Tensor, source: Tensor | SavedParts) -> Tensor:
    """Copy the bits of `source` into `target`, which is quantised alike, and return `target`."""
    live = plain_parts(target)
    given = source.parts if isinstance(source, SavedParts) else plain_parts(source)
    then, now = ({k: (t.shape, t.dtype) for k, t in parts.items()} for parts in (given, live))
    if then != now:
        raise CheckpointError(
            f"A tensor of shape {tuple(target.shape)} was saved with another quantisation than it "
            "has now. Quantise it as the earlier run did."
        )
    for path, part in live.items():
        part.copy_(given[path])
    return target


def is_four_bit_record(key: str) -> bool:
    """Return whether `key` names a bitsandbytes 4-bit layer's metadata, whose length varies."""
    return _FOUR_BIT_RECORD in key


def load_quantised(network: nn.Module, state: MutableMapping[str, Any]) -> None:
    """Load the quantised entries of `state` into the network, ahead of `load_state_dict`.

    `state` is edited in place so that `load_state_dict` then accepts it.
    """
    for key, value in list(state.items()):
        path, _, name = key.rpartition(".")
        if isinstance(value, SavedParts):
            state[key] = copy_parts(getattr(network.get_submodule(path), name), value)
        elif is_four_bit_record(key):
            _load_four_bit_scales(network, key.partition(_FOUR_BIT_RECORD)[0], state)
        elif name == _EIGHT_BIT_SCALES:
            _ready_eight_bit_scales(network.get_submodule(path))


def _load_four_bit_scales(network: nn.Module, prefix: str, state: MutableMapping[str, Any]) -> None:
    layer: Any = network.get_submodule(prefix.removesuffix("."))
    old = layer.weight.quant_state
    saved = {name: state.pop(f"{prefix}weight.{name}").clone() for name in old.as_dict(packed=True)}
    layer.quant_state = layer.weight.quant_state = old.from_dict(saved, layer.weight.device)


def _ready_eight_bit_scales(layer: Any) -> None:
    """Put an 8-bit layer's scales back on its weight, where bitsandbytes loads them.

    The layer's first forward pass moves them from the weight to `layer.state`.
    """
    if hasattr(getattr(layer, "state", None), "SCB") and layer.weight.SCB is None:
        layer.weight.SCB = layer.state.SCB
