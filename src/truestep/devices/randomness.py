"""Random numbers as a function of where in the run they are drawn.

No generator's state is ever saved: before a step, a sample or a batch draws, the global
generators of torch, NumPy and `random` are seeded from its coordinates.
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
    """The consecutive seeds of one use of randomness, such as `Seeds(seed, "sample", epoch)`.

    CPU generators keep only 32 bits of a seed. If each place were hashed, about a hundred of a
    million samples would share a seed. So only the start is hashed, and places count on from it.
    """

    def __init__(self, *coordinates: int | str) -> None:
        digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=12).digest()
        # All three libraries use the Mersenne Twister: one seed would give them the same stream.
        self._torch, self._numpy, self._python = (
            int.from_bytes(digest[i : i + 4]) for i in (0, 4, 8)
        )

    def __getitem__(self, place: int) -> int:
        return (self._torch + place) % 2**32

    def apply(self, place: int, device: Device = HOST) -> None:
        """Seed the host's global generators, and the device's."""
        # torch.manual_seed would visit every backend, at many times the cost.
        torch.default_generator.manual_seed(self[place])
        np.random.seed((self._numpy + place) % 2**32)
        random.seed(self._python + place)
        device.seed(self[place])


class RunSeed:
    """The seed from which all of a run's seeds follow. A resume may put the checkpoint's in."""

    def __init__(self, value: int) -> None:
        self.value = value

    def seeds(self, *coordinates: int | str) -> Seeds:
        return _seeds(self.value, *coordinates)


_seeds = functools.lru_cache(64)(Seeds)


def seed_of_script() -> int:
    """What the script has given to `torch.manual_seed`, or else 0."""
    seed = torch.initial_seed()
    return seed if seed < 2**48 else 0  # Until it is set, it is 64 random bits.


class GeneratorStates:
    """The states of the host's global generators and of a device's, at one moment."""

    def __init__(self, device: Device = HOST) -> None:
        self._python, self._numpy = random.getstate(), np.random.get_state()
        self._torch, self._own = torch.get_rng_state(), device.generator_state()
        self._device = device

    def restore(self, *, only_torch: bool = False) -> None:
        if not only_torch:
            random.setstate(self._python)
            np.random.set_state(self._numpy)
        torch.set_rng_state(self._torch)
        self._device.set_generator_state(self._own)

    @contextlib.contextmanager
    def drawn_again(self) -> Iterator[None]:
        """Surrounds code that has run once from these states. Afterwards they are as before."""
        now = GeneratorStates(self._device)
        only_torch = now.on_host(torch_too=False) == self.on_host(torch_too=False)
        try:
            self.restore(only_torch=only_torch)
            yield
        finally:
            now.restore(only_torch=only_torch)

    def on_host(self, *, torch_too: bool = True) -> Any:
        """A value that changes when one of the host's generators is drawn from."""
        numpy: Any = self._numpy
        return (
            self._python,
            numpy[1].tobytes(),
            numpy[2],
            torch_too and self._torch.numpy().tobytes(),
        )

    def __eq__(self, other: Any) -> bool:
        same_own = self._own is other._own or torch.equal(self._own, other._own)
        return same_own and self.on_host() == other.on_host()


@contextlib.contextmanager
def preserved(device: Device = HOST) -> Iterator[None]:
    """Put the global generators back as they were on leaving."""
    states = GeneratorStates(device)
    try:
        yield
    finally:
        states.restore()
