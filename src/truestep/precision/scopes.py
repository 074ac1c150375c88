"""Modules that run in a precision of their own, for as long as a pass lasts."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import ParametrizationList

from truestep.precision.tensors import map_floats, to_fp32

# Called as scope(device_type, dtype, forward, *args, **kwargs), in place of a module's forward.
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
_STOCK_BATCH_NORM = nn.BatchNorm2d.forward


def in_fp32(device_type: str, dtype: torch.dtype, forward: Any, /, *args: Any, **named: Any) -> Any:
    with torch.autocast(device_type, dtype, enabled=False):
        return forward(*to_fp32(args), **to_fp32(named))


def in_half(device_type: str, dtype: torch.dtype, forward: Any, /, *args: Any, **named: Any) -> Any:
    # The cache flag selects the rules of white-listed modules: see `casting`.
    with torch.autocast(device_type, dtype, cache_enabled=True):
        return half_inputs(device_type, dtype, forward, *args, **named)


def in_half_and_back(
    device_type: str, dtype: torch.dtype, forward: Any, /, *args: Any, **named: Any
) -> Any:
    return to_fp32(in_half(device_type, dtype, forward, *args, **named))


def half_inputs(
    device_type: str, dtype: torch.dtype, forward: Any, /, *args: Any, **named: Any
) -> Any:
    if torch.is_autocast_enabled(device_type):
        args, named = map_floats(lambda tensor: tensor.to(dtype), (args, named))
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
            isinstance(module, nn.modules.batchnorm._BatchNorm)
            and type(module).forward is not _STOCK_BATCH_NORM
        )
        derives_weights = isinstance(module, ParametrizationList)
        if _is_loss(module) or derives_weights or (own_batch_norm and fp32_norms):
            scopes[module] = in_fp32
        elif half_layers and type(module) in _ALSO_IN_LOSSES:
            if _ALSO_IN_LOSSES[type(module)] not in fp32_operations:
                scopes[module] = half_inputs
        elif half_layers and _is_own_layer(module):
            scopes[module] = half_inputs
    return scopes


def _is_loss(module: nn.Module) -> bool:
    # A wrapper such as `NetWithLoss` holds the whole network, and is no loss function.
    named_so = type(module).__name__.endswith(("Loss", "Criterion", "CrossEntropy"))
    return isinstance(module, nn.modules.loss._Loss) or (named_so and not list(module.parameters()))


def _is_own_layer(module: nn.Module) -> bool:
    stock = any(
        kind is not nn.Module and kind.__module__.startswith("torch.nn.")
        for kind in type(module).__mro__
    )
    return not stock and not list(module.children()) and not getattr(module, "inplace", False)


@contextlib.contextmanager
def applied(
    scopes: Mapping[nn.Module, Scope], device_type: str, dtype: torch.dtype
) -> Iterator[None]:
    """Put each scope around its module's `forward`, and leave nothing behind.

    Hooks would miss a direct call of `forward`, and can't hold a `with` block open.
    """
    shadowed = [(vars(module), vars(module).get("forward")) for module in scopes]
    for module, scope in scopes.items():
        own = module.forward
        # A bound method is a new object each time, for which the compiler would compile anew.
        call = (own.__func__, own.__self__) if inspect.ismethod(own) else (own,)
        forward = functools.partial(scope, device_type, dtype, *call)
        forward.__wrapped__ = own  # type: ignore[attr-defined]
        vars(module)["forward"] = forward
    try:
        yield
    finally:
        for attributes, earlier in shadowed:
            if earlier is None:
                del attributes["forward"]
            else:
                attributes["forward"] = earlier
