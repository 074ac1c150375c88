"""Downsampling a run's per-step values to as many points as a chart can show."""

import math

import numpy as np

from truestep.report.runs import Run

MAX_POINTS = 250
LEAST_POINTS_OF_A_BRANCH = 20


class StepBins:
    """A run's steps, grouped into at most `MAX_POINTS` bins that each become a chart's point.

    A bin's mean comes with its minimum and maximum, so that a spike of a single step stays visible.

    Args:
        parent: The run that `run` branched from, if the chart shows both. The branch then gets bins
            as wide as the parent's, so that it doesn't look noisier.

    Attributes:
        width: The number of consecutive steps in a bin.
        step: The last step of each bin, which is its x coordinate.
    """

    def __init__(self, run: Run, parent: Run | None = None) -> None:
        self._steps = run.steps
        count = len(run.steps["step"])
        parents_width = math.ceil(len(parent.steps["step"]) / MAX_POINTS) if parent else 0
        least = min(parents_width, count // LEAST_POINTS_OF_A_BRANCH)
        self.width = max(math.ceil(count / MAX_POINTS), least, 1)
        self._firsts = np.arange(0, count, self.width)
        self.step = self.highest("step")

    def total(self, column: str) -> np.ndarray:
        return np.add.reduceat(np.nan_to_num(self._steps[column]), self._firsts)

    def highest(self, column: str) -> np.ndarray:
        return np.fmax.reduceat(self._steps[column], self._firsts)

    def spread(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each bin's minimum, mean and maximum of `values`, leaving out skipped steps."""
        values = np.where(self._steps["skipped"] > 0, np.nan, values)
        sums = np.add.reduceat(np.nan_to_num(values), self._firsts)
        counts = np.add.reduceat(np.isfinite(values), self._firsts)
        lowest = np.fmin.reduceat(values, self._firsts)
        return lowest, _divide(sums, counts), np.fmax.reduceat(values, self._firsts)

    def ratio(self, column: str, by: str) -> np.ndarray:
        """Return each bin's sum of `column` divided by its sum of `by`, or NaN where that is 0.

        Steps without a value in `column` are left out.
        """
        divisors = np.nan_to_num(self._steps[by]) * np.isfinite(self._steps[column])
        return _divide(self.total(column), np.add.reduceat(divisors, self._firsts))

    def outline(self, column: str) -> tuple[np.ndarray, np.ndarray]:
        """Return (steps, values) of a log column, thinned to its ends and each bin's extremes."""
        values = self._steps[column]
        kept = {0, len(values) - 1}
        for first in self._firsts:
            in_bin = values[first : first + self.width]
            kept |= {int(first + in_bin.argmin()), int(first + in_bin.argmax())}
        rows = sorted(kept)
        return self._steps["step"][rows], values[rows]

    def skips(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return three arrays, with an entry for each bin that has skipped optimizer steps.

        They hold the bin's first skipped step, the loss scale at that step, and the number skipped.
        """
        return self.marks(self._steps["skipped"] > 0, "loss_scale")

    def marks(self, chosen: np.ndarray, column: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Summarise the steps in the boolean mask `chosen` as one marker per bin that has any.

        Returns:
            Three arrays: the bin's first chosen step, the value of `column` at that step, and the
            number of chosen steps in the bin.
        """
        rows = np.flatnonzero(chosen)
        _, firsts, counts = np.unique(rows // self.width, return_index=True, return_counts=True)
        rows = rows[firsts]
        return self._steps["step"][rows], self._steps[column][rows], counts


def _divide(top: np.ndarray, bottom: np.ndarray) -> np.ndarray:
    return np.divide(top, bottom, out=np.full(len(top), np.nan), where=bottom > 0)
