"""`diagnose`, which finds where a batch goes wrong in half precision, and what repairs it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from truestep._support.attempts import Attempts
from truestep._support.checks import check_number
from truestep._support.floats import HALVES
from truestep._support.selection import Entries
from truestep.model.objectives.base import BaseObjective
from truestep.precision import lists
from truestep.precision.doctor.faults import Fault, module_reports
from truestep.precision.doctor.findings import Cause, Diagnosis, scale_text
from truestep.precision.doctor.probe import Probe
from truestep.precision.doctor.search import PrecisionTrial, find_black_list
from truestep.precision.doctor.trace import Event, Trace
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import DynamicLossScale


def diagnose(
    network: nn.Module,
    loss: Callable[..., Any] | BaseObjective | None,
    batch: Any,
    amp_level: str = "O2",
    amp_dtype: str | torch.dtype = "auto",
    *,
    amp_casting: str = "auto",
    amp_white_list: Entries = None,
    amp_black_list: Entries = None,
    amp_cast_list: Entries = None,
    keep_batchnorm_fp32: bool | None = None,
    loss_scale: float | DynamicLossScale | None = None,
) -> Diagnosis:
    """Run a batch in fp32 and at an AMP level, and find where the two begin to differ.

    The passes use the same random numbers, run on the network's device, and are cast as training
    would cast them there. The network, its gradients and the random generators are left as they
    were. The result holds only for this batch and these weights.

    Args:
        network: The module to examine, in the train or eval mode that it is in.
        loss: The loss or objective, as for `create_trainer`. None if the network returns its loss.
        batch: One batch, as the loader makes it.
        amp_level: The level to compare with fp32.
        amp_dtype: "float16", "bfloat16", or "auto", which is bfloat16 if the device has it.
        amp_casting: "native", "rules" or "auto", as for `create_trainer`.
        amp_white_list: The modules and operations that are forced to half.
        amp_black_list: The modules and operations that are forced to fp32. The result's
            `black_list` adds to these.
        amp_cast_list: MindCV's list of module classes, as for `create_trainer`.
        keep_batchnorm_fp32: Whether norms run in fp32. None leaves that to the level.
        loss_scale: A number is checked as a fixed scale. Otherwise the batch is checked at the
            scale that the default settings would reach early in a run.

    Returns:
        A `Diagnosis`, which prints as advice and a table of the modules. Its `healthy` says whether
        the batch runs well, and its `advice` names the layer and the option that repairs it.
    """
    if isinstance(loss_scale, DynamicLossScale):
        loss_scale = None
    if loss_scale is not None:
        loss_scale = check_number("loss_scale", loss_scale, least=1)
    probe = Probe(network, loss, batch)
    at_level = functools.partial(
        Precision,
        network,
        probe.device,
        dtype=amp_dtype,
        cast_list=amp_cast_list,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
    )
    white = lists.match_list("amp_white_list", amp_white_list, network)
    black = [match.entry for match in lists.match_list("amp_black_list", amp_black_list, network)]
    given = at_level(
        level=amp_level, white_list=[m.entry for m in white], black_list=black, casting=amp_casting
    )
    base = Diagnosis(given.level, given.settings()["amp_dtype"], "", black_list=black)

    reference = probe.run(_fp32(network, probe.device))
    if not reference.finite:
        return _explain_fp32(base, probe, reference)

    if given.is_native:  # As in training, fall back to the rules after a dtype error.
        for attempt in Attempts([given.remedy], undo=lambda: None):
            with attempt:
                probe.run(given)

    @functools.cache
    def trial(*added: str, dtype: str | torch.dtype = amp_dtype) -> PrecisionTrial:
        matches = lists.match_list("amp_black_list", added, network)
        kept = [match.entry for match in white if not any(map(match.overlaps, matches))]
        # As in training, a listed operation means casting by rules.
        is_native = given.is_native and not any(match.operations for match in matches)
        precision = at_level(
            level=given.level,
            dtype=dtype,
            white_list=kept,
            black_list=[*black, *added],
            casting="native" if is_native else "rules",
        )
        return PrecisionTrial(probe, reference, precision)

    if trial().best().healthy:
        return _explain_scale(base, trial(), loss_scale)
    found = None
    if given.level != "O0":
        found = find_black_list(network, lambda entries: trial(*entries))
    added, fault = found or ([], trial().best().fault)
    scales = trial(*added).safe_scales()
    if scales:
        texts = [entry if isinstance(entry, str) else entry.__name__ for entry in (*black, *added)]
        repair = f"With amp_black_list={texts}"
        if amp_casting.lower() == "native" and not trial(*added).precision.is_native:
            repair += " and amp_casting='rules'"
        if not scales[0] <= _scale_in_use(loss_scale, given.dtype, scales) <= scales[1]:
            repair += f" and loss_scale={scale_text(_middle_scale(scales))}"
        repair += " this batch runs well"
        matches = lists.match_list("amp_black_list", added, network)
        for match in white:
            if any(map(match.overlaps, matches)):
                repair += f", once {match.text!r} is out of amp_white_list"
    elif given.level == "O0":
        repair = "The network's parameters are half: train `network.float()` instead"
    elif given.dtype == torch.float16 and trial(dtype="bfloat16").best().healthy:
        repair = "No short black list mends it, but with amp_dtype='bfloat16' this batch runs well"
    else:
        repair = "No short black list mends it: use amp_level='O0'"
    return _with_advice(
        base,
        "precision",
        fault.event if fault else None,
        f"{_describe(fault, network, base.amp_dtype)}. {repair}.",
        black_list=[*black, *added],
        loss_scales=scales,
        modules=module_reports(trial().best().trace, reference),
    )


def _fp32(network: nn.Module, device: torch.device) -> Precision:
    """Return a `Precision` that computes in fp32, even if the network's parameters are half."""
    if any(parameter.dtype in HALVES for parameter in network.parameters()):
        return Precision(network, device, level="O1", black_list=[nn.Module])
    return Precision(network, device)


def _explain_fp32(base: Diagnosis, probe: Probe, trace: Trace) -> Diagnosis:
    """Diagnose a batch that is not finite even in fp32, which no AMP option can repair."""
    if where := probe.non_finite_input():
        advice = f"The data is not finite, in fp32 too: {where}. Mend or drop that sample."
        return _with_advice(base, "data", None, advice)
    if name := probe.non_finite_parameter():
        advice = f"The parameter {name!r} holds NaN or inf, in fp32 too. Load sound weights."
        return _with_advice(base, "network", None, advice, module=name.rpartition(".")[0])

    repair = "No AMP option mends that: check this operation's operands, the data and the rate."
    backward = math.isfinite(trace.loss)
    events = (e for e in trace.events if e.backward == backward and not e.values.finite)
    event = trace.loss_source or next(events, None)
    if event:
        subject = "the gradient of " if event.backward else ""
        what = f"{subject}{_site_text(event, probe.network)} gives {event.values.kind}"
    elif trace.non_finite_buffers:
        name = trace.non_finite_buffers[0]
        advice = f"The statistic {name!r} overflows, in fp32 too. Look for huge values in the data."
        return _with_advice(base, "data", None, advice, module=name.rpartition(".")[0])
    else:
        what = "a gradient is not finite" if backward else f"the loss is {trace.loss}"
    advice = f"This batch is not finite in fp32 either: {what}. {repair}"
    return _with_advice(base, "network", event, advice)


def _explain_scale(base: Diagnosis, trial: PrecisionTrial, fixed: float | None) -> Diagnosis:
    """Diagnose a batch that runs well at some loss scale, by checking the scale that is in use.

    That scale is `fixed`, or if that is None, the value that a dynamic scale has early in a run.
    """
    scales = trial.safe_scales()
    assert scales is not None
    (low, high), network = scales, trial.probe.network
    scale = _scale_in_use(fixed, trial.precision.dtype, scales)
    outcome = trial.at(scale)
    modules = module_reports(outcome.trace, trial.reference)
    base = dataclasses.replace(base, loss_scales=scales, modules=modules)
    if outcome.healthy:
        advice = "This batch runs well, and needs no further black list."
        if fault := trial.at(1).fault:
            site = _site_text(fault.event, network)
            advice += f" Below loss_scale={scale_text(low)} the gradient of {site} would vanish."
        return _with_advice(base, None, fault.event if fault else None, advice)

    repair = f"With loss_scale={scale_text(_middle_scale(scales))} this batch runs well"
    if scale > high:
        repair += ", and loss_scale_type='dynamic' finds such a scale by itself"
    fault = outcome.fault
    advice = f"{_describe(fault, network, base.amp_dtype)} at loss scale {scale_text(scale)}"
    return _with_advice(base, "loss_scale", fault.event if fault else None, f"{advice}. {repair}.")


def _scale_in_use(fixed: float | None, dtype: torch.dtype, scales: tuple[float, float]) -> float:
    """Return the fixed loss scale, or else the value that a dynamic scale has early in a run.

    `scales` is the safe range. A dynamic scale falls into that range within a few steps, but takes
    thousands of steps to grow.
    """
    first = DynamicLossScale().initial if dtype == torch.float16 else 1.0
    return fixed or min(first, scales[1])


def _middle_scale(scales: tuple[float, float]) -> float:
    """Return the power of two in the middle of a range of loss scales, on a log scale."""
    return 2.0 ** (math.log2(math.prod(scales)) // 2)


def _with_advice(
    base: Diagnosis, cause: Cause | None, event: Event | None, advice: str, **fields: Any
) -> Diagnosis:
    """Return a copy of `base` with this cause and advice, and `event`'s module and operation."""
    if event:
        fields.update(module=event.site.module, operation=event.site.operation)
    return dataclasses.replace(base, cause=cause, advice=advice, **fields)


def _describe(fault: Fault | None, network: nn.Module, dtype: str) -> str:
    """Return a clause that says what went wrong and where, to start the advice with."""
    if fault is None:
        return f"A gradient overflows {dtype}"
    event, exact = fault.event, fault.exact
    subject = f"The {'gradient' if event.backward else 'result'} of {_site_text(event, network)}"
    if fault.kind == "underflow":
        return f"{subject} underflows to zero in {dtype}"
    if fault.kind == "rounding":
        return f"{subject} is lost to rounding in {dtype}"
    if event.key is None and not event.backward:
        return f"The input of {_module_text(event, network)} is too large for {dtype}"
    if exact and exact.finite and not event.backward and exact.peak > torch.finfo(torch.half).max:
        return f"{subject} reaches {exact.peak:.2g} and overflows {dtype}"
    return f"{subject} {'is NaN in' if event.values.kind == 'NaN' else 'overflows'} {dtype}"


def _site_text(event: Event, network: nn.Module) -> str:
    return f"`{event.site.operation}` in {_module_text(event, network)}"


def _module_text(event: Event, network: nn.Module) -> str:
    path = event.site.module
    if path is None:
        return "the loss"
    kind = type(network.get_submodule(path)).__name__
    return f"{path!r} ({kind})" if path else f"{kind}.forward"
