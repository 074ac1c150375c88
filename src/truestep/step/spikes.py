"""`skip_spikes`: skipping steps whose gradient norm is far above the usual, without a host wait."""

import functools
from typing import Any

import torch
from torch import Tensor

from truestep._support.stateful import SavedState, Stateful, Write
from truestep.parallel.engine import Engine

WARM_UP = 5
"""The number of first steps that only set the typical norm, and are never taken as spikes."""

MEMORY = 20
"""The typical norm is a moving average over about this many steps."""

MOST_RISE = 4
"""A norm enters that average as at most this multiple of it. So one spike does not hide the next,
while norms that are large in every step soon become typical.
"""

MOST_IN_A_ROW = 3
"""After this many spikes in a row, a norm that is still high becomes the typical norm."""


class SpikeFilter(Stateful):
    """Tracks the typical gradient norm on the device, and flags norms above `factor` times that."""

    def __init__(self, factor: float | None, engine: Engine) -> None:
        self._factor, self._engine = factor, engine
        device = engine.ranks.device
        self._state = torch.zeros(3, dtype=device.widest, device=device.location)
        self._never = self._state.new_zeros(())

    def judge(self, norm: Tensor, usable: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        """Return whether to apply the step, whether its `norm` is a spike, and the next state.

        The first two are scalars on the device, and the third is for `writes`.
        A step is applied if it is `usable` (finite and with targets) and no spike.
        With `factor=None`, nothing is a spike.
        """
        if self._factor is None:
            return usable, self._never, None
        norm = self._engine.agreed({"norm": norm})["norm"]
        typical, seen, in_a_row = self._state.unbind()
        is_high = (norm > typical * self._factor) & (seen >= WARM_UP)
        is_lasting = is_high & (in_a_row >= MOST_IN_A_ROW)
        spike = usable & is_high & ~is_lasting

        counted = torch.where(seen > 0, norm.minimum(typical * MOST_RISE), norm)
        moved = typical.lerp(counted, 1 / (seen + 1).clamp(max=MEMORY))
        new = [torch.where(is_lasting, norm, moved), seen + 1, (in_a_row + 1) * spike]
        state = torch.where(usable & (norm > 0), torch.stack(new), self._state)
        return usable & ~spike, spike, state

    def writes(self, state: Tensor | None) -> list[Write]:
        return [] if state is None else [functools.partial(self._state.copy_, state)]

    def shared_state(self) -> dict[str, Any]:
        return {} if self._factor is None else {"spikes": self._state.tolist()}

    def restore(self, saved: SavedState) -> None:
        self._state.copy_(
            torch.tensor(saved.entries.get("spikes", [0.0] * 3), dtype=self._state.dtype)
        )
