"""Random numbers for the operations between a layer split by columns and one split by rows."""

import zlib
from typing import Any

import torch

from truestep._support import private
from truestep.devices import Device
from truestep.devices.randomness import Seeds


class SplitRandomness:
    """Hooks that give each rank different dropout masks for its slice of a split activation.

    Elsewhere, ranks that share a batch draw the same random numbers. Whether a rank is between the
    two layers is read from its generator's seed, and not kept in a flag, since activation
    checkpointing restores the generator and may end a pass half-way.
    """

    def __init__(self, device: Device, rank: int) -> None:
        self._device, self._rank = device, rank
        self._local_seed: int | None = None

    @private.never_compiled
    def enter(self, module: torch.nn.Module, *_: Any) -> None:
        """Reseed the random generators differently on each rank, after a column-parallel layer."""
        if not module.training or torch.initial_seed() == self._local_seed:
            return
        self._shared = self._states()
        seed = self._local_seed = Seeds("split", *map(_checksum, self._shared))[self._rank]
        torch.default_generator.manual_seed(seed)
        self._device.seed(seed)
        self._fresh = list(map(_checksum, self._states()))

    @private.never_compiled
    def leave(self, *_: Any) -> None:
        """Return the generators to the state that the ranks share, if `enter` switched them."""
        if torch.initial_seed() != self._local_seed:
            return
        has_drawn = list(map(_checksum, self._states())) != self._fresh
        torch.set_rng_state(self._shared[0])
        self._device.set_generator_state(self._shared[1])
        if has_drawn:  # Advance the shared state, or the next slices would get the same masks.
            torch.rand((), device="cpu")

    def _states(self) -> tuple[Any, Any]:
        return torch.get_rng_state(), self._device.generator_state()


def _checksum(state: torch.Tensor | None) -> int:
    return 0 if state is None else zlib.crc32(state.numpy().data)
