"""A network's parameters and buffers, and giving memory to those on the `meta` device."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from truestep._support import private

Slot = tuple[nn.Module, str]
"""A module, and the name under which it holds a tensor."""


def slots_by_tensor(network: nn.Module) -> dict[Tensor, list[Slot]]:
    """Each parameter and buffer with all its places, which are several for a tied one."""
    slots = defaultdict(list)
    for module in network.modules():
        for name, tensor in (
            private.parameter_table(module) | private.buffer_table(module)
        ).items():
            if tensor is not None:
                slots[tensor].append((module, name))
    return slots


def put_in(slots: list[Slot], tensor: Tensor, like: Tensor) -> None:
    """As a parameter, if `like` is one."""
    if isinstance(like, nn.Parameter) and tensor is not like:
        tensor = nn.Parameter(tensor, like.requires_grad)
        vars(tensor).update(vars(like))
    for module, name in slots:
        setattr(module, name, tensor)


def allocate(network: nn.Module, device: torch.device) -> None:
    """Unlike `to_empty`, it keeps tied tensors tied, and the values of those that have any."""
    for tensor, slots in slots_by_tensor(network).items():
        if tensor.is_meta and device.type != "meta":
            put_in(slots, torch.empty_like(tensor.detach(), device=device), tensor)
