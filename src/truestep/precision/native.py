"""Mixed precision through PyTorch's autocast, which costs no Python for each operation.

Autocast casts the operands of matrix products and convolutions. Whatever else an AMP level asks for
is done by "scopes": wrappers around a layer's `forward` that cast its inputs or result.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.floats import HALVES, map_floats, to_fp32
from truestep.precision.scopes import CastContext, Scope, half_inputs, is_custom_layer

_NORMS = (private.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm)
_HALF_LAYERS = tuple(
    f"torch.nn.modules.{kind}" for kind in ("activation", "pooling", "dropout", "upsampling")
)
_ABOUT_DTYPES = re.compile(r"half|float16|dtype|autocast|(scalar|same|input) type|primitive", re.I)


def is_about_dtypes(error: Exception) -> bool:
    """Return whether an error's message is about dtypes, so that autocast may be its cause."""
    return _ABOUT_DTYPES.search(str(error)) is not None


@functools.cache
def weight_cache_is_safe() -> bool:
    """Return whether autocast's cache of half weights is safe to use in this version of PyTorch.

    It is unsafe if a copy that was cached under `no_grad` is reused later with gradients on,
    because the weight then gets no gradient.
    """
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.ones(1, 1, device="cpu", requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
            with torch.no_grad():
                weight @ weight
            return (weight @ weight).requires_grad


def layer_scopes(
    module: nn.Module, forced: Mapping[nn.Module, bool], *, half: bool, fp32_norms: bool | None
) -> Iterator[tuple[nn.Module, Scope]]:
    """Yield `(layer, wrapper)` for each layer that autocast alone would run in the wrong dtype.

    The wrapper goes around the layer's `forward`, and casts as the AMP level asks.

    Args:
        module: The module to search, with all its descendants.
        forced: Maps each module of the white or black list to whether it must run in half.
        half: Whether the level runs all layers in half, as O2 and O3 do.
        fp32_norms: Whether norms run in fp32. None leaves them to autocast.
    """
    if forced.get(module):
        half, fp32_norms = True, False
    if scope := _scope_for(module, half, fp32_norms):
        yield module, scope
    for child in module.children():
        yield from layer_scopes(child, forced, half=half, fp32_norms=fp32_norms)


def _scope_for(module: nn.Module, half: bool, fp32_norms: bool | None) -> Scope | None:
    """Return a wrapper of `forward` that gives a layer the AMP level's dtype, if it needs one.

    Returns None where autocast already gives that dtype.
    """
    if isinstance(module, nn.RNNBase):  # Autocast runs cuDNN's RNNs in fp16, even for bfloat16.
        return _by_rules
    if isinstance(module, _NORMS) and fp32_norms is not None:
        if fp32_norms:
            return (
                _by_rules if any(p.dtype in HALVES for p in module.parameters()) else _fp32_inputs
            )
        if not half:
            return _by_rules
        return half_inputs if isinstance(module, private.NormBase) else _half_by_rules
    if not half or getattr(module, "inplace", False) or isinstance(module, nn.MultiheadAttention):
        return None
    if isinstance(module, nn.Embedding | nn.EmbeddingBag):
        return _half_result
    if type(module).__module__ in _HALF_LAYERS:
        return _half_inputs_and_result
    if is_custom_layer(module) and list(module.parameters()):
        return _result_as_input
    return None


def _by_rules(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call a layer's `forward` with `CastingMode` casting its operations, in place of autocast.

    That runs Python for each operation, which is cheap for a layer that has only one.
    """
    return _under_rules(context, False, forward, args, named)


def _half_by_rules(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call a layer's `forward` with `CastingMode` casting to half, as in a white-listed module."""
    return _under_rules(context, True, forward, args, named)


def _under_rules(context: CastContext, white: bool, forward: Any, args: Any, named: Any) -> Any:
    casts_to_half = torch.is_autocast_enabled(context.device_type)
    with torch.autocast(context.device_type, context.dtype, casts_to_half, white), context.mode:
        return forward(*args, **named)


def _fp32_inputs(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    return forward(*map(to_fp32, args), **named)


def _half_result(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call `forward`, and cast its result to half unless autocast is off."""
    result = forward(*args, **named)
    if not torch.is_autocast_enabled(context.device_type):
        return result
    if isinstance(result, Tensor) and result.dtype == context.dtype:
        return result
    return map_floats(lambda tensor: tensor.to(context.dtype), result)


def _half_inputs_and_result(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    return _half_result(context, half_inputs, context, forward, *args, **named)


def _result_as_input(context: CastContext, forward: Any, /, *args: Any, **named: Any) -> Any:
    """Call a custom layer's `forward`, and cast an fp32 result back to its input's half dtype.

    A handwritten norm or gain returns fp32 only because its weight is fp32. Only a result of the
    input's shape is cast. The weight is not swapped for a half copy, since a layer may write to it.
    """
    result, given = forward(*args, **named), args[0] if args else None
    if not (isinstance(result, Tensor) and isinstance(given, Tensor)):
        return result
    is_widened = given.dtype == context.dtype and result.dtype == torch.float32
    return result.to(given.dtype) if is_widened and result.shape == given.shape else result
