"""Optimizer state that was created before the parameters were moved to their device."""

from collections.abc import Container
from operator import methodcaller

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from truestep._support.tree import map_tensors
from truestep.errors import InputError


def require_known_start(optimizer: Optimizer) -> None:
    """Raise if the optimizer has state on the meta device whose initial values we don't know.

    Most optimizers create their state in the first step. Of PyTorch's, only Adagrad creates it in
    the constructor, and `start_unset_state` can initialise that.
    """
    values = (value for state in optimizer.state.values() for value in state.values())
    if not isinstance(optimizer, Adagrad) and any(map(_is_unset, values)):
        raise InputError(
            f"optimizer {type(optimizer).__name__} has state on the meta device, whose values are "
            "unknown. Build the network on the CPU, or use an optimizer such as AdamW."
        )


def start_unset_state(optimizer: Optimizer) -> None:
    """Initialise Adagrad's state that is on the meta device, once its parameters have memory."""
    for group in optimizer.param_groups if isinstance(optimizer, Adagrad) else ():
        for parameter in (p for p in group["params"] if not p.is_meta):
            state = optimizer.state[parameter]
            if _is_unset(state.get("sum")):
                start = optimizer.defaults["initial_accumulator_value"]
                state["sum"] = torch.full_like(parameter.detach(), start)
            if _is_unset(state.get("step")):
                state["step"] = torch.zeros((), device="cpu")


def move_state(optimizer: Optimizer, moved: Container[Tensor]) -> None:
    """Move the optimizer's state of the parameters in `moved` to those parameters' devices.

    As in PyTorch's `load_state_dict`, the `step` count moves only for a fused or capturable group.
    """
    for group in optimizer.param_groups:
        counts_on_device = group.get("capturable") or group.get("fused")
        for parameter in (p for p in group["params"] if p in moved and p in optimizer.state):
            state, move = optimizer.state[parameter], methodcaller("to", parameter.device)
            for key in (key for key in state if key != "step" or counts_on_device):
                state[key] = map_tensors(move, state[key])


def _is_unset(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta
