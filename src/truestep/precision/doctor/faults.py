"""Compares a half-precision pass with the fp32 pass, to find where it began to go wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import torch

from truestep.precision.doctor.trace import Event, TensorSummary, Trace

# The share of a gradient's squared norm that may become zero. A healthy pass loses a few percent,
# where rounding moves a ReLU's input across zero, while underflow takes nearly all of it.
_MAX_VANISHED = 0.25
# An output is wrong if its relative error exceeds `_MAX_ERROR`. The fault is then the first
# operation whose error exceeds both that limit and `_ERROR_JUMP` times every earlier error.
_MAX_ERROR, _ERROR_JUMP = 0.25, 10
# The stricter limit once a value has overflowed: dividing by inf gives zeros, so a few ruined
# samples may change the whole output only a little.
_MAX_ERROR_AFTER_OVERFLOW = 0.01


@dataclass(frozen=True)
class Fault:
    """The first tensor (a result or a gradient) that went wrong in a half-precision pass.

    Attributes:
        exact: The same tensor's summary in the fp32 pass, or None if that pass has no such tensor.
    """

    kind: Literal["overflow", "underflow", "rounding"]
    event: Event
    exact: TensorSummary | None


@dataclass
class ModuleReport:
    """How a module, with its descendants, differs in half precision from fp32.

    Attributes:
        forward_overflow: Whether a result inside the module is not finite, though it is in fp32.
        backward_overflow: The same for a gradient.
        underflow: Of the gradient elements that the module passes back and that are not zero in
            fp32, the share that became zero.
        forward_error: The norm of the error of the module's last result, over that result's norm in
            fp32. None if nothing could be compared.
        backward_error: The same for the last gradient that the module passes back.
    """

    forward_overflow: bool = False
    backward_overflow: bool = False
    underflow: float = 0.0
    forward_error: float | None = None
    backward_error: float | None = None


def first_fault(trace: Trace, reference: Trace) -> Fault | None:
    """Return the first tensor in `trace` that overflows, underflows or is lost to rounding.

    `reference` is the same pass in fp32. Returns None if the pass is finite and its outputs and
    gradients are close to the reference's, or if no single tensor is to blame.
    """
    pairs = list(_paired(trace, reference))
    overflowed = any(
        not event.backward and event.values.high == math.inf and exact and exact.finite
        for event, exact in pairs
    )
    limit = _MAX_ERROR_AFTER_OVERFLOW if overflowed else _MAX_ERROR
    outputs = zip(trace.outputs, reference.outputs, strict=False)
    wrong = any(v.shape == exact.shape and not v.error(exact) < limit for v, exact in outputs)
    vanished = any(
        values.vanished_energy(reference.gradients[name]) > _MAX_VANISHED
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
        elif exact is not None and not event.is_vector_gradient:
            # bf16 has the range of fp32: its zeros come from rounding, which no scale prevents.
            if values.dtype != torch.bfloat16 and values.vanished_energy(exact) > _MAX_VANISHED:
                return Fault("underflow", event, exact)
            if not event.backward:
                error = values.error(exact)
                if wrong and error > max(_MAX_ERROR, _ERROR_JUMP * worst):
                    return Fault("rounding", event, exact)
                worst = max(worst, error)
    if trace.non_finite_buffers:
        owner = trace.non_finite_buffers[0].rpartition(".")[0]
        events = [event for event in trace.events if event.site.module == owner]
        return Fault("overflow", events[0], None) if events else None
    return None


def module_reports(trace: Trace, reference: Trace) -> dict[str, ModuleReport]:
    """Compare `trace` with the fp32 `reference` for each module, by path, in the order of calls."""
    reports: dict[str, ModuleReport] = {}
    for event, exact in _paired(trace, reference):
        if event.site.module is None:
            continue
        overflow = not event.values.finite and (exact is None or exact.finite)
        error = None if exact is None else event.values.error(exact)
        for path in enclosing_paths(event.site.module):
            report = reports.setdefault(path, ModuleReport())
            if event.backward:
                report.backward_overflow |= overflow
                if exact is not None and not event.is_vector_gradient:
                    report.backward_error = error
                    report.underflow = event.values.vanished_share(exact)
            else:
                report.forward_overflow |= overflow
                report.forward_error = report.forward_error if error is None else error
    return reports


def enclosing_paths(path: str) -> list[str]:
    """Return a module's path and its ancestors' paths: ["", "a", "a.b"] for "a.b"."""
    parts = path.split(".") if path else []
    return [".".join(parts[:length]) for length in range(len(parts) + 1)]


def _paired(trace: Trace, reference: Trace) -> Iterator[tuple[Event, TensorSummary | None]]:
    """Yield each tensor recorded in `trace` with its summary in `reference`, or with None."""
    counterparts = {event.key: event.values for event in reference.events if event.key}
    for event in trace.events:
        exact = counterparts.get(event.key) if event.key else None
        yield event, exact if exact is not None and exact.shape == event.values.shape else None
