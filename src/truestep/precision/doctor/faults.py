"""Comparing a pass with the fp32 one: whether it went wrong, and where that began."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from truestep.precision.doctor.trace import Event, Trace, Values

# Healthy passes lose a few percent to ReLUs that flip. Underflow takes nearly everything.
_VANISHED = 0.25
# A result this wrong, after operands ten times better, is more than accumulated rounding.
_WRONG, _JUMP = 0.25, 10
# A division can turn the inf of a few samples into zeros, which change the output only a little.
_WRONG_AFTER_OVERFLOW = 0.01


@dataclass(frozen=True)
class Fault:
    """`exact` is the event's counterpart in fp32, if it has one."""

    kind: Literal["overflow", "underflow", "rounding"]
    event: Event
    exact: Values | None


@dataclass
class ModuleReport:
    """How a module, with all inside it, differs from fp32. Errors are relative, by norm."""

    forward_overflow: bool = False
    backward_overflow: bool = False
    underflow: float = 0.0
    """The share of the gradients that it passes back which are zero here and not in fp32."""
    forward_error: float | None = None
    backward_error: float | None = None


def first_fault(trace: Trace, reference: Trace) -> Fault | None:
    """Where the pass began to go wrong. None if it ended well, whatever happened on the way."""
    pairs = list(_paired(trace, reference))
    overflowed = any(
        not event.backward and event.values.high == math.inf and exact and exact.finite
        for event, exact in pairs
    )
    limit = _WRONG_AFTER_OVERFLOW if overflowed else _WRONG
    outputs = zip(trace.outputs, reference.outputs, strict=False)
    wrong = any(v.shape == exact.shape and not v.error(exact) < limit for v, exact in outputs)
    vanished = any(
        values.vanished_energy(reference.gradients[name]) > _VANISHED
        for name, values in trace.gradients.items()
        if name in reference.gradients
    )
    if trace.finite and not wrong and not vanished:
        return None

    worst = 0.0
    for event, exact in pairs:
        values = event.values
        if not values.finite:
            if exact is None or exact.finite or exact.kind != values.kind:
                return Fault("overflow", event, exact)
        elif exact is not None and not event.of_vector:
            # bf16 has the range of fp32: its zeros come from rounding, which no scale mends.
            if values.dtype != torch.bfloat16 and values.vanished_energy(exact) > _VANISHED:
                return Fault("underflow", event, exact)
            if not event.backward:
                error = values.error(exact)
                if wrong and error > max(_WRONG, _JUMP * worst):
                    return Fault("rounding", event, exact)
                worst = max(worst, error)
    if trace.spoiled_buffers:
        owner = trace.spoiled_buffers[0].rpartition(".")[0]
        events = [event for event in trace.events if event.place.module == owner]
        return Fault("overflow", events[0], None) if events else None
    return None


def module_reports(trace: Trace, reference: Trace) -> dict[str, ModuleReport]:
    """By path, in the order in which the modules ran."""
    reports: dict[str, ModuleReport] = {}
    for event, exact in _paired(trace, reference):
        if event.place.module is None:
            continue
        overflow = not event.values.finite and (exact is None or exact.finite)
        error = None if exact is None else event.values.error(exact)
        for path in lineage(event.place.module):
            report = reports.setdefault(path, ModuleReport())
            if event.backward:
                report.backward_overflow |= overflow
                if exact is not None and not event.of_vector:
                    report.backward_error = error
                    report.underflow = event.values.vanished_share(exact)
            else:
                report.forward_overflow |= overflow
                report.forward_error = report.forward_error if error is None else error
    return reports


def lineage(path: str) -> list[str]:
    """The paths from the network itself, which is "", down to this module."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _paired(trace: Trace, reference: Trace) -> Iterator[tuple[Event, Values | None]]:
    counterparts = {event.key: event.values for event in reference.events if event.key}
    for event in trace.events:
        exact = counterparts.get(event.key) if event.key else None
        yield event, exact if exact is not None and exact.shape == event.values.shape else None
