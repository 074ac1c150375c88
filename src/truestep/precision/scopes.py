"""Scopes: wrappers around a module's `forward` that set the precision in which it runs.

They are in place only during a pass.
"""

import functools
import inspect
import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import ParametrizationList

from truestep._support import private
from truestep._support.floats import map_floats, to_fp32
from truestep.precision.casting import CastingMode


class CastContext(NamedTuple):
    """What a wrapper that sets one module's precision needs to know about the current pass.

    Attributes:
        dtype: The half dtype.
        mode: The function mode that casts each operation's operands.
        targets: The batch's target tensors, which must not be cast to half.
    """

    device_type: str
    dtype: torch.dtype
    mode: CastingMode
    targets: list[Tensor]


# Called as scope(context, forward, *args, **kwargs), in place of a module's forward.
Scope = Callable[..., Any]

# At O2 and O3 these layers get half inputs. The matching functions keep their input's dtype,
# because handwritten losses call them on `logits.float()`.
_LAYERS_ALSO_IN_LOSSES = {
    nn.Softmax: "softmax",
    nn.Softmax2d: "softmax",
    nn.LogSoftmax: "log_softmax",
    nn.Sigmoid: "sigmoid",
    nn.Softplus: "softplus",
}
_TARGET_ARGUMENT = re.compile(r"target|label|true|truth|^(y|gt)(_|$)", re.I)
_STOCK_BATCH_NORM = nn.BatchNorm2d.forward


def in_fp32(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call `forward` with its inputs in fp32, and with casting to half turned off."""
    with torch.autocast(context.device_type, context.dtype, enabled=False):
        return forward(*to_fp32(args), **to_fp32(named))


def in_half(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call `forward` with its inputs and operations in half, as for a white-listed module."""
    # `CastingMode` reads the cache flag as the sign of a white-listed module: see casting.py.
    with torch.autocast(context.device_type, context.dtype, cache_enabled=True):
        return half_inputs(context, forward, *args, **named)


def in_half_and_back(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call `forward` in half, as `in_half` does, and cast its result back to fp32."""
    return to_fp32(in_half(context, forward, *args, **named))


def half_inputs(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call `forward` with its float inputs cast to half, except for the batch's targets.

    Nothing is cast where autocast is off, as inside a black-listed module.
    """
    is_half = len(args) == 1 and not named and getattr(args[0], "dtype", None) == context.dtype
    if not is_half and torch.is_autocast_enabled(context.device_type):
        args, named = map_floats(functools.partial(_to_half, context), (args, named))
    return forward(*args, **named)


def _to_half(context: CastContext, tensor: Tensor) -> Tensor:
    is_target = any(tensor is target for target in context.targets)
    return tensor if is_target else tensor.to(context.dtype)


def level_scopes(
    network: nn.Module, *, half_layers: bool, fp32_norms: bool, fp32_operations: Collection[str]
) -> dict[nn.Module, Scope]:
    """Return a wrapper of `forward` for each module that must be cast as a whole.

    Casting each operation is not enough for these. Loss modules and weight parametrizations, for
    example, run entirely in fp32.

    Args:
        half_layers: Whether custom layers, and layers such as `nn.Softmax`, get half inputs, as at
            O2 and O3.
        fp32_norms: Whether a BatchNorm with a custom `forward` runs in fp32.
        fp32_operations: The black-listed operations, whose layers don't get half inputs.
    """
    scopes: dict[nn.Module, Scope] = {}
    for module in network.modules():
        if module is network:
            continue
        custom_batch_norm = (
            isinstance(module, private.BatchNorm) and type(module).forward is not _STOCK_BATCH_NORM
        )
        derives_weights = isinstance(module, ParametrizationList)
        if _is_loss(module) or derives_weights or (custom_batch_norm and fp32_norms):
            scopes[module] = in_fp32
        elif half_layers and type(module) in _LAYERS_ALSO_IN_LOSSES:
            if _LAYERS_ALSO_IN_LOSSES[type(module)] not in fp32_operations:
                scopes[module] = half_inputs
        elif half_layers and is_custom_layer(module):
            scopes[module] = half_inputs
    return scopes


def _is_loss(module: nn.Module) -> bool:
    """Return whether a module is a loss function.

    That is one of PyTorch's losses, or a module without parameters whose `forward` has a later
    argument with a name such as `target` or `label`.
    """
    if isinstance(module, private.LossModule):
        return True
    # A wrapper such as `NetWithLoss` holds the whole network, and is not a loss function.
    if next(module.parameters(), None) is not None or isinstance(module, torch.jit.ScriptModule):
        return False
    arguments = list(inspect.signature(type(module).forward).parameters)[2:]
    return any(map(_TARGET_ARGUMENT.search, arguments))


def is_custom_layer(module: nn.Module) -> bool:
    """Return whether a module has no children, is not PyTorch's, and does not work in place."""
    stock = any(
        kind is not nn.Module and kind.__module__.startswith("torch.nn.")
        for kind in type(module).__mro__
    )
    return not stock and not list(module.children()) and not getattr(module, "inplace", False)
