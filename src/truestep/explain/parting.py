"""Finding the first step at which two records of training part, and what parted first."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from truestep._support.tensors import host_bytes
from truestep._support.tree import items_of
from truestep.report.runs import Run

Row = dict[str, Any]

_IN_ORDER = {
    "samples": "data",
    "fingerprint of the samples": "data",
    "loss": "loss",
    "loss_scale": "loss scale",
    "grad_norm": "gradients",
    "grad_checksum": "gradients",
    "lr": "learning rate",
    "skipped": "decision to skip",
    "fingerprint of the weights": "weights",
    "fingerprint of the optimizer": "optimizer state",
    "fingerprint of the ema": "EMA",
}
"""A step's values in the order in which the step makes them, each with what it is a sign of."""


@dataclasses.dataclass
class Comparison:
    """Compares two records of the same steps, which it must be given in rising order.

    Attributes:
        steps: The steps that have agreed so far.
        parted_at: The first step that differs, or None.
        findings: A sentence on what differs first, and then a line for each value that differs.
        weights_agreed_at: The last step after which the weights are known to have been the same.
    """

    weights_agreed_at: int | None = None
    steps: range = range(0)
    parted_at: int | None = None
    findings: list[str] = dataclasses.field(default_factory=list)

    def add_step(self, one: Row, other: Row) -> None:
        """Compare two rows of one step. A value that only one of them has is passed over."""
        step, values, others = one["step"], _values_in(one), _values_in(other)
        both = [name for name in _IN_ORDER if name in values and name in others]
        if differing := [name for name in both if values[name] != others[name]]:
            self.parted_at = step
            self.findings = [f"They part at step {step}, first in the {_IN_ORDER[differing[0]]}."]
            self.findings += [f"  {name}: {values[name]} and {others[name]}" for name in differing]
            if differing[0] == "loss" and step == 1:
                self.findings += ["The cause may lie in the initial weights."]
            elif differing[0] == "loss" and self.weights_agreed_at != step - 1:
                self.findings += [f"The cause may lie in an earlier update: {self._last_known()}."]
        else:
            self.steps = range(self.steps.start if self.steps else step, step + 1)
            if "fingerprint of the weights" in both:
                self.weights_agreed_at = step

    def add_states(self, step: int, one: Mapping[str, Any], other: Mapping[str, Any]) -> None:
        """Compare the weights, optimizer states and EMA of two trainer states after `step`."""
        tensors, others = dict(_tensors_of(one)), dict(_tensors_of(other))
        differing = [n for n in tensors if n in others and not _is_same(tensors[n], others[n])]
        if not differing:
            self.weights_agreed_at = step
            return
        self.parted_at = step
        more = f" and {len(differing) - 1} more" if differing[1:] else ""
        self.findings = [
            f"They part by step {step}, first in the weights or the optimizer's state.",
            f"  That step's checkpoint differs in {differing[0]}{more}.",
            f"The logged values agree up to there, and {self._last_known()}.",
        ]

    def _last_known(self) -> str:
        if self.weights_agreed_at is None:
            return "no fingerprint shows the weights before that"
        return f"the weights are last known to agree after step {self.weights_agreed_at}"


def step_rows(run: Run, after: int = 0) -> Iterator[Row]:
    """Yield the figures and checksums of each logged step after the step `after`."""
    for figures in zip(*run.steps.values(), strict=True):
        row = dict(zip(run.steps, map(float, figures), strict=True))
        step, samples, skipped = int(row["step"]), int(row["samples"]), bool(row["skipped"])
        if step > after:
            exact = {"step": step, "samples": samples, "skipped": skipped}
            yield row | exact | run.checksums.get(step, {})


def _values_in(row: Row) -> dict[str, Any]:
    """Return a row's values, with all that are not finite alike, since a log has null for them."""
    values = row | {f"fingerprint of the {k}": v for k, v in row.get("fingerprint", {}).items()}
    return {
        name: "not finite" if x is None or (isinstance(x, float) and not math.isfinite(x)) else x
        for name, x in values.items()
    }


def _tensors_of(state: Mapping[str, Any]) -> Iterator[tuple[str, Tensor]]:
    """Yield the path and the value of each weight, optimizer state and average in a state."""

    def below(path: str, value: Any) -> Iterator[tuple[str, Tensor]]:
        if isinstance(value, Tensor):
            yield path, value
        else:
            for key, item in items_of(value) or ():
                yield from below(f"{path}/{key}", item)

    # A schedule-free optimizer may have left either of its two sets of weights in the network.
    yield from below("network", {**state["network"], **state.get("evaluation_weights", {})})
    for key, value in state.items():
        if key.rpartition("/")[2] in ("loss", "masters", "optimizers", "ema"):
            yield from below(key, value)


def _is_same(one: Tensor, other: Tensor) -> bool:
    return host_bytes(one.to_dense()).tobytes() == host_bytes(other.to_dense()).tobytes()
