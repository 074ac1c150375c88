"""Access to the private state of `fully_shard`, whose public API gathers a block in one dtype."""

from typing import Any

import torch
from torch import Tensor, nn

_NOT_YET = object()


class GatheredParameter:
    """A handle on one parameter under `fully_shard`, to set the dtype that it is gathered in."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._copies: dict[torch.dtype | None, tuple[Any, Any]] = {}

    @property
    def sharded(self) -> nn.Parameter:
        return self._state.sharded_param

    @property
    def whole(self) -> Tensor:
        """The gathered tensor. It exists after a first gather, without memory between passes."""
        return self._state._unsharded_param

    def gather_as(self, dtype: torch.dtype | None) -> None:
        """Set the dtype of later gathers, or None for the parameter's dtype.

        Call this only while the block is not gathered.
        """
        state = self._state
        if dtype != state.param_dtype:
            now = state.all_gather_outputs, vars(state).pop("_unsharded_param", _NOT_YET)
            self._copies[state.param_dtype] = now
            state.param_dtype = dtype
            state.all_gather_outputs, whole = self._copies.get(dtype, ([], _NOT_YET))
            if whole is not _NOT_YET:
                state._unsharded_param = whole


def gathered_parameters(block: nn.Module) -> list[GatheredParameter]:
    """Return handles on the parameters that the block gathers, without those of inner blocks.

    The list is empty if the block has a mixed-precision policy that sets their dtype.
    """
    groups = (group for group in _groups(block) if group.mp_policy.param_dtype is None)
    return [GatheredParameter(parameter) for group in groups for parameter in group.fsdp_params]


def gather(block: nn.Module) -> None:
    """Gather the block's parameters. Unlike `block.unshard()`, this keeps what `gather_as` set."""
    for group in _groups(block):
        group.unshard()
        group.wait_for_unshard()


def _groups(block: Any) -> list[Any]:
    """Return the block's parameter groups in `fully_shard`."""
    state = block._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most.
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups
