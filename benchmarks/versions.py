"""The time of the other benchmarks' steps in this checkout, over their time in another checkout.

    git worktree add ../before COMMIT
    python -m benchmarks.versions ../before

Each version runs in processes of its own, with one thread each, and the versions take turns.
"""

import contextlib
import itertools
import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks import mixed_precision, networks, overheads, whole_step
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    ROOT,
    argument_parser,
    interleave,
    print_table,
    save,
    say,
)

Timing = Callable[[], float]
"""Trains for a short while, and returns the mean seconds of a step."""

# Otherwise page faults, which depend on where the heap happens to end, hide a difference of 3%.
_STEADY_HEAP = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**30)}


class _Clock(ts.Callback):
    def __init__(self) -> None:
        self.times: list[float] = []

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        self.times.append(time.perf_counter())


def epochs_of(trainer: ts.Trainer, data: Any) -> Timing:
    """Time an epoch's steps after its first, which leaves out the set-up of a call to `train`."""

    def seconds() -> float:
        trainer.train(trainer.epoch + 1, data, callbacks=[clock := _Clock()])
        return (clock.times[-1] - clock.times[0]) / (len(clock.times) - 1)

    return seconds


def classifier(
    build: Callable[[], nn.Module],
    batch_size: int,
    batches: int,
    shape: tuple[int, ...] = (1, 28, 28),
    thor: bool = False,
    **options: Any,
) -> Timing:
    network, samples = build(), batch_size * batches
    data = TensorDataset(torch.randn(samples, *shape), torch.randint(10, (samples,)))
    optimizer = ts.THOR(network, 0.001) if thor else torch.optim.AdamW(network.parameters())
    options |= {"ema": True, "clip_grad": True, "device": "cpu"}
    trainer = ts.create_trainer(network, F.cross_entropy, optimizer, **options)
    return epochs_of(trainer, DataLoader(data, batch_size, shuffle=True))


def llama(
    sizes: dict[str, int],
    shape: tuple[int, int],
    batches: int,
    causal: bool = False,
    **options: Any,
) -> Timing:
    network, batch = mixed_precision.llama(sizes, shape)
    optimizer, loss = torch.optim.AdamW(network.parameters()), ts.CausalLM() if causal else None
    trainer = ts.create_trainer(network, loss, optimizer, device="cpu", **options)
    return epochs_of(trainer, [batch] * batches)


def contrastive(objective: str) -> Timing:
    step = whole_step.stepper("CNN", objective)
    return lambda: whole_step.milliseconds(step, 1) / 1000


def update_alone() -> Timing:
    network = overheads.FreeResNet50()
    step = overheads.update_by_truestep(network)
    return lambda: network.time_steps(step, 8) / 1000


def in_half(level: str, dtype: str = "bfloat16", casting: str = "auto") -> dict[str, str]:
    return {"amp_level": level, "amp_dtype": dtype, "amp_casting": casting}


_mlp = partial(classifier, networks.mlp, 64, 100)
_cnn = partial(classifier, networks.cnn, 128, 4)
_deep = partial(classifier, networks.deep, 32, 20)
_narrow_llama = partial(llama, mixed_precision.HOST_BOUND, (1, 4), 10)
_wordy_llama = partial(llama, mixed_precision.LARGE_VOCABULARY, (4, 64), 3)

CASES: dict[int, dict[str, Callable[[], Timing]]] = {
    1: {
        "MLP": _mlp,
        "CNN": _cnn,
        "Narrow blocks": _deep,
        "ResNet-18": partial(classifier, networks.resnet18, 64, 2, (3, 32, 32)),
        "Transformer": partial(classifier, networks.Transformer, 32, 3),
        "ResNet-50's update alone": update_alone,
        "CNN, O1": partial(_cnn, **in_half("O1", "float16")),
        "CNN, O2": partial(_cnn, **in_half("O2")),
        **{
            f"Narrow Llama, {level}, {casting}": partial(
                _narrow_llama, **in_half(level, casting=casting)
            )
            for casting, level in itertools.product(("native", "rules"), ("O1", "O2"))
        },
        "Llama of 49,152 words": _wordy_llama,
        "The same with CausalLM": partial(_wordy_llama, causal=True),
        "WholeStep": partial(contrastive, "whole step"),
        "Accumulation": partial(contrastive, "accumulation"),
        "THOR": partial(classifier, networks.strided_cnn, 256, 10, thor=True),
    },
    2: {
        "Two ranks, MLP": _mlp,
        "Two ranks, CNN": _cnn,
        "Two ranks, narrow blocks": _deep,
        "Two ranks, sharded Llama, O1": partial(_wordy_llama, strategy="sharded", **in_half("O1")),
    },
}
"""By the number of ranks, and then by name, functions that set a step up."""


def serve(ranks: int, rank: int, meeting: str) -> None:
    """For each name on standard input, print the milliseconds of a step of that case."""
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    if ranks > 1:
        dist.init_process_group("gloo", f"file://{meeting}", rank=rank, world_size=ranks)
    for name, lines in itertools.groupby(map(str.strip, sys.stdin)):
        torch.manual_seed(0)
        seconds = CASES[ranks][name]()
        for _ in range(2):
            seconds()
        for _ in lines:
            print(1000 * seconds(), flush=True)


@contextlib.contextmanager
def timer(checkout: Path, ranks: int) -> Iterator[Callable[[str], float]]:
    """Start the ranks of one version, and yield a function that times a case on them."""
    settings = ONE_THREAD_ON_LOOPBACK | _STEADY_HEAP | {"PYTHONPATH": str(checkout / "src")}
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        processes = []
        for rank in range(ranks):
            call = f"serve({ranks}, {rank}, {folder + '/meeting'!r})"
            command = [sys.executable, "-c", f"from benchmarks.versions import serve; {call}"]
            process = subprocess.Popen(command, cwd=ROOT, env=os.environ | settings, **pipes)
            processes.append(stack.enter_context(process))

        def milliseconds(name: str) -> float:
            for process in processes:
                print(name, file=process.stdin, flush=True)
            return max(float(process.stdout.readline()) for process in processes)

        yield milliseconds


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("other", type=Path, help="the other checkout")
    parser.add_argument("--repeats", type=int, default=21)
    parser.add_argument("--only", default="", help="only the cases with this in their names")
    options, results = parser.parse_args(arguments), {}
    if not (options.other / "src" / "truestep").is_dir():
        parser.error(f"{options.other} is not a checkout of truestep.")
    for ranks, cases in CASES.items():
        with timer(options.other.resolve(), ranks) as other, timer(ROOT, ranks) as this:
            for name in (name for name in cases if options.only in name):
                trials = {"other": partial(other, name), "this": partial(this, name)}
                times = interleave(trials, options.repeats)
                pairs = zip(times["this"].values, times["other"].values, strict=True)
                ratio = round(statistics.median(this / other for this, other in pairs), 3)
                results[name] = {**times, "ratio": ratio}
                say(f"{name}: {ratio}")
    rows = [(name, r["other"], r["this"], f"{r['ratio']:.2f}") for name, r in results.items()]
    print_table(["ms a step", "The other checkout", "This checkout", "Median ratio"], rows)
    save(options.out, "versions", results, whole=not options.only)


if __name__ == "__main__":
    main()
