"""What a case concludes."""

from dataclasses import dataclass

from torch import Tensor

from benchmarks.guarantees.task import Task, flat

ROUNDING = 1e-4


@dataclass(frozen=True)
class Verdict:
    right: bool | None
    """None where the case can't be run with this trainer on a CPU."""
    detail: str = ""

    def __str__(self) -> str:
        mark = {True: "yes", False: "**no**", None: "not run"}[self.right]
        return f"{mark}: {self.detail}" if self.detail else mark


def unless(*faults: str | bool | None) -> Verdict:
    """Right, unless one of these is the text of a fault."""
    found = [fault for fault in faults if isinstance(fault, str) and fault]
    return Verdict(not found, "; ".join(dict.fromkeys(found)))


def gap(task: Task, weights: Tensor, expected: Tensor, tolerance: float = ROUNDING) -> str:
    """How far `weights` are from `expected`, as a share of the whole change that training made."""
    if not weights.isfinite().all():
        return "weights are NaN"
    share = (weights - expected).norm() / (expected - flat(task.network().parameters())).norm()
    return f"{share:.{0 if share >= 0.1 else 1}%} off" if share > tolerance else ""
