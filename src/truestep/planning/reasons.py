"""The sentences of a plan's report: why a layout was chosen, or what would help if none fits."""

from collections.abc import Iterator, Sequence

from torch import nn

from truestep.model.blocks import repeated_blocks
from truestep.planning.estimates import Estimate, Estimator
from truestep.planning.job import Job
from truestep.planning.layouts import StepLayout
from truestep.planning.plan import in_units

MOST_RANKS = 4096
"""The largest number of ranks that is suggested when no layout fits."""


def described(layout: StepLayout) -> str:
    recomputing = ", recomputing activations," if layout.recomputes else ""
    return f"{layout.division}{recomputing} with batches of {layout.batch_size}"


def for_choice(job: Job, chosen: Estimate, weighed: Sequence[Estimate], room: int) -> Iterator[str]:
    """Yield sentences on why the layout was chosen, and on what the user must do to follow it."""
    layout = chosen.layout
    yield (
        f"Chosen: {described(layout)}. It needs about {in_units(chosen.bytes_per_rank)} on each "
        "rank. No layout that fits is much cheaper, and none of about its cost is simpler."
    )
    simplest = min(weighed, key=lambda each: each.layout.complexity)
    if simplest.bytes_per_rank > room:
        yield f"{described(simplest.layout)} would need {in_units(simplest.bytes_per_rank)}."
    elif simplest.layout != layout:
        ratio = simplest.cost / chosen.cost
        yield f"{described(simplest.layout)} would fit too, at {ratio:.2f} times the cost."
    if layout.batch_size < job.batch_size:
        yield (
            f"Give the loader batch_size={layout.batch_size}, in place of {job.batch_size}. A step "
            f"still has {job.samples} samples."
        )
        if job.has_batch_statistics:
            yield "BatchNorm will see those smaller batches, which changes what it computes."
    elif job.has_batch_statistics:
        yield "Smaller batches are the last resort here, since they change BatchNorm's statistics."


def for_assumptions(job: Job, estimator: Estimator, ranks: int) -> Iterator[str]:
    """Yield sentences on what the planner could not find or had to assume."""
    if ranks > 1 and all(division.split == 1 for division in estimator.divisions(ranks)):
        yield "No layers were found that a machine's ranks can split evenly."
    if not repeated_blocks(job.network) and True not in estimator.traces:
        yield "No repeated blocks were found to recompute. activation_checkpointing= names some."
    if any(trace.guesses for traces in estimator.traces.values() for trace in traces):
        yield (
            "The pass reads values that it has computed, which a trace lacks. Constants stood in "
            "for them, so a real pass may go another way and need more."
        )
    if any(isinstance(module, nn.RNNBase) for module in job.network.modules()):
        yield "Recurrent layers' kernels may keep a workspace that a trace can't see."
    yield from job.notes


def for_no_fit(
    estimator: Estimator, weighed: Sequence[Estimate], ranks: int, room: int, share: float
) -> Iterator[str]:
    """Yield sentences on what would make a layout fit: more memory, more ranks or a smaller job.

    `room` is the bytes that a rank may use, and `share` is that room's fraction of its memory.
    """
    least = min(weighed, key=lambda each: each.bytes_per_rank)
    yield (
        f"Ranks of {in_units(1.005 * least.bytes_per_rank / share)} would do, for "
        f"{described(least.layout)}."
    )
    while (ranks := 2 * ranks) <= MOST_RANKS:
        fully_sharded = (each for each in estimator.divisions(ranks) if each.replicas == 1)
        layouts = (layout for division in fully_sharded for layout in estimator.layouts(division))
        if fitting := [e for e in map(estimator.estimate, layouts) if e.bytes_per_rank <= room]:
            cheapest = min(fitting, key=lambda each: each.cost)
            yield f"So would {ranks} ranks of this size, for {described(cheapest.layout)}."
            break
    else:
        yield "More ranks alone would not, since what one pass needs is not sharded."
    if least.state_bytes > least.bytes_per_rank / 2:
        yield "Most of it is state: train fewer parameters, or use an optimizer with less state."
    else:
        yield "Most of it is the pass: use smaller samples, or mixed precision with amp_level."
