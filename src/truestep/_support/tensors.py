"""Counting, moving and comparing tensors."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.private import is_sharded, local
from truestep._support.tree import map_held_tensors, map_leaves


def is_finite(tensor: Tensor) -> bool:
    """Whether all its values are. A tensor on `meta` has none that isn't."""
    return tensor.is_meta or bool(tensor.isfinite().all())


def bytes_of(tensor: Tensor) -> Tensor:
    """Its values as one row of bytes, on its device."""
    row = tensor.detach().resolve_conj().reshape(-1)
    if row.stride() != (1,):
        row = row.new_empty(row.shape).copy_(row)
    return row.view(torch.uint8)


def checksum(tensor: Tensor) -> int:
    """Of a tensor's bytes, on its device and at the speed of reading them."""
    values = bytes_of(tensor)
    if len(values) % 8 or values.storage_offset() % 8:
        values = torch.cat([values, values.new_zeros(-len(values) % 8)])
    return int(values.view(torch.int64).sum())


def detached(value: Any) -> Any:
    """`value` with no tensor in it that holds on to a graph."""
    return map_held_tensors(lambda t: t.detach() if t.requires_grad else t, value)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch. Objects with a `to` of their own, such as packed sequences, use it."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # A copy to the host that didn't block could be read before it has arrived.
            return leaf.to(device, non_blocking=device.type != "cpu")
        return leaf.to(device) if has_to_method(leaf) else leaf

    return map_leaves(move, batch, has_to_method)


def pinnable(tensor: Tensor) -> Tensor:
    """Pinning copies a tensor with its strides, which fails for an expanded one."""
    return tensor.clone() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


def has_to_method(value: Any) -> bool:
    # The `to` of a `BatchEncoding` works in place, which would move the user's own data.
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)


class HostCopy:
    """A cached copy of a device's tensor, for counting on the host without a wait each time."""

    def __init__(self) -> None:
        self._source: tuple[int, int] | None = None

    def on_device_of(self, tensor: Tensor, other: Tensor) -> Tensor:
        """`tensor` on the device of `other`."""
        if tensor.device == other.device:
            return tensor
        if self._source != (source := (tensor.data_ptr(), private.version(tensor))):
            self._source, self._copy = source, tensor.to(other.device)
        return self._copy


# A step goes over every tensor several times. With `map` and C functions, the usual case of
# these checks costs a third of a Python loop, which shows in a network of many small tensors.


def all_local(tensors: list[Tensor]) -> list[Tensor]:
    plain = {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
    return tensors if plain else list(map(local, tensors))


def strides_of(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return list(map(Tensor.stride, tensors))  # type: ignore[arg-type]


def all_dense_fp32(tensors: Iterable[Tensor]) -> bool:
    return {(torch.strided, torch.float32)}.issuperset(map(attrgetter("layout", "dtype"), tensors))


def with_strides_of(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor` with the strides of `model`. Fused kernels assume them, and don't check."""
    if tensor.stride() == model.stride():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    if not is_sharded(tensor) and all(size == 1 or own == theirs for size, own, theirs in steps):
        return tensor.as_strided(tensor.shape, model.stride())  # As for a 1x1 convolution.
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
