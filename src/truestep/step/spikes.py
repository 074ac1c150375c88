"""`skip_spikes`: telling a gradient that is far larger than usual, without reading it."""

import functools
from typing import Any

import torch
from torch import Tensor

from truestep._support.stateful import SavedState, Stateful, Write
from truestep.parallel.engine import Engine

WARM_UP = 5
"""How many norms it takes to know what is typical. None of them is a spike."""

MEMORY = 20
"""About how many of the latest norms the typical one is the mean of."""

MOST_RISE = 4
"""A norm counts towards the typical one as at most this many times it. So one spike hides no later
one, and yet batches that are regularly large are soon taken as normal."""

MOST_IN_A_ROW = 3
"""A norm that is still high after so many skips is taken as the new typical one."""


class SpikeFilter(Stateful):
    """Follows the typical gradient norm on the device. With `factor=None` it is off."""

    def __init__(self, factor: float | None, engine: Engine) -> None:
        self._factor, self._engine = factor, engine
        device = engine.ranks.device
        self._state = torch.zeros(3, dtype=device.widest, device=device.location)
        self._never = self._state.new_zeros(())

    def judge(self, norm: Tensor, usable: Tensor) -> tuple[Tensor, Tensor, list[Write]]:
        """Whether the step is applied, whether it is a spike, and the move of the typical norm.

        `usable` says that the step is finite.
        """
        if self._factor is None:
            return usable, self._never, []
        norm = self._engine.agreed({"norm": norm})["norm"]
        typical, seen, in_a_row = self._state.unbind()
        is_high = (norm > typical * self._factor) & (seen >= WARM_UP)
        is_lasting = is_high & (in_a_row >= MOST_IN_A_ROW)
        spike = usable & is_high & ~is_lasting

        counted = torch.where(seen > 0, norm.minimum(typical * MOST_RISE), norm)
        moved = typical.lerp(counted, 1 / (seen + 1).clamp(max=MEMORY))
        new = [torch.where(is_lasting, norm, moved), seen + 1, (in_a_row + 1) * spike]
        state = torch.where(usable & (norm > 0), torch.stack(new), self._state)
        return usable & ~spike, spike, [functools.partial(self._state.copy_, state)]

    def shared_state(self) -> dict[str, Any]:
        return {} if self._factor is None else {"spikes": self._state.tolist()}

    def restore(self, saved: SavedState) -> None:
        self._state.copy_(
            torch.tensor(saved.entries.get("spikes", [0.0] * 3), dtype=self._state.dtype)
        )
