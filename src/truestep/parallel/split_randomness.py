"""Random numbers for what lies between a layer split by columns and one split by rows."""

import zlib
from typing import Any

import torch

from truestep._support import private
from truestep.devices import Device
from truestep.devices.randomness import Seeds


class SplitRandomness:
    """Ranks that share a batch draw the same masks, except for the slices that each has alone.

    `enter` and `leave` are hooks. Whether a rank has entered is read from its generator, since
    activation checkpointing puts that back, and may end a pass half-way.
    """

    def __init__(self, device: Device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._own_seed: int | None = None

    @private.never_compiled
    def enter(self, module: torch.nn.Module, *_: Any) -> None:
        if not module.training or torch.initial_seed() == self._own_seed:
            return
        self._shared = self._states()
        seed = self._own_seed = Seeds("split", *map(_checksum, self._shared))[self._rank]
        torch.default_generator.manual_seed(seed)
        self._device.seed(seed)
        self._fresh = list(map(_checksum, self._states()))

    @private.never_compiled
    def leave(self, *_: Any) -> None:
        if torch.initial_seed() != self._own_seed:
            return
        has_drawn = list(map(_checksum, self._states())) != self._fresh
        torch.set_rng_state(self._shared[0])
        self._device.set_generator_state(self._shared[1])
        if has_drawn:  # Or the next slices would get the same masks.
            torch.rand((), device="cpu")

    def _states(self) -> tuple[Any, Any]:
        return torch.get_rng_state(), self._device.generator_state()


def _checksum(state: torch.Tensor | None) -> int:
    return 0 if state is None else zlib.crc32(state.numpy().data)
