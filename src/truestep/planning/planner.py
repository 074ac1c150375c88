"""`plan_parallelism`, which chooses the cheapest layout that fits in memory."""

from collections.abc import Sequence
from typing import Any

from torch import nn
from torch.optim import Optimizer

from truestep._support.checks import check_count, check_flag, check_number
from truestep.errors import InputError, did_you_mean
from truestep.factory import DEFAULT_OPTIONS
from truestep.options import Options
from truestep.planning import reasons
from truestep.planning.estimates import Estimate, Estimator
from truestep.planning.job import Job
from truestep.planning.plan import ParallelPlan, in_units, report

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
    """Choose how ranks share a step: a strategy, whether to recompute, and a batch size.

    The planner traces one pass on tensors without values, so it needs neither the devices nor their
    memory. The same arguments give the same plan. Print the plan to see the layouts that were
    compared, and the reasons for the choice.

    Args:
        network: The network, on any device or on `meta`. It is left unchanged.
        loss: The loss or objective, as for `create_trainer`.
        batch: One rank's batch, at the largest size that occurs. The plan may ask for smaller
            batches, but keeps the number of samples in a step: this batch on every rank, or
            `samples_per_step`.
        ranks: The number of ranks to plan for.
        memory_bytes: The memory of each rank's device.
        optimizer: The optimizer or optimizers, as for `create_trainer`. The default is AdamW.
        batch_size: The number of samples in `batch`, where its shape doesn't show that, as with
            packed sequences.
        smaller_batches: False keeps the batch's size. A loss that couples the samples of a batch,
            such as a contrastive loss, needs that.
        ranks_per_machine: The number of ranks on one machine. Layers are split only within a
            machine, and traffic between machines costs more.
        headroom: The share of memory that is left for the allocator, the CUDA context and the
            kernels' workspace.
        **options: Options of `create_trainer`, such as `amp_level`, `ema` and `samples_per_step`.
            `device` may be "cuda" on a machine without a GPU. A given `activation_checkpointing`
            holds for every layout. All of them are included in the plan's `options`.

    Returns:
        A plan for `create_trainer(..., strategy=plan.strategy, **plan.options)` and a loader with
            `plan.batch_size`. Its estimated peak memory is `plan.bytes_per_rank`.

    Raises:
        InputError: If no layout fits. The message says how much memory or how many ranks would.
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
    """Return the simplest layout in `fitting` whose cost is within `SAME_COST` times the lowest.

    Returns None if `fitting` is empty. With BatchNorm in train mode, only the layouts with the
    largest batches are considered, since smaller batches would change its statistics.
    """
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
