"""A tally of the bytes in use at each moment of a step."""

import numpy as np


class Timeline:
    """The bytes in use at each moment of a step.

    There is a moment for each operation of the pass, and then two more: `reduction`, when gradients
    are reduced, and `update`, when the optimizer runs.
    """

    def __init__(self, operations: int) -> None:
        self.reduction, self.update, self._end = operations, operations + 1, operations + 2
        self._changes = np.zeros(self._end + 1)

    def hold(self, nbytes: float, start: int = 0, stop: int | None = None) -> None:
        """Count `nbytes` as in use from moment `start` up to `stop`. None means to the end."""
        self._changes[start] += nbytes
        self._changes[self._end if stop is None else stop] -= nbytes

    def hold_once(self, nbytes: float, moment: int) -> None:
        """Count `nbytes` as in use for a single moment."""
        self.hold(nbytes, moment, moment + 1)

    def in_use(self) -> np.ndarray:
        """Return the total bytes at each moment."""
        return self._changes.cumsum()
