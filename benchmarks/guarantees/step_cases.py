"""Skips, scaling, clipping, precision and splitting. A case's docstring is its row's heading."""

import functools
import math
from collections.abc import Callable

import torch
from torch.utils.data import Subset

from benchmarks.guarantees import material
from benchmarks.guarantees.material import Samples, classifier, with_batchnorm
from benchmarks.guarantees.running import Runner
from benchmarks.guarantees.task import Task, flat
from benchmarks.guarantees.verdict import ROUNDING, Verdict, gap, unless

Case = Callable[[Runner], Verdict]


def really_fp16(run: Runner) -> Verdict:
    """fp16 asked for on a CPU runs in fp16"""
    dtype = run(Task(classifier, Samples(8), half=torch.float16)).last.dtype
    return unless(dtype is not torch.float16 and f"runs in {str(dtype).removeprefix('torch.')}")


def needs_fp16(case: Case) -> Case:
    @functools.wraps(case)
    def checked(run: Runner) -> Verdict:
        return case(run) if really_fp16(run).right else Verdict(None, "no fp16 on a CPU")

    return checked


def _leaves_no_trace(run: Runner, task: Task) -> Verdict:
    """The third of four batches is bad."""
    _, before, bad, after = run(task).steps
    parts = {
        "weights": (before.weights, bad.weights),
        "momentum": (before.momentum, bad.momentum),
        "EMA": (before.average, bad.average),
        "BatchNorm statistics": (before.statistics, bad.statistics),
    }
    changed = {name: new for name, (old, new) in parts.items() if not old.equal(new)}
    spoilt = [name for name, new in changed.items() if not new.isfinite().all()]
    moved = [name for name in changed if name not in spoilt] + ["schedule"] * (after.lr != bad.lr)
    return unless(
        bool(moved) and f"{', '.join(moved)} moved",
        bool(spoilt) and f"{', '.join(spoilt)} not finite",
    )


@needs_fp16
def overflow(run: Runner) -> Verdict:
    """An fp16 overflow leaves weights, optimizer, schedule, EMA and statistics as they were"""
    data = Samples(32).spoil(17, 1e6)
    return _leaves_no_trace(run, Task(with_batchnorm, data, half=torch.float16, ema=True))


def infinite_variance(run: Runner) -> Verdict:
    """So does an fp32 batch whose only infinite value is a running variance"""
    return _leaves_no_trace(run, Task(with_batchnorm, Samples(32).spoil(17, 1e20), ema=True))


def nan_batch(run: Runner) -> Verdict:
    """A NaN batch in fp32 or bf16, first or later, is as if it had never come"""
    faults = []
    for half, batch in [(None, 0), (None, 2), (torch.bfloat16, 0), (torch.bfloat16, 2)]:
        task = Task(classifier, Samples(40).spoil(8 * batch, math.nan), half=half)
        without = Subset(task.data, [place for place in range(40) if place // 8 != batch])
        faults.append(gap(task, run(task).last.weights, run(task.but(data=without)).last.weights))
    return unless(*faults)


def nan_on_one_rank(run: Runner) -> Verdict:
    """With a NaN on one of two ranks, both skip and hold equal weights"""
    first, second = run(Task(classifier, Samples(64).spoil(17, math.nan), ranks=2)).ranks
    if not first[-1].weights.isfinite().all():
        return unless("weights are NaN")
    return unless(
        not first[0].weights.equal(first[1].weights) and "not skipped",
        not first[-1].weights.equal(second[-1].weights) and "the ranks differ",
    )


@needs_fp16
def only_bad_batches(run: Runner) -> Verdict:
    """With only bad batches, the scale stops at 1 and the run stops with the cause"""
    data = Samples(8 * 200).spoil(slice(None), math.nan)
    outcome = run.attempt(Task(classifier, data, half=torch.float16))
    return unless(
        outcome.last.scale < 1 and f"the scale falls to {outcome.last.scale:g}",
        "finite" not in outcome.error.lower() and f"ran {outcome.last.number} steps of 200",
    )


@needs_fp16
def scale_cancels(run: Runner) -> Verdict:
    """A step is the same at scale 1 and 1024, with and without EMA"""
    task = Task(classifier, Samples(8), half=torch.float16)
    variants = [task.but(first_scale=s, ema=ema) for s in (1.0, 1024.0) for ema in (False, True)]
    expected, *others = (run(variant).last.weights for variant in variants)
    # fp16 keeps three digits.
    return unless(*(gap(task, weights, expected, tolerance=1e-3) for weights in others))


@needs_fp16
def clips_unscaled(run: Runner) -> Verdict:
    """At scale 1024, a large gradient is clipped to norm 1"""
    task = Task(classifier, Samples(8).spoil(slice(None), 20), half=torch.float16, clip_norm=1.0)
    norm = (run(task).last.weights - flat(task.network().parameters())).norm() / task.lr
    return unless(not math.isclose(norm, 1, rel_tol=ROUNDING) and f"norm {norm:.3g}")


def _splits_alike(run: Runner, whole: Task, batches: int) -> Verdict:
    split = whole.but(batch_size=whole.batch_size // batches, accumulation=batches)
    return unless(gap(whole, run(split).last.weights, run(whole).last.weights))


def unequal_targets(run: Runner) -> Verdict:
    """Batches with 24 and 4 valid targets give the update of one batch with 28"""
    data = Samples(48)
    data.targets[28:] = -100
    return _splits_alike(run, Task(classifier, data, batch_size=48), batches=2)


def causal_model(run: Runner) -> Verdict:
    """A causal language model with padded labels gets the same update from one batch or four"""
    data = material.padded_sentences(16, 3, 9, 5)
    task = Task(material.language_model, data, batch_size=4, returns_loss=True)
    return _splits_alike(run, task, batches=4)


def short_window(run: Runner) -> Verdict:
    """Of six batches in windows of four, the second step averages over two"""
    return _splits_alike(run, Task(classifier, Samples(48), batch_size=32), batches=4)


def drop_last(run: Runner) -> Verdict:
    """With `drop_last`, 1 x 16 and 2 x 8 train on the same 96 of 110 samples"""
    task = Task(classifier, Samples(110), batch_size=16, drop_last=True)
    whole, split = run(task).samples(), run(task.but(batch_size=8, accumulation=2)).samples()
    return unless((whole != split or len(whole) != 96) and f"{len(whole)} and {len(split)} samples")


def _on_more_ranks(task: Task) -> list[Task]:
    return [task.but(ranks=ranks, batch_size=task.batch_size // ranks) for ranks in (2, 3)]


def ranks_train_alike(run: Runner) -> Verdict:
    """101 samples give the same weights on 1, 2 and 3 ranks"""
    task = Task(classifier, Samples(101), batch_size=24)
    expected = run(task).last.weights
    for variant in _on_more_ranks(task):
        outcome = run(variant)
        if fault := gap(task, outcome.last.weights, expected):
            return unless(f"{fault} on {variant.ranks}, with {len(outcome.samples())} samples")
    return unless()


def ranks_evaluate_alike(run: Runner) -> Verdict:
    """101 samples give the same evaluation loss on 1, 2 and 3 ranks"""
    task = Task(classifier, Samples(101), batch_size=24, evaluate=True)
    expected = run(task).scores["loss"]
    share = max(abs(run(variant).scores["loss"] / expected - 1) for variant in _on_more_ranks(task))
    return unless(not share < 1e-6 and f"{share:.2%} off")


def ranks_keep_rates(run: Runner) -> Verdict:
    """Ten steps have the same rates on one rank and on two"""
    task = Task(classifier, Samples(160), batch_size=16)
    one, two = (run(variant).steps for variant in (task, task.but(ranks=2, batch_size=8)))
    return unless([step.lr for step in one] != [step.lr for step in two] and "the rates differ")


CASES = {
    "Precision": [really_fp16],
    "Skip": [overflow, infinite_variance, nan_batch, nan_on_one_rank],
    "Scale": [only_bad_batches, scale_cancels],
    "Clip": [clips_unscaled],
    "Split": [
        *(unequal_targets, causal_model, short_window, drop_last),
        *(ranks_train_alike, ranks_evaluate_alike, ranks_keep_rates),
    ],
}
