"""The cost of `reproducible=True`: ResNet-18 with six batches a step, over the ordinary step.

Both run the same batches on one thread for each rank, in one process and on two ranks. Memory is
the peak of the gradients that the step holds, counted by PyTorch's allocator on one wide layer.
"""

import argparse
import gc
import json
import math
import os
import subprocess
import sys
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import truestep as ts
from benchmarks import networks
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    Measured,
    argument_parser,
    interleave,
    print_table,
    save,
    scaled,
)

BATCHES, BATCH_SIZE, SIDE, STEPS = 6, 16, 64, 3
TARGETS = {1: 1.05, 2: 1.15}


def trainer_of(network: nn.Module, samples: int, reproducible: bool) -> ts.Trainer:
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9)
    options = {"samples_per_step": samples, "reproducible": reproducible, "device": "cpu"}
    return ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, **options)


class Stopwatch(ts.Callback):
    """Times the steps of one call of `train`, without its first, which converts the weights."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        self.ends.append(time.perf_counter())


def step_times(options: argparse.Namespace) -> dict[str, list[float]]:
    size = scaled(BATCH_SIZE, options.scale, 2)
    torch.manual_seed(0)
    batches = [(torch.randn(size, 3, SIDE, SIDE), torch.randint(10, (size,)))] * BATCHES

    def timer(reproducible: bool) -> Any:
        trainer = trainer_of(networks.resnet18(), size * BATCHES, reproducible)

        def milliseconds() -> float:
            watch = Stopwatch()
            trainer.train(trainer.epoch + 1, batches * STEPS, callbacks=[watch], progress=False)
            return 1000 * (watch.ends[-1] - watch.ends[0]) / (STEPS - 1)

        milliseconds()
        return milliseconds

    times = interleave({"ordinary": timer(False), "reproducible": timer(True)}, options.repeats)
    return {name: measured.values for name, measured in times.items()}


def extra_copies(batches: int) -> float:
    """How many more copies of the gradients a step holds at its peak than the ordinary one."""
    peaks = []
    for reproducible in (False, True):
        network = nn.Sequential(*(nn.Linear(256, 256) for _ in range(16)))
        trainer = trainer_of(network, batches, reproducible)
        step = [(torch.randn(1, 256), torch.zeros(1, dtype=torch.long))] * batches
        step = step[trainer.rank :: trainer.world_size]
        gc.collect()  # An earlier trainer would otherwise be freed during the count.
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
            trainer.step(*step)
            trainer.step(*step)
        events = [e for e in trace.profiler.kineto_results.events() if e.name() == "[memory]"]
        changes = torch.tensor([e.nbytes() for e in sorted(events, key=lambda e: e.start_ns())])
        peaks.append(max(trainer.gather(int(changes.cumsum(0).max()))))
    return round((peaks[1] - peaks[0]) / sum(p.nbytes for p in network.parameters()), 2)


def on_ranks(ranks: int) -> dict[str, Any]:
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [*torchrun, *loopback, "-m", "benchmarks.reproducible", *sys.argv[1:]]
    variables = os.environ | ONE_THREAD_ON_LOOPBACK | {"KINETO_LOG_LEVEL": "6"}
    return json.loads(subprocess.check_output(command, env=variables))


def main() -> None:
    parser = argument_parser(__doc__, repeats=7)
    parser.add_argument("--ranks", nargs="+", type=int, choices=TARGETS, default=list(TARGETS))
    options = parser.parse_args()
    if "RANK" in os.environ:
        found = {"ms": step_times(options), "copies": {n: extra_copies(n) for n in (2, 6, 32)}}
        if os.environ["RANK"] == "0":
            print(json.dumps(found))
        if dist.is_initialized():
            dist.destroy_process_group()
        return

    results, times, memory = {ranks: on_ranks(ranks) for ranks in options.ranks}, [], []
    for ranks, found in results.items():
        ordinary, fixed = found["ms"]["ordinary"], found["ms"]["reproducible"]
        found["ratio"] = Measured([b / a for a, b in zip(ordinary, fixed, strict=True)])
        times += [[ranks, Measured(ordinary), Measured(fixed), found["ratio"], TARGETS[ranks]]]
        for batches, copies in found["copies"].items():
            memory += [[ranks, batches, copies, f"{math.log2(int(batches)) + 1:.2f}"]]
    print_table(["Ranks", "Ordinary, ms", "Reproducible, ms", "Ratio", "Target"], times)
    print_table(["Ranks", "Batches a step", "Extra copies of the gradients", "Target"], memory)
    whole = options.scale == 1 and len(results) == len(TARGETS)
    save(options.out, "reproducible", {"by_ranks": results}, whole=whole)


if __name__ == "__main__":
    main()
