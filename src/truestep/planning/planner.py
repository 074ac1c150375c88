"""`plan_parallelism`: the cheapest layout that fits."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truestep._support.checks import check_count, check_flag, check_number
from truestep.errors import InputError, did_you_mean
from truestep.options import Options
from truestep.planning import reasons
from truestep.planning.estimates import Estimate, Estimator
from truestep.planning.job import Job
from truestep.planning.plan import ParallelPlan, in_units, report
from truestep.training.factory import DEFAULT_OPTIONS

SAME_COST = 1.1
"""Costs are rough, so of the layouts within this factor of the cheapest, the simplest is taken."""


def plan_parallelism(
    network: nn.Module,
    loss: Any,
    batch: Any,
    *,
    ranks: int,
    memory_bytes: float,
    optimizer: Optimizer | Sequence[Optimizer] | None = None,
    batch_size: int | None = None,
    smaller_batches: bool = True,
    ranks_per_machine: int = 8,
    headroom: float = 0.1,
    **options: Any,
) -> ParallelPlan:
    """How `ranks` should share a step: by replicating, sharding, splitting layers or recomputing.

    It traces one pass without values, so it needs neither the devices nor their memory. The same
    arguments give the same plan. Print it to see the layouts and the reasons.

    Args:
        network: On any device, or on `meta`. It is left unchanged.
        loss: Whatever `create_trainer` takes.
        batch: One rank's batch, at the largest that it gets. The plan may ask for fewer samples in
            a batch, but keeps those of a step: this batch on every rank, or `samples_per_step`.
        memory_bytes: Each rank's.
        optimizer: As for `create_trainer`. Unset, AdamW.
        batch_size: How many samples `batch` holds, if its shape doesn't show that.
        smaller_batches: False keeps the batch's size, as a loss needs that couples its samples.
        ranks_per_machine: Layers are split only among these, and traffic beyond them costs more.
        headroom: The share of memory that is left for the allocator and the kernels' workspace.
        options: Those of `create_trainer`, such as `amp_level`, `ema` and `device`, which may be
            "cuda" on a machine without one. They come back among the plan's.

    Returns:
        A plan for `create_trainer(..., strategy=plan.strategy, **plan.options)` and a loader of
        `plan.batch_size`, with the estimated peak as `plan.bytes_per_rank`.

    Raises:
        InputError: If no layout fits. The message says what would.
    """
    ranks = check_count("ranks", ranks)
    share = 1 - check_number("headroom", headroom, least=0, below=1)
    room = int(share * check_number("memory_bytes", memory_bytes, above=0))
    check_count("ranks_per_machine", ranks_per_machine)
    job = Job(
        network,
        loss,
        optimizer,
        batch,
        _checked(options),
        ranks=ranks,
        batch_size=None if batch_size is None else check_count("batch_size", batch_size),
        smaller_batches=check_flag("smaller_batches", smaller_batches),
    )
    estimator = Estimator(job, options, ranks_per_machine)
    weighed = [
        estimator.estimate(layout)
        for division in estimator.divisions(ranks)
        for layout in estimator.layouts(division)
    ]

    limit = (
        f"{len(weighed)} layouts were weighed for {job.samples} samples a step on {ranks} x "
        f"{in_units(memory_bytes)}, of which {in_units(room)} may be used. Each row is a "
        "strategy's best. All figures are estimates, for one rank and one step."
    )
    assumptions = [limit, *reasons.for_assumptions(job, estimator, ranks)]
    chosen = _choose(job, [each for each in weighed if each.bytes_per_rank <= room])
    if chosen is None:
        repairs = reasons.for_no_fit(estimator, weighed, ranks, room, share)
        table = report(weighed, room, None, [*repairs, *assumptions])
        raise InputError(f"No layout fits in {ranks} x {in_units(memory_bytes)}.\n\n{table}")
    why = [*reasons.for_choice(job, chosen, weighed, room), *assumptions]
    return ParallelPlan(
        **vars(chosen), samples=job.samples, weighed=weighed, room=room, reasons=why
    )


def _choose(job: Job, fitting: list[Estimate]) -> Estimate | None:
    if not fitting:
        return None
    if job.has_batch_statistics:
        largest = max(each.batch_size for each in fitting)
        fitting = [each for each in fitting if each.batch_size == largest]
    most = SAME_COST * min(each.cost for each in fitting)
    return min(
        (each for each in fitting if each.cost <= most), key=lambda each: each.layout.complexity
    )


def _checked(options: dict[str, Any]) -> Options:
    known = list(DEFAULT_OPTIONS)
    if "strategy" in options:
        raise InputError("The planner chooses the strategy. Leave strategy out.")
    for name in sorted(options.keys() - known):
        raise TypeError(f"plan_parallelism has no option {name!r}.{did_you_mean(name, known)}")
    return Options(**{**DEFAULT_OPTIONS, **options})
