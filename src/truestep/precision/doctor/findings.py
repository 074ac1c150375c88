"""What `diagnose` returns, and its printed form."""

import math
from dataclasses import dataclass, field
from typing import Literal

from truestep.precision.doctor.faults import ModuleReport
from truestep.precision.lists import Entry

Cause = Literal["precision", "loss_scale", "data", "network"]

_MAX_ROWS = 30


@dataclass
class Diagnosis:
    """The result of `diagnose` for one batch. It prints as advice and a table of the modules.

    Attributes:
        amp_level: The level that was compared with fp32.
        amp_dtype: The name of the half dtype, or "float32" at O0.
        advice: Where the fault begins and which option repairs it, in a sentence or two.
        cause: None for a healthy batch. "precision": a value overflows, underflows or is lost to
            rounding at every loss scale. "loss_scale": another scale works. "data": the batch holds
            NaN or inf, or makes a running statistic overflow, in fp32 too. "network": a parameter,
            an operation, a gradient or the loss is not finite in fp32 either.
        module: The path of the module in which the fault begins. "" is the `forward` of the network
            itself, and None is the loss or no place at all.
        operation: The name of the operation at which the fault begins, or None.
        black_list: A value for `amp_black_list`: the entries that were given, and those found to
            repair the batch.
        loss_scales: The least and the greatest safe power of two as a loss scale, up to 2**32, with
            that black list. None if no scale is safe.
        modules: Maps each module's path to a `ModuleReport` of its overflow, underflow and error
            against fp32.
    """

    amp_level: str
    amp_dtype: str
    advice: str
    cause: Cause | None = None
    module: str | None = None
    operation: str | None = None
    black_list: list[Entry] = field(default_factory=list)
    loss_scales: tuple[float, float] | None = None
    modules: dict[str, ModuleReport] = field(default_factory=dict, repr=False)

    @property
    def healthy(self) -> bool:
        """Whether the batch runs well with the options that were given."""
        return self.cause is None

    def __str__(self) -> str:
        lines = [f"{self.amp_level} in {self.amp_dtype}: {self.advice}"]
        if self.loss_scales:
            low, high = map(scale_text, self.loss_scales)
            listed = " with that list" if self.cause == "precision" else ""
            lines.append(f"Safe loss scales{listed}: {low} to {high}.")
        return "\n".join([*lines, *self._table()])

    def _table(self) -> list[str]:
        paths = [path for path in self.modules if path or path == self.module]
        if not paths:
            return []
        if self.module in paths:  # Later modules' large errors only follow from the fault.
            start = max(0, min(paths.index(self.module) - _MAX_ROWS // 2, len(paths) - _MAX_ROWS))
            shown, which = paths[start : start + _MAX_ROWS], "around the fault"
        else:
            worst = sorted(paths, key=lambda path: -(self.modules[path].forward_error or 0))
            shown, which = [p for p in paths if p in worst[:_MAX_ROWS]], "with the largest errors"

        rows = [("module", "forward error", "backward error", "underflow", "")]
        for path in shown:
            report = self.modules[path]
            forward = _error_text(report.forward_error, report.forward_overflow)
            backward = _error_text(report.backward_error, report.backward_overflow)
            underflow = "-" if report.backward_error is None else f"{report.underflow:.1%}"
            mark = "  <- begins here" if path == self.module else ""
            rows.append((path or "(network)", forward, backward, underflow, mark))
        width = max(len(row[0]) for row in rows)
        lines = ["", *(f"{a:{width}}  {b:>13}  {c:>14}  {d:>9}{e}" for a, b, c, d, e in rows)]
        if len(shown) < len(paths):
            lines.append(f"These are the {len(shown)} of {len(paths)} modules {which}.")
        return lines


def scale_text(scale: float) -> str:
    """Format a loss scale so that both Python and the command line read it as a number."""
    return f"{scale:.0f}" if scale == int(scale) else f"{scale:g}"


def _error_text(error: float | None, overflow: bool) -> str:
    if overflow or (error is not None and not math.isfinite(error)):
        return "overflow"
    return "-" if error is None else f"{error:.1e}"
