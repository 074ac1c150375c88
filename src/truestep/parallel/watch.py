"""Noticing that the user's code exchanges tensors with other ranks."""

from typing import Any

from truestep._support import private


class CollectiveWatch(private.TorchDispatchMode):
    """A dispatch mode that notes any collective operation.

    Args:
        is_sharded: Whether to pass over the kind by which `fully_shard` gathers parameters.
        is_split: Whether to pass over those of DTensors.
    """

    supports_higher_order_operators = True

    def __init__(self, is_sharded: bool, is_split: bool) -> None:
        super().__init__()
        self.saw_any = False
        self._ours = ("c10d::_allgather_base_",) * is_sharded + ("_c10d_functional::",) * is_split

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_any |= "c10d" in func.namespace and not func.name().startswith(self._ours)
        return func(*args, **(kwargs or {}))
