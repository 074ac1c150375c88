"""Bytes in use over a pass."""

import numpy as np


class Timeline:
    """A moment for each operation of the pass, and two after those: to reduce, and to update."""

    def __init__(self, operations: int) -> None:
        self.reduction, self.update, self._end = operations, operations + 1, operations + 2
        self._changes = np.zeros(self._end + 1)

    def hold(self, nbytes: float, start: int = 0, stop: int | None = None) -> None:
        self._changes[start] += nbytes
        self._changes[self._end if stop is None else stop] -= nbytes

    def hold_once(self, nbytes: float, moment: int) -> None:
        self.hold(nbytes, moment, moment + 1)

    def in_use(self) -> np.ndarray:
        return self._changes.cumsum()
