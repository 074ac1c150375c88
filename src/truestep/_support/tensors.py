"""Tensors inside nested batches, and inside shards."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from truestep._support import private
from truestep._support.private import is_sharded, local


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


def count_other_than(ignored: int, labels: Tensor) -> Tensor | int:
    if labels.is_cpu:  # NumPy takes a tenth of the time, which shows in a small network's step.
        return int(np.count_nonzero(labels.long().numpy() != ignored))
    return (labels.long() != ignored).sum()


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


class HostCopy:
    """A GPU's tensor for counting on the host, where fetching it each time would be a wait."""

    def __init__(self) -> None:
        self._source: tuple[int, int] | None = None

    def beside(self, tensor: Tensor, other: Tensor) -> Tensor:
        """`tensor` on the device of `other`."""
        if tensor.device == other.device:
            return tensor
        if self._source != (source := (tensor.data_ptr(), private.version(tensor))):
            self._source, self._copy = source, tensor.to(other.device)
        return self._copy


def in_usual_layout(outputs: Any) -> Any:
    """Channels-last images made contiguous, for users' code that calls `.view` on them."""
    if not any(t.ndim == 4 and not t.is_contiguous() for t in tensors_in(outputs)):
        return outputs
    return tree_map_only(Tensor, lambda t: t.contiguous() if t.ndim == 4 else t, outputs)


# A step goes over every tensor several times. With `map` and C functions, the usual case of
# these checks costs a third of a Python loop, which shows in a network of many small tensors.


def all_local(tensors: list[Tensor]) -> list[Tensor]:
    plain = {Tensor, torch.nn.Parameter}.issuperset(map(type, tensors))
    return tensors if plain else list(map(local, tensors))


def strides_of(tensors: Iterable[Tensor]) -> list[tuple[int, ...]]:
    return list(map(Tensor.stride, tensors))  # type: ignore[arg-type]


def all_dense_fp32(tensors: Iterable[Tensor]) -> bool:
    return {(torch.strided, torch.float32)}.issuperset(map(attrgetter("layout", "dtype"), tensors))


def laid_out_like(tensor: Tensor, model: Tensor) -> Tensor:
    """`tensor` with the strides of `model`. Fused kernels assume them, and don't check."""
    if tensor.stride() == model.stride():
        return tensor
    steps = zip(tensor.shape, tensor.stride(), model.stride(), strict=True)
    if not is_sharded(tensor) and all(size == 1 or own == theirs for size, own, theirs in steps):
        return tensor.as_strided(tensor.shape, model.stride())  # As for a 1x1 convolution.
    return torch.empty_like(model, dtype=tensor.dtype).copy_(tensor)
