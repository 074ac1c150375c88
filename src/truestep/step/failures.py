"""Ending a run that keeps skipping steps, with an error that names the cause."""

import warnings
from typing import Any

import torch

from truestep.errors import NonFiniteError
from truestep.options import Options
from truestep.step.counters import StepCounters, in_phase
from truestep.step.step import Step


def raise_if_stuck(
    phase: str | None, step: Step, counters: StepCounters, batches: list[Any], options: Options
) -> None:
    """Raise `NonFiniteError`, with advice, if more steps in a row were skipped than is allowed.

    `phase` names the objective whose skips count, or is None if the trainer has only one. `batches`
    are those of the latest step, on which `diagnose` looks for the cause.
    """
    counts = counters.of_phase[phase]
    if not options.drop_overflow_update and counts.stuck and not counts.no_targets:
        problem = (
            f"Step {counts.last_skip} was not finite{in_phase(phase)}, and drop_overflow_update="
            "False forbids skipping it. The weights are as they were before it."
        )
    elif counts.stuck >= options.max_consecutive_skips:
        problem = (
            f"{counts.stuck} steps in a row were skipped{in_phase(phase)}, up to step "
            f"{counts.last_skip}"
        )
        if counts.no_targets:
            raise NonFiniteError(
                f"{problem}: their batches have no valid target. Check the labels, the loss's "
                "ignore_index and loss_weight."
            )
        problem += ": their loss, gradients or running statistics were not finite"
        problem += ", even at a loss scale of 1." if step.scale.policy else "."
    else:
        return
    raise NonFiniteError(f"{problem} {_advice(step, batches, options)}".strip())


def warn_if_all_skipped(phase: str | None, counters: StepCounters) -> None:
    counts = counters.of_phase[phase]
    if counts.steps and not counts.updates:
        warnings.warn(
            f"All {counts.steps} steps were skipped{in_phase(phase)}, so the weights have not "
            "changed.",
            stacklevel=2,
        )


def _advice(step: Step, batches: list[Any], options: Options) -> str:
    """Run `diagnose` on the batches of a step that was not finite, and return its advice."""
    from truestep.precision.doctor.diagnosis import diagnose

    ranks = step.engine.ranks
    if step.engine.gathers_in_forward:
        return "Run truestep.diagnose on one process to find the layer."
    for batch in batches:
        with warnings.catch_warnings(), torch.enable_grad():
            warnings.simplefilter("ignore")
            report = diagnose(
                step.model.network,
                step.passes.objective,
                batch,
                step.passes.precision.level,
                options.amp_dtype,
                amp_casting="native" if step.passes.precision.is_native else "rules",
                amp_white_list=options.amp_white_list,
                amp_black_list=options.amp_black_list,
                amp_cast_list=options.amp_cast_list,
                keep_batchnorm_fp32=options.keep_batchnorm_fp32,
                loss_scale=float(step.scale.value),
            )
        if not report.healthy:
            return report.advice
    if batches and ranks.size > 1:
        return f"The batches of rank {ranks.rank} are finite: see the other ranks' errors."
    return ""
