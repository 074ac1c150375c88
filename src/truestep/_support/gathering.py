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


def gathered_parameters(block: Any) -> list[GatheredParameter]:
    """Those that the block gathers itself. None, if it has a policy for their dtype."""
    state = block._get_fsdp_state()
    groups = getattr(state, "_fsdp_param_groups", None)
    groups = [state._fsdp_param_group] if groups is None else groups
    return [
        GatheredParameter(parameter)
        for group in groups
        if group is not None and group.mp_policy.param_dtype is None
        for parameter in group.fsdp_params
    ]
