"""When the device may time its convolution kernels, and keep the fastest for each shape."""

import contextlib
from collections.abc import Sequence
from typing import Any

from torch import nn

from truestep._support import private
from truestep._support.tree import tensors_in
from truestep.devices import Device

MOST_SHAPES = 4
"""Each new shape costs a search. Batches of more shapes than this are taken to keep changing."""


class KernelSearch:
    """On from the first step, since cuDNN keeps whichever kernel it first chose for a shape.

    The winner may differ from run to run, so it is off where bits are promised.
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
