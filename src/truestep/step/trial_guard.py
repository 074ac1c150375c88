"""Contexts that keep trial passes, the extra ones that examine a loss, harmless and repeatable."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep.state.walker import is_plain_tensor

MOST_SAVED_BYTES = 2**28
"""The most that a trial saves for backward, which only a loss like a gradient penalty runs."""

_INDICES = (torch.int32, torch.int64)
_ALONG_A_DIMENSION = (
    *("index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_fill", "index_reduce"),
)


class NotSaved(RuntimeError):
    """Raised if backward needs a tensor that `saving_little` has dropped to save memory."""


class TrialGuard(private.TorchDispatchMode):
    """A dispatch mode that turns dropout off, and raises before an index out of range is used.

    On CUDA, such an index would end the process's use of the device.

    Attributes:
        drew: Whether the pass has drawn other random numbers from PyTorch.
    """

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.drew = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not hasattr(func, "overloadpacket"):
            return func(*args, **kwargs)
        name, named = (
            func.overloadpacket.__name__.strip("_"),
            private.named_arguments(func, args, kwargs),
        )
        for index, size, least in _indices(name, named):
            is_checked = is_plain_tensor(index) and index.dtype in _INDICES and not index.is_meta
            if is_checked and ((index < least) | (index >= size)).any():
                raise IndexError(f"An index of {name} is out of range for a size of {size}.")
        if torch.Tag.nondeterministic_seeded not in func.tags:
            return func(*args, **kwargs)
        if func is torch.ops.aten.bernoulli_.float and args[0].is_floating_point():
            return args[0].fill_(named.get("p", 0.5))  # Dropout then divides by just that.
        if name == "native_dropout":
            return func(args[0], 0.0, True)
        if "scaled_dot_product" in name:
            return func(**named | {"dropout_p": 0.0})
        self.drew = True
        return func(*args, **kwargs)


def _indices(name: str, named: dict[str, Any]) -> Iterator[tuple[Any, int, int]]:
    """Yield each tensor of indices in a call, with its exclusive upper bound and lower bound."""
    if name.startswith("embedding") and "weight" in named and "indices" in named:
        yield named["indices"], len(named["weight"]), 0
    elif name in _ALONG_A_DIMENSION and named["self"].ndim:
        yield named["index"], named["self"].shape[named["dim"]], 0
    elif name in ("index", "index_put", "index_put_impl"):
        dimension = 0
        for index in named["indices"]:
            if index is not None and index.dtype in (torch.bool, torch.uint8):
                dimension += index.ndim
                continue
            yield index, named["self"].shape[dimension], -named["self"].shape[dimension]
            dimension += 1
    elif name in ("nll_loss_forward", "nll_loss2d_forward") and is_plain_tensor(named["target"]):
        target, scores = named["target"], named["self"]
        yield (
            target.where(target != named["ignore_index"], 0),
            scores.shape[min(1, scores.ndim - 1)],
            0,
        )


@contextlib.contextmanager
def saving_little() -> Iterator[None]:
    """Turn gradients on, but save at most `MOST_SAVED_BYTES` of tensors for a backward pass.

    They are freed on exit, since the pass's result is kept while the next trial pass runs.
    """
    room = MOST_SAVED_BYTES
    saved: list[Tensor] = []

    def pack(tensor: Tensor) -> int:
        nonlocal room
        room -= tensor.numel() * tensor.element_size()
        if room < 0:
            return len(saved)
        saved.append(tensor.detach())
        return len(saved) - 1

    def unpack(index: int) -> Tensor:
        if index >= len(saved):
            raise NotSaved
        return saved[index]

    try:
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield
    finally:
        saved.clear()
