"""Deciding when cuDNN may benchmark its convolution kernels to find the fastest for a shape."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.tree import tensors_in
from truestep.devices import Device

MOST_SHAPES = 4
"""With more batch shapes than this, benchmarking stops, since each new shape costs a search."""


class KernelSearch:
    """Turns cuDNN's benchmarking on for a network with convolutions, while batches have few shapes.

    It must be on in the first step, since cuDNN keeps the kernel that it first chose for a shape.
    The fastest kernel may differ from run to run, so it stays off under `deterministic=True`.
    """

    def __init__(self, network: nn.Module, device: Device, *, deterministic: bool) -> None:
        has_convolutions = any(isinstance(m, private.Convolution) for m in network.modules())
        self._search = device.kernel_search if has_convolutions and not deterministic else None
        self._shapes: set[Any] = set()

    def during(self, batches: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        if self._search is not None:
            self._shapes.update(tuple(t.shape for t in tensors_in(batch)) for batch in batches)
            if len(self._shapes) <= MOST_SHAPES:
                return self._search()
            self._search = None
        return contextlib.nullcontext()
