"""Tensors inside nested batches, and inside shards."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """`value` with `function` applied to each tensor in its lists, tuples and mappings."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, Mapping):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        items = [map_tensors(function, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def tensors_in(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from tensors_in(item)


def count_samples(batch: Any) -> int:
    """The length of the batch's first tensor, or 1 if it has none."""
    return next((tensor.shape[0] for tensor in tensors_in(batch) if tensor.ndim), 1)


def to_device(batch: Any, device: torch.device) -> Any:
    """Move a batch. Objects with a `to` of their own, such as packed sequences, use it."""
    if isinstance(batch, Tensor):
        # A copy to the host that didn't block could be read before it has arrived.
        return batch.to(device, non_blocking=device.type != "cpu")
    if isinstance(batch, Mapping):
        return {key: to_device(item, device) for key, item in batch.items()}
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, list | tuple):
        items = [to_device(item, device) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the half second that importing that class takes."""
    return hasattr(tensor, "_local_tensor")


def local(tensor: Tensor) -> Tensor:
    """This rank's shard of a DTensor, sharing its memory; any other tensor itself."""
    return getattr(tensor, "_local_tensor", tensor)


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor` with the strides of `model`. Fused kernels assume them, and don't check."""
    if tensor.stride() == model.stride():
        return tensor
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
