"""Finds and converts the floating-point tensors in a network's arguments and results."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from truestep._support.tree import map_leaves, tensors_in

HALVES = (torch.float16, torch.bfloat16)
CASTABLE = (*HALVES, torch.float32)


@functools.cache
def widest_float_dtype(device: torch.device) -> torch.dtype:
    """Return float64, or float32 if the device has no float64, as Apple's MPS does not."""
    if device.type not in ("cpu", "cuda"):
        try:
            torch.zeros((), dtype=torch.float64, device=device).add_(1)
        except (TypeError, RuntimeError):
            return torch.float32
    return torch.float64


def to_widest_float(tensor: Tensor) -> Tensor:
    """Return the tensor in float64, or in float32 if its device has no float64."""
    return tensor.to(widest_float_dtype(tensor.device))


def map_floats(change: Callable[[Tensor], Tensor], value: Any) -> Any:
    """Return the nested `value` with `change` applied to each fp16, bf16 or fp32 tensor in it."""
    return map_leaves(
        lambda leaf: change(leaf) if isinstance(leaf, Tensor) and leaf.dtype in CASTABLE else leaf,
        value,
    )


def floats_in(value: Any) -> list[Tensor]:
    """Return the fp16, bf16 and fp32 tensors in a nested value."""
    return [tensor for tensor in tensors_in(value) if tensor.dtype in CASTABLE]


def to_fp32(value: Any) -> Any:
    """Return the nested `value` with each fp16 or bf16 tensor converted to fp32."""
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALVES else value
    return map_floats(lambda tensor: tensor.float(), value)
