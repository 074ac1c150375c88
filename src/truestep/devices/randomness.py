"""Random numbers as a function of where in the run they are drawn.

No generator's state is ever saved: before a step, a sample or a batch draws, the global
generators of torch, NumPy and `random` are seeded from its coordinates.
"""

import contextlib
import hashlib
import random
from collections.abc import Iterator

import numpy as np
import torch


class Seeds:
    """The consecutive seeds of one use of randomness, such as `Seeds(seed, "sample", epoch)`.

    CPU generators keep only 32 bits of a seed. Hashing each place would give about a hundred of
    a million samples a twin, so only the start is hashed, and places count on from it.
    """

    def __init__(self, *coordinates: int | str) -> None:
        digest = hashlib.blake2b(repr(coordinates).encode(), digest_size=12).digest()
        # All three libraries use the Mersenne Twister: one seed would give them the same stream.
        self._torch, self._numpy, self._python = (
            int.from_bytes(digest[i : i + 4]) for i in (0, 4, 8)
        )

    def __getitem__(self, place: int) -> int:
        return (self._torch + place) % 2**32

    def apply(self, place: int, device: torch.device | None = None) -> None:
        """Seed the global generators, and the device's if one is given."""
        # torch.manual_seed would visit every backend, at many times the cost.
        torch.default_generator.manual_seed(self[place])
        np.random.seed((self._numpy + place) % 2**32)
        random.seed(self._python + place)
        if device is not None and device.type == "cuda":
            torch.cuda.default_generators[device.index].manual_seed(self[place])


@contextlib.contextmanager
def preserved(device: torch.device) -> Iterator[None]:
    """Put the global generators back as they were on leaving."""
    python, numpy, cpu = random.getstate(), np.random.get_state(), torch.get_rng_state()
    cuda = torch.cuda.get_rng_state(device) if device.type == "cuda" else None
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(cpu)
        if cuda is not None:
            torch.cuda.set_rng_state(cuda, device)
