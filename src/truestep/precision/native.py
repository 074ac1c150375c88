"""Casting without Python for each operation.

Autocast casts the weights and operands of products. Whatever else a level asks for is done at the
edges of the modules that it concerns.
"""

import functools
import re
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.floats import HALVES, map_floats, to_fp32
from truestep.precision.scopes import Scope, Setting, half_inputs, is_own_layer

_NORMS = (private.NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm, nn.LocalResponseNorm)
_HALF_LAYERS = tuple(
    f"torch.nn.modules.{kind}" for kind in ("activation", "pooling", "dropout", "upsampling")
)
_ABOUT_DTYPES = re.compile(r"half|float16|dtype|autocast|(scalar|same|input) type|primitive", re.I)


def is_about_dtypes(error: Exception) -> bool:
    """Whether an error may be one that casting by rules avoids."""
    return _ABOUT_DTYPES.search(str(error)) is not None


@functools.cache
def weight_cache_is_safe() -> bool:
    """Whether autocast's copy of a weight has a gradient, if it was first made without them."""
    with torch.inference_mode(False), torch.enable_grad():
        weight = torch.ones(1, 1, device="cpu", requires_grad=True)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=True):
            with torch.no_grad():
                weight @ weight
            return (weight @ weight).requires_grad


def edges(
    module: nn.Module, forced: Mapping[nn.Module, bool], *, half: bool, fp32_norms: bool | None
) -> Iterator[tuple[nn.Module, Scope]]:
    """The layers in `module` to which autocast alone would give other dtypes than the level does.

    Args:
        forced: The listed modules, and whether each is half.
        half: Whether layers are half, as at O2 and O3.
        fp32_norms: None leaves them to autocast.
    """
    if forced.get(module):
        half, fp32_norms = True, False
    if scope := _edge_of(module, half, fp32_norms):
        yield module, scope
    for child in module.children():
        yield from edges(child, forced, half=half, fp32_norms=fp32_norms)


def _edge_of(module: nn.Module, half: bool, fp32_norms: bool | None) -> Scope | None:
    if isinstance(module, nn.RNNBase):  # Autocast runs cuDNN's in fp16, even for bfloat16.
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
    if is_own_layer(module) and list(module.parameters()):
        return _result_as_input
    return None


def _by_rules(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    """For a layer of one operation, which then costs little."""
    return _under_rules(setting, False, forward, args, named)


def _half_by_rules(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    return _under_rules(setting, True, forward, args, named)


def _under_rules(setting: Setting, white: bool, forward: Any, args: Any, named: Any) -> Any:
    lowering = torch.is_autocast_enabled(setting.device_type)
    with torch.autocast(setting.device_type, setting.dtype, lowering, white), setting.rules:
        return forward(*args, **named)


def _fp32_inputs(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    return forward(*map(to_fp32, args), **named)


def _half_result(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    result = forward(*args, **named)
    if not torch.is_autocast_enabled(setting.device_type):
        return result
    if isinstance(result, Tensor) and result.dtype == setting.dtype:
        return result
    return map_floats(lambda tensor: tensor.to(setting.dtype), result)


def _half_inputs_and_result(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    return _half_result(setting, half_inputs, setting, forward, *args, **named)


def _result_as_input(setting: Setting, forward: Any, /, *args: Any, **named: Any) -> Any:
    """A handwritten norm or gain returns fp32 only because its weight is.

    The weight is not swapped for a half copy, since a layer may write to it.
    """
    result, given = forward(*args, **named), args[0] if args else None
    if not (isinstance(result, Tensor) and isinstance(given, Tensor)):
        return result
    is_widened = given.dtype == setting.dtype and result.dtype == torch.float32
    return result.to(given.dtype) if is_widened and result.shape == given.shape else result
