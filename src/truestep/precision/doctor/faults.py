"""Comparing a pass with the fp32 one: whether it went wrong, and where that began."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from truestep.precision.doctor.trace import Event, Trace, Values

# The share of a gradient's squared norm that may become zero. A healthy pass loses a few percent,
# where rounding moves a ReLU's input across zero, while underflow takes nearly all of it.
_MOST_VANISHED = 0.25
# An output with a larger relative error is wrong. The fault is the first operation whose error is
# over this limit and over `_ERROR_JUMP` times that of any before it.
_MOST_ERROR, _ERROR_JUMP = 0.25, 10
# The stricter limit once a value has overflowed: dividing by inf gives zeros, so a few ruined
# samples may change the whole output only a little.
_MOST_ERROR_AFTER_OVERFLOW = 0.01


@dataclass(frozen=True)
class Fault:
    """The event at which a pass began to go wrong. `exact` is its counterpart in fp32, if any."""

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
    """Where the pass began to go wrong. None if its outputs and gradients are close to fp32's."""
    pairs = list(_paired(trace, reference))
    overflowed = any(
        not event.backward and event.values.high == math.inf and exact and exact.finite
        for event, exact in pairs
    )
    limit = _MOST_ERROR_AFTER_OVERFLOW if overflowed else _MOST_ERROR
    outputs = zip(trace.outputs, reference.outputs, strict=False)
    wrong = any(v.shape == exact.shape and not v.error(exact) < limit for v, exact in outputs)
    vanished = any(
        values.vanished_energy(reference.gradients[name]) > _MOST_VANISHED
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
            if values.dtype != torch.bfloat16 and values.vanished_energy(exact) > _MOST_VANISHED:
                return Fault("underflow", event, exact)
            if not event.backward:
                error = values.error(exact)
                if wrong and error > max(_MOST_ERROR, _ERROR_JUMP * worst):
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
        for path in enclosing_paths(event.place.module):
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


def enclosing_paths(path: str) -> list[str]:
    """The paths from the network itself, which is "", down to this module."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _paired(trace: Trace, reference: Trace) -> Iterator[tuple[Event, Values | None]]:
    counterparts = {event.key: event.values for event in reference.events if event.key}
    for event in trace.events:
        exact = counterparts.get(event.key) if event.key else None
        yield event, exact if exact is not None and exact.shape == event.values.shape else None
