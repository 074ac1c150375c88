"""Support for torchao's low-bit Adam optimizers, whose moments are quantised tensors."""

from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from truestep._support.private import is_sharded, local
from truestep._support.quantised import SavedParts, copy_parts, is_quantised


def is_low_bit(optimizer: Optimizer) -> bool:
    """Return whether `optimizer` is one of torchao's low-bit Adams."""
    return hasattr(optimizer, "_new_buffer")


def make_rates_tensors(optimizer: Optimizer) -> None:
    """Convert each group's `lr` to a tensor: torchao refuses the floats that schedules write."""
    for group in optimizer.param_groups:
        if not isinstance(group["lr"], Tensor):
            group["lr"] = torch.tensor(group["lr"], dtype=torch.float32)


def restored_moment(optimizer: Any, parameter: Tensor, key: str, saved: Any, place: Any) -> Tensor:
    """Return a saved Adam moment, quantised and sharded as the optimizer would make it.

    `key` is the moment's name, such as "exp_avg". A sharded moment is saved as plain values, and is
    quantised again here.
    """
    is_signed = key == "exp_avg"
    moment = optimizer._new_buffer(parameter.detach(), is_signed)
    if isinstance(saved, SavedParts) or is_quantised(saved):
        if not is_sharded(moment):
            return copy_parts(moment, saved)
        whole = optimizer._new_buffer(torch.empty(saved.shape, device="cpu"), is_signed)
        saved = copy_parts(whole, saved).dequantize()  # type: ignore[attr-defined]
    local(moment).copy_(local(place(saved, parameter)).to(moment.device))
    return moment
