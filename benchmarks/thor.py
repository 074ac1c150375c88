"""How soon THOR, AdamW and Muon reach the best validation score of tuned momentum.

Every run warms up for a twentieth of its steps, and follows a cosine to zero at its last. Each of
a job's optimizers runs at its full length and at half of it. At each, its rate is the best of
four on seed 0, which the other seeds then use. A seed's target is the best score of momentum's
full run on that seed. Times leave out the validations.

--no-search runs only the rates that won in the published results.
"""

import functools
import json
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import timm.optim
import torch
from torch import nn
from torch.optim import Optimizer

import truestep as ts
from benchmarks import thor_jobs
from benchmarks.measuring import RESULTS, argument_parser, print_table, save, say
from benchmarks.thor_jobs import Job

SEEDS, VALIDATIONS = 3, 20
"""The latter in a run of the full length."""

LENGTHS, RATE_FACTORS = (1.0, 0.5), (1, 2, 4, 8)


def _muon(network: nn.Module, lr: float) -> Optimizer:
    """timm's, which takes convolutions too. As usual, AdamW has the embeddings and the head."""
    *hidden, _ = (m.weight for m in network.modules() if isinstance(m, nn.Linear | nn.Conv2d))
    others = [p for p in network.parameters() if not any(p is weight for weight in hidden)]
    return timm.optim.Muon([{"params": hidden}, {"params": others, "use_fallback": True}], lr)


OPTIMIZERS: dict[str, Callable[[nn.Module, float], Optimizer]] = {
    "momentum": lambda net, lr: torch.optim.SGD(ts.optim.parameter_groups(net, 5e-4), lr, 0.9),
    "THOR": ts.THOR,
    "AdamW": lambda net, lr: torch.optim.AdamW(ts.optim.parameter_groups(net, 0.01), lr),
    "Muon": _muon,
}


class Entry(NamedTuple):
    """A job, with the option that names its data. The other rates are 2, 4 and 8 times these."""

    data: str
    read: Callable[[Path], Job]
    lowest_rates: dict[str, float]


JOBS = {
    "multi30k": Entry(
        "multi30k",
        thor_jobs.multi30k,
        {"momentum": 0.075, "THOR": 0.005, "AdamW": 0.002, "Muon": 0.005},
    ),
    "fashion-1024": Entry(
        "fashion_mnist",
        functools.partial(thor_jobs.fashion_mnist, batch_size=1024),
        {"momentum": 0.05, "THOR": 0.006, "AdamW": 0.003, "Muon": 0.005},
    ),
    "fashion-256": Entry(
        "fashion_mnist",
        functools.partial(thor_jobs.fashion_mnist, batch_size=256),
        {"momentum": 0.05, "THOR": 0.004},
    ),
}


class Point(NamedTuple):
    step: int
    seconds: float
    score: float


@dataclass(frozen=True)
class Run:
    lr: float
    seed: int
    points: list[Point]

    def best(self, job: Job) -> Point:
        return max(self.points, key=lambda point: job.merit(point.score))

    def first_to_reach(self, job: Job, target: float) -> Point | None:
        return next((p for p in self.points if job.merit(p.score) >= job.merit(target)), None)


class _Curve(ts.Callback):
    """Validates at the given steps, with its clock stopped."""

    def __init__(self, job: Job, steps: set[int]) -> None:
        self.job, self.steps = job, steps
        self.points: list[Point] = []

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        self.seconds, self.start = 0.0, time.perf_counter()

    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        if trainer.global_step in self.steps:
            self.seconds += time.perf_counter() - self.start
            score = trainer.eval(self.job.val)[self.job.score]
            score = math.inf if math.isnan(score) else score  # Only a loss can be NaN.
            self.points.append(Point(trainer.global_step, round(self.seconds, 2), round(score, 4)))
            self.start = time.perf_counter()


def train(job: Job, name: str, full: int, length: float, lr: float, seed: int) -> Run:
    torch.manual_seed(seed)
    network, steps = job.network(), round(full * length)
    trainer = ts.create_trainer(
        network,
        job.loss,
        OPTIMIZERS[name](network, lr),
        lr_schedule=ts.schedules.ramp(ts.schedules.cosine(lr, steps), steps // 20),
        device="cpu",
        seed=seed,
        **job.options,
    )
    curve = _Curve(job, {round(full * (i + 1) / VALIDATIONS) for i in range(VALIDATIONS)})
    trainer.train(None, job.train, callbacks=[curve], max_steps=steps)
    run = Run(lr, seed, curve.points)
    say(f"{name}, {steps} steps, rate {lr:g}, seed {seed}: {run.best(job)}")
    return run


def published_rates(job_name: str) -> dict[str, float]:
    """The winning rates in the published results, by "OPTIMIZER LENGTH"."""
    results = json.loads((RESULTS / f"thor-{job_name}.json").read_bytes())
    return {key: own[-1]["lr"] for key, own in results.items() if key != "machine"}


def contest(
    job: Job, lowest_rates: dict[str, float], chosen: dict[str, float], full: int, seeds: int
) -> dict[Any, list[Run]]:
    """By optimizer and length: the rates that lost, and then the best rate's run on each seed.

    Where `chosen` has a rate, no other is tried.
    """
    runs = {}
    for length in LENGTHS:
        for name, lowest in lowest_rates.items():
            rate = chosen.get(f"{name} {length}")
            rates = [rate] if rate else [lowest * factor for factor in RATE_FACTORS]
            trials = [train(job, name, full, length, lr, 0) for lr in rates]
            runs[name, length] = sorted(trials, key=lambda run: job.merit(run.best(job).score))
    for seed in range(1, seeds):  # Seed by seed, so that the machine's drift falls on all alike.
        for (name, length), own in runs.items():
            own.append(train(job, name, full, length, own[-1].lr, seed))
    return runs


def rows(
    job: Job, lowest_rates: dict[str, float], runs: dict[Any, list[Run]], seeds: int
) -> Iterator[list[object]]:
    targets = [run.best(job) for run in runs["momentum", 1.0][-seeds:]]
    for (name, length), own in runs.items():
        chosen, rates = own[-seeds:], [lowest_rates[name] * factor for factor in RATE_FACTORS]
        pairs = [(r.first_to_reach(job, t.score), t) for r, t in zip(chosen, targets, strict=True)]
        ratios = [
            ", ".join(
                f"{ours[field] / base[field]:.2f}" if ours else "never" for ours, base in pairs
            )
            for field in (0, 1)
        ]
        yield [
            name,
            round(length * runs["momentum", 1.0][-1].points[-1].step),
            f"{chosen[0].lr:g}" + "*" * (chosen[0].lr in (rates[0], rates[-1])),
            ", ".join(f"{run.best(job).score:.4f}" for run in chosen),
            *ratios,
            f"{fmean(1e3 * run.points[-1].seconds / run.points[-1].step for run in chosen):.1f}",
        ]


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--fashion-mnist", type=Path, help="the folder of its four IDX files")
    parser.add_argument("--multi30k", type=Path, help="the folder of train.tok.en and val.tok.en")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--seeds", type=int, default=SEEDS)
    parser.add_argument("--scale", type=float, default=1.0, help="times the steps")
    parser.add_argument("--no-search", action="store_true", help="use the published rates")
    options = parser.parse_args(arguments)
    folders = {name: vars(options)[JOBS[name].data] for name in options.jobs}
    jobs = {name: JOBS[name].read(folder) for name, folder in folders.items() if folder}
    if not jobs:
        parser.error("give the data of a job: --fashion-mnist or --multi30k")

    # Muon orthogonalises in bf16, which a CPU without such units takes many times as long for.
    in_fp32 = functools.partial(timm.optim.muon.zeropower_via_newtonschulz, dtype=torch.float32)
    for name, job in jobs.items():
        full = max(round(job.epochs * len(job.train) * options.scale), VALIDATIONS)
        lowest, chosen = JOBS[name].lowest_rates, published_rates(name) if options.no_search else {}
        with mock.patch("timm.optim.muon.zeropower_via_newtonschulz", in_fp32):
            runs = contest(job, lowest, chosen, full, options.seeds)
        headings = [name, "Steps", "Rate", f"Best {job.score}", "Steps, x", "Time, x", "ms a step"]
        print_table(headings, rows(job, lowest, runs, options.seeds))
        print("* is the lowest or the highest rate that was tried.")
        results = {f"{n} {length}": list(map(asdict, own)) for (n, length), own in runs.items()}
        whole = (options.scale, options.seeds) == (1, SEEDS)
        save(options.out, f"thor-{name}", results, whole=whole)


if __name__ == "__main__":
    main()
