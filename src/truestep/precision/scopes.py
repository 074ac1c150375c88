"""Modules that run in a precision of their own, for as long as a pass lasts."""

import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from truestep._support import private
from truestep._support.floats import map_floats, to_fp32
from truestep.precision.casting import Casting


class Setting(NamedTuple):
    """What a scope needs to know of the pass. `targets` are the tensors that it must not cast."""

    device_type: str
    dtype: torch.dtype
    rules: Casting
    targets: list[Tensor]


# Called as scope(setting, forward, *args, **kwargs), in place of a module's forward.
Scope = Callable[..., Any]

# As layers these run in half. As functions they follow their input, because handwritten losses
# call them on `logits.float()`.
_ALSO_IN_LOSSES = {
    nn.Softmax: "softmax",
    nn.Softmax2d: "softmax",
    nn.LogSoftmax: "log_softmax",
    nn.Sigmoid: "sigmoid",
    nn.Softplus: "softplus",
}
_TARGET_ARGUMENT = re.compile(r"target|label|true|truth|^(y|gt)(_|$)", re.I)
_STOCK_BATCH_NORM = nn.BatchNorm2d.forward


def in_fp32(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    with torch.autocast(setting.device_type, setting.dtype, enabled=False):
        return forward(*to_fp32(args), **to_fp32(named))


def in_half(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    # The cache flag selects the rules of white-listed modules: see `casting`.
    with torch.autocast(setting.device_type, setting.dtype, cache_enabled=True):
        return half_inputs(setting, forward, *args, **named)


def in_half_and_back(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    return to_fp32(in_half(setting, forward, *args, **named))


def half_inputs(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    def lower(tensor: Tensor) -> Tensor:
        is_target = any(tensor is target for target in setting.targets)
        return tensor if is_target else tensor.to(setting.dtype)

    is_half = len(args) == 1 and not named and getattr(args[0], "dtype", None) == setting.dtype
    if not is_half and torch.is_autocast_enabled(setting.device_type):
        args, named = map_floats(lower, (args, named))
    return forward(*args, **named)


def level_scopes(
    network: nn.Module, *, half_layers: bool, fp32_norms: bool, fp32_operations: Collection[str]
) -> dict[nn.Module, Scope]:
    """The modules that the rules for operations can't serve, since they do their own arithmetic."""
    scopes: dict[nn.Module, Scope] = {}
    for module in network.modules():
        if module is network:
            continue
        own_batch_norm = (
            isinstance(module, private.BatchNorm) and type(module).forward is not _STOCK_BATCH_NORM
        )
        derives_weights = isinstance(module, ParametrizationList)
        if _is_loss(module) or derives_weights or (own_batch_norm and fp32_norms):
            scopes[module] = in_fp32
        elif half_layers and type(module) in _ALSO_IN_LOSSES:
            if _ALSO_IN_LOSSES[type(module)] not in fp32_operations:
                scopes[module] = half_inputs
        elif half_layers and is_own_layer(module):
            scopes[module] = half_inputs
    return scopes


def _is_loss(module: nn.Module) -> bool:
    """One of PyTorch's, or a module whose `forward` takes a target after its first argument."""
    if isinstance(module, private.LossModule):
        return True
    # A wrapper such as `NetWithLoss` holds the whole network, and is no loss function.
    if next(module.parameters(), None) is not None:
        return False
    arguments = list(inspect.signature(type(module).forward).parameters)[2:]
    return any(map(_TARGET_ARGUMENT.search, arguments))


def is_own_layer(module: nn.Module) -> bool:
    stock = any(
        kind is not nn.Module and kind.__module__.startswith("torch.nn.")
        for kind in type(module).__mro__
    )
    return not stock and not list(module.children()) and not getattr(module, "inplace", False)
