"""Noticing that the user's code exchanges tensors with other ranks."""

from typing import Any

from truestep._support import private


class CollectiveWatch(private.TorchDispatchMode):
    """A dispatch mode that notes any collective operation.

    Args:
        is_sharded: Whether to pass over the kind by which `fully_shard` gathers parameters.
    """

    supports_higher_order_operators = True

    def __init__(self, is_sharded: bool) -> None:
        super().__init__()
        self.saw_any, self._ours = False, "c10d::_allgather_base_" if is_sharded else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.saw_any |= "c10d" in func.namespace and func.name() != self._ours
        return func(*args, **(kwargs or {}))
