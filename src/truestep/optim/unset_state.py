"""The state that an optimizer made when it was built, for parameters on the `meta` device."""

import torch
from torch import Tensor
from torch.optim import Adagrad, Optimizer

from truestep.errors import InputError


def require_known_start(optimizer: Optimizer) -> None:
    """Most optimizers make their state in the first step. Of PyTorch's, only Adagrad doesn't."""
    values = (value for state in optimizer.state.values() for value in state.values())
    if not isinstance(optimizer, Adagrad) and any(map(_is_unset, values)):
        raise InputError(
            f"optimizer {type(optimizer).__name__} has state on the meta device, whose values are "
            "unknown. Build the network on the CPU, or use an optimizer such as AdamW."
        )


def start_unset_state(optimizer: Optimizer) -> None:
    """Call it once the optimizer has parameters with memory."""
    for group in optimizer.param_groups if isinstance(optimizer, Adagrad) else ():
        for parameter in (p for p in group["params"] if not p.is_meta):
            state = optimizer.state[parameter]
            if _is_unset(state.get("sum")):
                start = optimizer.defaults["initial_accumulator_value"]
                state["sum"] = torch.full_like(parameter.detach(), start)
            if _is_unset(state.get("step")):
                state["step"] = torch.zeros((), device="cpu")


def _is_unset(value: object) -> bool:
    return isinstance(value, Tensor) and value.is_meta
