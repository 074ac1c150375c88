"""A run's steps, reduced to as many points as a chart can show."""

import math

import numpy as np

from truestep.report.runs import Run

MAX_POINTS = 250


class Stretches:
    """Consecutive steps in stretches of `width`, each of which becomes one point.

    Means come with the lowest and highest value, so that a spike of one step in a million shows.
    """

    def __init__(self, run: Run) -> None:
        self._steps = run.steps
        count = len(run.steps["step"])
        self.width = max(math.ceil(count / MAX_POINTS), 1)
        self._firsts = np.arange(0, count, self.width)
        self.step = self.highest("step")

    def total(self, column: str) -> np.ndarray:
        return np.add.reduceat(np.nan_to_num(self._steps[column]), self._firsts)

    def highest(self, column: str) -> np.ndarray:
        return np.fmax.reduceat(self._steps[column], self._firsts)

    def spread(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The lowest, mean and highest value among the steps that were applied."""
        values = np.where(self._steps["skipped"] > 0, np.nan, values)
        sums = np.add.reduceat(np.nan_to_num(values), self._firsts)
        counts = np.add.reduceat(np.isfinite(values), self._firsts)
        lowest = np.fmin.reduceat(values, self._firsts)
        return lowest, _divide(sums, counts), np.fmax.reduceat(values, self._firsts)

    def ratio(self, column: str, by: str) -> np.ndarray:
        return _divide(self.total(column), self.total(by))

    def outline(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Steps and values that trace a curve: its ends, and each stretch's extremes."""
        values = self._steps[column]
        kept = {0, len(values) - 1}
        for first in self._firsts:
            stretch = values[first : first + self.width]
            kept |= {int(first + stretch.argmin()), int(first + stretch.argmax())}
        places = sorted(kept)
        return self._steps["step"][places], values[places]

    def skips(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each stretch with skips: the first such step, its loss scale, and their number."""
        return self.marks(self._steps["skipped"] > 0, "loss_scale")

    def marks(self, chosen: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """For each stretch with chosen steps: the first of them, its value, and their number."""
        places = np.flatnonzero(chosen)
        _, firsts, counts = np.unique(places // self.width, return_index=True, return_counts=True)
        places = places[firsts]
        return self._steps["step"][places], self._steps[column][places], counts


def _divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)
