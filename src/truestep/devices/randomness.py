"""Random numbers as a function of the position in the run at which they are drawn.

No global generator's state is saved in a checkpoint. Before a step, a sample or a batch draws, the
global generators of torch, NumPy and `random` are seeded from its coordinates: the run's seed, what
the numbers are for, and a position such as the epoch and the sample's index.
"""

import contextlib
import functools
import hashlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from truestep.devices.base import HOST, Device


class Seeds:
    """A sequence of seeds for one use of randomness, such as `Seeds(seed, "sample", epoch)`.

    The arguments, or coordinates, name the sequence. CPU generators keep only 32 bits of a seed. If
    each index were hashed, about a hundred of a million samples would share a seed. So only the
    coordinates are hashed, and the index is added.
    """

    def __init__(self, *coordinates: int | str) -> None:
        digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=12).digest()
        # All three libraries use the Mersenne Twister: one seed would give them the same stream.
        self._torch, self._numpy, self._python = (
            int.from_bytes(digest[i : i + 4]) for i in (0, 4, 8)
        )

    def __getitem__(self, index: int) -> int:
        """Return the seed at this index, for a torch generator."""
        return (self._torch + index) % 2**32

    def apply(self, index: int, device: Device = HOST) -> None:
        """Seed the global generators of torch, NumPy, `random` and the device, for this index."""
        # torch.manual_seed would visit every backend, at many times the cost.
        torch.default_generator.manual_seed(self[index])
        np.random.seed((self._numpy + index) % 2**32)
        random.seed(self._python + index)
        device.seed(self[index])


class RunSeed:
    """The seed from which all of a run's seeds follow. A resume may replace its `value`."""

    def __init__(self, value: int) -> None:
        self.value = value

    def seeds(self, *coordinates: int | str) -> Seeds:
        """Return the run's sequence of seeds for one use, such as `seeds("step", rank)`."""
        return _seeds(self.value, *coordinates)


_seeds = functools.lru_cache(64)(Seeds)


def seed_of_script() -> int:
    """Return the seed that the user's script has given to `torch.manual_seed`, or else 0."""
    seed = torch.initial_seed()
    return seed if seed < 2**48 else 0  # An unset seed is 64 random bits.


class GeneratorStates:
    """A snapshot of the global generators of torch, NumPy and `random`, and of a device's."""

    def __init__(self, device: Device = HOST) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch, self._on_device = torch.get_rng_state(), device.generator_state()
        self._device = device

    def restore(self, *, only_torch: bool = False) -> None:
        """Set the generators to this snapshot. `only_torch` leaves NumPy and `random` alone."""
        if not only_torch:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        self._device.set_generator_state(self._on_device)

    def as_values(self) -> dict[str, Any]:
        """Return the states as values that a checkpoint can hold."""
        on_host = {"python": self._python, "numpy": self._numpy, "torch": self._torch}
        return on_host | {"devices": {self._device.location.type: self._on_device}}

    @classmethod
    def from_values(cls, values: dict[str, Any], device: Device) -> "GeneratorStates":
        """Rebuild a snapshot from the result of `as_values`.

        If it was saved on another type of device, the snapshot has `device`'s present state
        instead.
        """
        states = cls(device)
        states._python, states._numpy = values["python"], values["numpy"]
        states._torch = values["torch"].clone()
        states._on_device = values["devices"].get(device.location.type, states._on_device)
        return states

    @contextlib.contextmanager
    def drawn_again(self) -> Iterator[None]:
        """Rewind the generators to this snapshot for the block, so that it repeats earlier draws.

        Afterwards the generators are as they were on entering.
        """
        now = GeneratorStates(self._device)
        only_torch = now.on_host(torch_too=False) == self.on_host(torch_too=False)
        try:
            self.restore(only_torch=only_torch)
            yield
        finally:
            now.restore(only_torch=only_torch)

    def on_host(self, *, torch_too: bool = True) -> Any:
        """Return the saved states of the host's generators, as a value to compare with `==`.

        Two snapshots differ in it if `random` or NumPy drew in between, or with `torch_too`, torch.
        """
        numpy: Any = self._numpy
        return (
            self._python,
            numpy[1].tobytes(),
            numpy[2],
            torch_too and self._torch.numpy().tobytes(),
        )

    def __eq__(self, other: Any) -> bool:
        same_on_device = self._on_device is other._on_device or torch.equal(
            self._on_device, other._on_device
        )
        return same_on_device and self.on_host() == other.on_host()


@contextlib.contextmanager
def preserved(device: Device = HOST) -> Iterator[GeneratorStates]:
    """Yield a snapshot of the global generators, and the device's, and restore it on leaving."""
    states = GeneratorStates(device)
    try:
        yield states
    finally:
        states.restore()
