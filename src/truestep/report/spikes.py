"""Finding a run's abnormal steps: gradient spikes, and steps that were not finite."""

import dataclasses
import math
import warnings

import numpy as np

from truestep.report.runs import Run

SPIKE = 10
"""An applied step is a spike if its gradient norm is at least this many times the typical norm."""

_BLOCK = 16


@dataclasses.dataclass
class LoggedStep:
    """A logged step's loss, gradient norm and outcome, with the medians of preceding steps."""

    step: int
    loss: float
    grad_norm: float
    typical_loss: float
    typical_grad_norm: float
    outcome: str


class StepOutliers:
    """A finder of the steps in a run's log that had a gradient spike, or were not finite.

    A spike is a step that `skip_spikes` skipped, or one whose gradient norm is at least `SPIKE`
    times the median of recent steps. A step that was skipped for an overflow of the loss scale is
    normal, and is in neither mask.

    Attributes:
        is_spike: For each row of the log, whether the step was a spike, applied or skipped.
        is_broken: For each row, whether the step was skipped for another reason, such as a NaN.
    """

    def __init__(self, run: Run) -> None:
        self._steps = steps = run.steps
        skipped = steps["skipped"] > 0
        loss, norm = steps["loss"], steps["grad_norm"]
        self._typical_loss = _typical(np.where(skipped, np.nan, loss))
        self._typical_norm = _typical(np.where(skipped, np.nan, norm))
        self._rise = _ratio(norm, self._typical_norm)
        self._was_spike = np.isin(steps["step"], run.skipped_spikes)
        self._overflowed = skipped & np.isfinite(loss) & np.isnan(norm) & (steps["loss_scale"] > 1)
        self.is_spike = self._was_spike | (~skipped & (self._rise >= SPIKE))
        self.is_broken = skipped & ~self._was_spike & ~self._overflowed

    def worst_first(self) -> np.ndarray:
        """Return the indices of all the log's rows, from the most abnormal step to the least.

        The steps in `is_broken` come first, in order. The rest are sorted by the ratio of their
        loss or gradient norm to its recent median, whichever ratio is larger.
        """
        rise = np.fmax(self._rise, _ratio(self._steps["loss"], self._typical_loss))
        rise = np.where(self.is_broken, np.inf, np.where(np.isfinite(rise), rise, 0))
        return np.argsort(-rise, kind="stable")

    def at(self, row: int) -> LoggedStep:
        """Describe the step in row `row` of the log, with its outcome in words."""
        steps = self._steps
        if self._was_spike[row]:
            outcome = "skipped as a spike"
        elif self._overflowed[row]:
            outcome = "skipped, for an overflow at its loss scale"
        elif self.is_broken[row]:
            is_finite = math.isfinite(steps["loss"][row] + steps["grad_norm"][row])
            outcome = "skipped" if is_finite else "skipped, as it was not finite"
        else:
            outcome = "applied, though a spike" if self.is_spike[row] else "applied"
        figures = steps["loss"], steps["grad_norm"], self._typical_loss, self._typical_norm
        loss, norm, typical_loss, typical_norm = (float(column[row]) for column in figures)
        return LoggedStep(int(steps["step"][row]), loss, norm, typical_loss, typical_norm, outcome)


def _typical(values: np.ndarray) -> np.ndarray:
    """Return, for each value, the median of the preceding block of `_BLOCK` values.

    Values in the first block get that block's median. NaNs are ignored.
    """
    padded = np.pad(values, (0, -len(values) % _BLOCK), constant_values=np.nan)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # A block may have no applied step.
        medians = np.nanmedian(padded.reshape(-1, _BLOCK), axis=1)
    return np.concatenate([medians[:1], medians[:-1]]).repeat(_BLOCK)[: len(values)]


def _ratio(values: np.ndarray, typical: np.ndarray) -> np.ndarray:
    return np.divide(values, typical, out=np.full(len(values), np.nan), where=typical > 0)
