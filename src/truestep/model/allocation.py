"""Replaces a network's parameters and buffers, and allocates those on the `meta` device."""

from collections import defaultdict

import torch
from torch import Tensor, nn

from truestep._support import private

Slot = tuple[nn.Module, str]
"""A module, and the name under which it holds a tensor."""


def slots_by_tensor(network: nn.Module) -> dict[Tensor, list[Slot]]:
    """Map each parameter and buffer to its (module, name) pairs. A tied tensor has several."""
    slots = defaultdict(list)
    for module in network.modules():
        for name, tensor in (
            private.parameter_table(module) | private.buffer_table(module)
        ).items():
            if tensor is not None:
                slots[tensor].append((module, name))
    return slots


def assign_to_slots(slots: list[Slot], tensor: Tensor, like: Tensor) -> None:
    """Set `tensor` as the attribute of each (module, name) pair, in place of the tensor `like`.

    If `like` is a `Parameter`, `tensor` is wrapped in one with its `requires_grad` and attributes.
    """
    if isinstance(like, nn.Parameter) and tensor is not like:
        tensor = nn.Parameter(tensor, like.requires_grad)
        vars(tensor).update(vars(like))
    for module, name in slots:
        setattr(module, name, tensor)


def allocate(network: nn.Module, device: torch.device) -> None:
    """Give each `meta` tensor of the network uninitialised memory on `device`.

    Unlike `to_empty`, this keeps tied tensors tied, and keeps the values of the other tensors.
    """
    for tensor, slots in slots_by_tensor(network).items():
        if tensor.is_meta and device.type != "meta":
            assign_to_slots(slots, torch.empty_like(tensor.detach(), device=device), tensor)
