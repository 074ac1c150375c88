"""Showing THOR the projections of `nn.MultiheadAttention`, which calls no module for them.

PyTorch applies all four inside `F.multi_head_attention_forward`, where no hook sees the attention's
output before the last projection, or the gradients of the query, key and value after theirs.
"""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from truestep._support import private
from truestep.optim.thor.layers import Layer

_SIGNATURE = inspect.signature(F.multi_head_attention_forward)

Record = Callable[[str | None, Tensor, Tensor], Tensor]
"""A function (layer's name, input, output) -> the output to go on with."""


def find_attentions(
    network: nn.Module, layers: Mapping[str, Layer]
) -> dict[nn.MultiheadAttention, list[str | None]]:
    """Return each attention's layer names: of the query, key, value and output projection.

    A projection that is not among `layers` has None.
    """
    names = {(id(layer.weight), layer.part, layer.parts): name for name, layer in layers.items()}
    found = {}
    for module in network.modules():
        if isinstance(module, nn.MultiheadAttention):
            own = private.parameter_table(module)
            if (packed := own.get("in_proj_weight")) is not None:
                keys = [(id(packed), part, 3) for part in range(3)]
            else:
                keys = [(id(own.get(f"{letter}_proj_weight")), 0, 1) for letter in "qkv"]
            keys.append((id(private.parameter_table(module.out_proj).get("weight")), 0, 1))
            found[module] = [names.get(key) for key in keys]
    return found


class ProjectionsApart(TorchFunctionMode):
    """A mode that computes one attention module's projections itself, and passes each to `record`.

    PyTorch's function then gets identity matrices in their place. That costs four more products,
    but only in a step that is recorded, and it leaves masks, dropout and kernels to PyTorch.

    Args:
        names: The module's entry in the result of `find_attentions`.
    """

    def __init__(
        self, module: nn.MultiheadAttention, names: list[str | None], record: Record
    ) -> None:
        super().__init__()
        self.module, self._names, self._record = module, names, record

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.multi_head_attention_forward:
            return self._attend(_SIGNATURE.bind(*args, **kwargs or {}).arguments)
        return func(*args, **kwargs or {})

    @private.never_compiled
    def _attend(self, given: dict[str, Any]) -> Any:
        module = self.module
        pairs = (("in_proj_weight", module), ("q_proj_weight", module), ("weight", module.out_proj))
        passed = {id(value) for value in given.values() if isinstance(value, Tensor)}
        if not any(id(private.parameter_table(m).get(name)) in passed for name, m in pairs):
            return F.multi_head_attention_forward(**given)  # A subclass calls another attention.
        inputs, bias = [given[name] for name in ("query", "key", "value")], given["in_proj_bias"]
        if given.get("use_separate_proj_weight"):
            weights = [given[f"{letter}_proj_weight"] for letter in "qkv"]
        else:
            weights = given["in_proj_weight"].chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        query, key, value = map(self._project, self._names, inputs, weights, biases)

        identity = torch.eye(query.shape[-1], dtype=query.dtype, device=query.device)
        changed: dict[str, Any] = (
            {"query": query, "key": key, "value": value, "use_separate_proj_weight": True}
            | dict.fromkeys((f"{each}_proj_weight" for each in ("q", "k", "v", "out")), identity)
            | dict.fromkeys(("in_proj_weight", "in_proj_bias", "out_proj_bias"))
        )
        attended, attention = F.multi_head_attention_forward(**given | changed)
        weight, bias = given["out_proj_weight"], given["out_proj_bias"]
        return self._project(self._names[3], attended, weight, bias), attention

    def _project(self, name: str | None, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._record(name, x, F.linear(x, weight, bias))
