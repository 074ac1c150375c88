"""The private names of `fully_shard`, which can gather a block only in one dtype by itself."""

from typing import Any

import torch
from torch import Tensor, nn

_NOT_YET = object()


class GatheredParameter:
    """One parameter under `fully_shard`, which has a whole copy of it while its block runs."""

    def __init__(self, state: Any) -> None:
        self._state = state
        self._copies: dict[torch.dtype | None, tuple[Any, Any]] = {}

    @property
    def sharded(self) -> nn.Parameter:
        return self._state.sharded_param

    @property
    def whole(self) -> Tensor:
        """It exists once the block has been gathered, and has no memory between passes."""
        return self._state._unsharded_param

    def gather_as(self, dtype: torch.dtype | None) -> None:
        """None is the parameter's own dtype. Call it only while the block is not gathered."""
        state = self._state
        if dtype != state.param_dtype:
            now = state.all_gather_outputs, vars(state).pop("_unsharded_param", _NOT_YET)
            self._copies[state.param_dtype] = now
            state.param_dtype = dtype
            state.all_gather_outputs, whole = self._copies.get(dtype, ([], _NOT_YET))
            if whole is not _NOT_YET:
                state._unsharded_param = whole


def gathered_parameters(block: nn.Module) -> list[GatheredParameter]:
    """Those that the block gathers itself. None, if it has a policy for their dtype."""
    groups = (group for group in _groups(block) if group.mp_policy.param_dtype is None)
    return [GatheredParameter(parameter) for group in groups for parameter in group.fsdp_params]


def gather(block: nn.Module) -> None:
    """`block.unshard()`, which would first set each parameter's dtype back."""
    for group in _groups(block):
        group.unshard()
        group.wait_for_unshard()


def _groups(block: Any) -> list[Any]:
    state = block._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)  # torch 2.11 has one at most.
    return list(filter(None, [state._fsdp_param_group])) if groups is None else groups
