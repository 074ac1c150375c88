"""Two ranks of one thread each, over loopback: step time, traffic and sharded state."""

import argparse
import ctypes
import gc
import math
import os
import subprocess
import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import ProfilerActivity, profile

import truestep as ts
from benchmarks import loops, networks
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    argument_parser,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
    tensors_mb,
)
from benchmarks.peers import print_times
from benchmarks.race import CONTENDERS, Race, check_agreement
from benchmarks.workloads import WORKLOADS, Images

RANKS = 2
RACERS = (
    *("truestep", "lightning", "accelerate", "plain"),
    *("lightning-tuned", "accelerate-tuned", "tuned"),
)
COUNTED_STEPS = 4
_ITEM_BYTES = {"c10::Half": 2, "c10::BFloat16": 2, "float": 4, "int": 4, "double": 8, "long int": 8}


def step_times(options: argparse.Namespace) -> dict[str, Any]:
    contenders = {name: CONTENDERS[name] for name in options.contenders}
    images, times, losses = Images.load(), {}, {}
    for name in options.workloads:
        race = Race(WORKLOADS[name], images, torch.device("cpu"), RANKS)
        losses[name] = race.losses(contenders)
        times[name] = race.times(contenders, options.repeats, options.scale)
    if dist.get_rank() == 0:
        print_times(times, losses)
    # The trainers deal a step's samples out differently, which changes BatchNorm's statistics.
    comparable = {name: own for name, own in losses.items() if name in ("mlp", "transformer")}
    check_agreement(comparable, "cpu")
    return {"data": images.source, "ms_per_step": times, "loss_after_same_batches": losses}


class _CountTraffic(ts.Callback):
    """Counts what the backend was asked for, whoever asked, over `COUNTED_STEPS` steps."""

    def __init__(self, after_step: int) -> None:
        self._after_step = after_step
        self._profile = profile(activities=[ProfilerActivity.CPU], record_shapes=True)

    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        if result.step == self._after_step:
            self._profile.start()
        elif result.step == self._after_step + COUNTED_STEPS:
            self._profile.stop()

    def sizes(self) -> list[int]:
        """The bytes that this rank put into each collective."""
        return [
            sum(
                math.prod(shape) * _ITEM_BYTES.get(dtype, 1)
                for shape, dtype in zip(event.shapes(), event.dtypes(), strict=True)
            )
            for event in self._profile.profiler.kineto_results.events()
            if event.name().startswith("gloo:")
        ]


def traffic(options: argparse.Namespace) -> dict[str, Any]:
    """ResNet-18, whose 62 gradients are 45 MB, with two batches a step."""
    strategies = {
        "DataParallel()": ts.DataParallel(),
        "DataParallel(bucket_mb=5)": ts.DataParallel(bucket_mb=5),
        "DataParallel(bucket_mb=100)": ts.DataParallel(bucket_mb=100),
        "DataParallel(fuse=False)": ts.DataParallel(fuse=False),
        "DataParallel(split_indices=[20, 40])": ts.DataParallel(split_indices=[20, 40]),
        "DataParallel(communicators=2)": ts.DataParallel(communicators=2),
        'DataParallel(wire_dtype="float16")': ts.DataParallel(wire_dtype="float16"),
        f"LocalSGD({COUNTED_STEPS})": ts.LocalSGD(COUNTED_STEPS),
        "Sharded()": ts.Sharded(),
    }
    warmup, counts = 2, {}
    torch.manual_seed(0)
    batch = torch.randn(2, 3, 32, 32), torch.randint(10, (2,))
    batches = [batch] * (2 * RANKS * (warmup + COUNTED_STEPS + 1))
    for title, strategy in strategies.items():
        network = networks.resnet18()
        trainer = loops.truestep_trainer(
            network,
            torch.optim.AdamW(network.parameters()),
            strategy=strategy,
            gradient_accumulation_steps=2,
            device="cpu",
        )
        trainer.train(1, batches, callbacks=[counter := _CountTraffic(warmup)])
        sizes = counter.sizes()
        counts[title] = {
            "collectives": len(sizes) / COUNTED_STEPS,
            "mb": round(sum(sizes) / COUNTED_STEPS / 1e6, 2),
        }
    if dist.get_rank() == 0:
        rows = [(f"`{title}`", f"{n['collectives']:g}", n["mb"]) for title, n in counts.items()]
        print_table(["ResNet-18, two batches a step", "Collectives a step", "MB put in"], rows)
    return {"traffic_per_step": counts}


def _memory_in_use() -> float:
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    return memory_mb(peak=False)


def _state_size(strategy: str, layers: int) -> dict[str, int]:
    before = _memory_in_use()
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Linear(2048, 2048) for _ in range(layers)))
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = loops.truestep_trainer(network, optimizer, strategy=strategy, device="cpu")
    for _ in range(2):
        trainer.step((torch.randn(2, 2048), torch.randint(2048, (2,))))
    resident = _memory_in_use() - before
    sizes = {"state_mb": round(tensors_mb(trainer.state_dict())), "resident_mb": round(resident)}
    return {key: max(own[key] for own in trainer.gather(sizes)) for key in sizes}


def sharding(options: argparse.Namespace) -> dict[str, Any]:
    layers = scaled(24, options.scale)
    strategies = "sharded", "data_parallel"
    # A first use imports modules, whose memory is not state.
    for name in strategies:
        _state_size(name, 1)
    sharded, whole = (_state_size(name, layers) for name in strategies)
    if dist.get_rank() == 0:
        titles = {
            "state_mb": "Weights, AdamW's state and EMA, MB",
            "resident_mb": "Rise in the process's memory, between steps, MB",
        }
        rows = [
            (title, sharded[key], whole[key], f"{sharded[key] / whole[key]:.2f}")
            for key, title in titles.items()
        ]
        heading = f"On each rank, for {layers * 2049 * 2048 / 1e6:.0f}M parameters"
        print_table([heading, "Sharded", "Data parallel", "Ratio"], rows)
    return {"size_per_rank": {"sharded": sharded, "data_parallel": whole}}


PARTS = {"time": step_times, "traffic": traffic, "sharding": sharding}


def main() -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["mlp", "cnn", "deep"])
    parser.add_argument("--contenders", nargs="+", choices=RACERS, default=RACERS)
    options = parser.parse_args()
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*torchrun, *loopback, "-m", "benchmarks.ranks", *sys.argv[1:]]
        quiet_profiler = {"KINETO_LOG_LEVEL": "6"}
        sys.exit(subprocess.call(command, env=os.environ | ONE_THREAD_ON_LOOPBACK | quiet_profiler))

    dist.init_process_group("gloo")
    results = {}
    for name, part in PARTS.items():
        if name in options.parts:
            if dist.get_rank() == 0:
                say(name)
            results |= part(options)
    if dist.get_rank() == 0:
        choices = ("parts", "workloads", "contenders", "scale")
        whole = all(getattr(options, name) == parser.get_default(name) for name in choices)
        save(options.out, "ranks", results, whole=whole)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
