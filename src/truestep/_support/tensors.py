"""Small helpers that inspect, move and re-stride tensors."""

from collections.abc import Iterable, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep._support import private
from truestep._support.private import is_sharded, local
from truestep._support.tree import map_held_tensors, map_leaves


def is_finite(tensor: Tensor) -> bool:
    """Return whether a tensor is free of NaN and infinity. A `meta` tensor counts as finite."""
    return tensor.is_meta or bool(tensor.isfinite().all())


def bytes_of(tensor: Tensor) -> Tensor:
    """Return a tensor's values as a flat uint8 tensor on the same device."""
    row = tensor.detach().resolve_conj().reshape(-1)
    if row.stride() != (1,):
        row = row.new_empty(row.shape).copy_(row)
    return row.view(torch.uint8)


def host_bytes(tensor: Tensor) -> np.ndarray:
    """Return a tensor's values as a flat uint8 array, which may share the tensor's memory.

    `Tensor.numpy` would forbid resizing the tensor for good, and the user's code may resize it.
    """
    return np.from_dlpack(bytes_of(tensor).cpu())


def checksum(tensor: Tensor) -> int:
    """Return the sum of a tensor's bytes, read as 64-bit integers, computed on its device."""
    values = bytes_of(tensor)
    if len(values) % 8 or values.storage_offset() % 8:
        values = torch.cat([values, values.new_zeros(-len(values) % 8)])
    return int(values.view(torch.int64).sum())


def detached(value: Any) -> Any:
    """Return the nested `value` with every tensor in it detached from the autograd graph."""
    return map_held_tensors(lambda t: t.detach() if t.requires_grad else t, value)


def to_device(batch: Any, device: torch.device) -> Any:
    """Return a nested batch on `device`, using the `to` method of any object that has one."""

    def move(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            # A copy to the host that didn't block could be read before it has arrived.
            return leaf.to(device, non_blocking=device.type != "cpu")
        return leaf.to(device) if has_to_method(leaf) else leaf

    return map_leaves(move, batch, has_to_method)


def pinnable(tensor: Tensor) -> Tensor:
    """Return the tensor, or a copy if it is expanded, because pinning fails on a stride of 0."""
    return tensor.clone() if tensor.layout == torch.strided and 0 in tensor.stride() else tensor


def has_to_method(value: Any) -> bool:
    """Return whether `value` should be moved by its `to` method, as a packed sequence is."""
    # The `to` of a `BatchEncoding` works in place, which would change the user's data.
    return callable(getattr(value, "to", None)) and not isinstance(value, Mapping)


class HostCopy:
    """Caches a host copy of a device tensor, so that only the first use waits for the device."""

    def __init__(self) -> None:
        self._source: tuple[int, int] | None = None

    def on_device_of(self, tensor: Tensor, other: Tensor) -> Tensor:
        """Return `tensor` on the device of `other`, copying it again only if it has changed."""
        if tensor.device == other.device:
            return tensor
        if self._source != (source := (tensor.data_ptr(), private.version(tensor))):
            self._source, self._copy = source, tensor.to(other.device)
        return self._copy


# A step goes over every tensor several times. With `map` and C functions, the usual case of
# these checks costs a third of a Python loop, which shows in a network of many small tensors.


def all_local(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors, with each DTensor replaced by this rank's shard."""
    plain = {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
    return tensors if plain else list(map(local, tensors))


def strides_of(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return list(map(Tensor.stride, tensors))  # type: ignore[arg-type]


def all_dense_fp32(tensors: Iterable[Tensor]) -> bool:
    return {(torch.strided, torch.float32)}.issuperset(map(attrgetter("layout", "dtype"), tensors))


def with_strides_of(tensor: Tensor, model: Tensor) -> Tensor:
    """Return the values of `tensor` with the strides of `model`, copying only if necessary.

    Fused optimizer kernels assume that their operands have equal strides, and don't check.
    """
    if tensor.stride() == model.stride():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    if not is_sharded(tensor) and all(size == 1 or has == wanted for size, has, wanted in steps):
        return tensor.as_strided(tensor.shape, model.stride())  # Only dimensions of size 1 differ.
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
