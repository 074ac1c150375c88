"""What truestep costs on a CPU beside the step: the update, half precision, memory and imports."""

import dataclasses
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks import loops, networks
from benchmarks.job import CLIP_NORM, Job
from benchmarks.measuring import (
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
)
from benchmarks.race import CONTENDERS, Contender, Race
from benchmarks.workloads import WORKLOADS, Images

CPU = torch.device("cpu")
LOSS_SCALE = 1024.0

Rows = list[tuple[str, object, object, float]]
"""What was compared, its two figures, and the first over the second."""


class _HandOver(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return torch.zeros(1, 10)

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # Autograd adopts a fresh alias as `.grad`, where it would copy the tensor itself.
        return None, *(gradient.detach() for gradient in context.gradients)


class FreeResNet50(nn.Module):
    """ResNet-50's tensors, with passes that only hand over gradients made beforehand."""

    def __init__(self) -> None:
        super().__init__()
        self.resnet = networks.resnet50()
        self.leaves = list(self.resnet.parameters())
        self.made = [LOSS_SCALE * 1e-3 * torch.randn_like(leaf) for leaf in self.leaves]
        self.gradients = [gradient.clone() for gradient in self.made]

    def forward(self, _: Tensor) -> Tensor:
        return _HandOver.apply(self.gradients, *self.leaves)

    def time_steps(self, step: Callable[[], object], count: int) -> float:
        seconds = 0.0
        for _ in range(count):
            # Unscaling and clipping change the gradients in place.
            torch._foreach_copy_(self.gradients, self.made)
            began = time.perf_counter()
            step()
            seconds += time.perf_counter() - began
        return 1000 * seconds / count


_NO_BATCH = torch.zeros(1, 1), torch.zeros(1, dtype=torch.long)


def update_by_truestep(network: FreeResNet50) -> Callable[[], None]:
    trainer = loops.truestep_trainer(
        network,
        torch.optim.AdamW(network.parameters()),
        device=CPU,
        loss_scale_type="dynamic",
        loss_scale=LOSS_SCALE,
        channels_last=False,
    )

    def step() -> None:
        if trainer.step(_NO_BATCH).skipped:
            raise RuntimeError("A step was skipped, so its time is not an update's.")

    return step


def update(repeats: int, scale: float) -> Rows:
    """Unscale, clip, AdamW and EMA."""
    batch, ours, theirs = _NO_BATCH, FreeResNet50(), FreeResNet50()
    our_step = update_by_truestep(ours)
    optimizer = torch.optim.AdamW(theirs.parameters(), fused=True)
    scaler = torch.amp.GradScaler("cpu", init_scale=LOSS_SCALE)
    average = loops.TunedAverage(theirs.resnet)

    def chain_of_fused_calls() -> None:
        scaler.scale(nn.functional.cross_entropy(theirs(batch[0]), batch[1])).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(theirs.leaves, CLIP_NORM, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        average.update_parameters(theirs.resnet)

    steps = {"ours": (ours, our_step), "chain": (theirs, chain_of_fused_calls)}
    for network, step in steps.values():
        network.time_steps(step, 2)
    count = scaled(15, scale)
    times = interleave(
        {name: partial(network.time_steps, step, count) for name, (network, step) in steps.items()},
        repeats,
    )
    title = "ResNet-50's update alone, ms: PyTorch's fused calls, truestep"
    return [(title, times["chain"], times["ours"], times["chain"].median / times["ours"].median)]


def half_precision(repeats: int, scale: float) -> Rows:
    levels = [("O2", "float16"), ("O2", "bfloat16"), ("O1", "float16")]
    contenders = {"O0": CONTENDERS["truestep"]}
    for level, dtype in levels:
        name = f"{level} in {dtype}"
        contenders[name] = Contender(
            name, partial(loops.truestep, amp_level=level, amp_dtype=dtype)
        )
    times = Race(WORKLOADS["cnn"], Images.load(), CPU).times(contenders, repeats, scale)
    fp32 = times.pop("O0")
    return [
        (f"CNN step, ms: {name}, O0", half, fp32, half.median / fp32.median)
        for name, half in times.items()
    ]


def _random_images(samples: int, image_size: int = 28) -> TensorDataset:
    shape = samples, 1 if image_size == 28 else 3, image_size, image_size
    return TensorDataset(torch.randn(shape), torch.randint(10, (samples,)))


def _peak_of_training(name: str, is_ours: bool, steps: int) -> float:
    workload = WORKLOADS[name]
    dataset = _random_images((1 + steps) * workload.batch_size, workload.image_size)
    train = partial(loops.truestep, keep_freed_memory=True) if is_ours else loops.by_hand
    train(Job(workload, dataset, CPU, 1, steps))
    return memory_mb()


def _peaks_of_long_run(steps: int) -> list[float]:
    peaks = []

    class Peaks(ts.Callback):
        def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
            if result.step in (steps // 10, steps):
                peaks.append(memory_mb())

    network = networks.deep(blocks=2, width=16)
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = loops.truestep_trainer(network, optimizer, device=CPU, keep_freed_memory=True)
    loader = DataLoader(_random_images(4000), batch_size=8, shuffle=True)
    with tempfile.TemporaryDirectory() as folder:
        log = ts.JsonLinesLog(Path(folder, "metrics.jsonl"))
        trainer.train(None, loader, max_steps=steps, callbacks=[log, Peaks()])
    return peaks


def memory(repeats: int, scale: float) -> Rows:
    rows: Rows = []
    for name in ("cnn", "resnet18"):
        ours, plain = (
            in_new_process(_peak_of_training, name, is_ours, scaled(8, scale))
            for is_ours in (True, False)
        )
        title = f"{WORKLOADS[name].title}, the process's peak MB: truestep, plain loop"
        rows.append((title, round(ours), round(plain), ours / plain))
    steps = scaled(20_000, scale, least=10)
    early, late = in_new_process(_peaks_of_long_run, steps)
    title = f"The process's peak MB, with a log: after {steps:,} steps, after {steps // 10:,}"
    return [*rows, (title, round(late, 1), round(early, 1), late / early)]


def growth(repeats: int, scale: float) -> Rows:
    """Overhead is truestep's time less that of the forward and backward passes alone."""
    images = Images.load()

    def of_an_epoch(new_job: Callable[[], Job]) -> float:
        began = time.perf_counter()
        loops.truestep(new_job())
        whole = 1000 * (time.perf_counter() - began)
        loops.forward_and_backward(job := new_job())
        return whole - job.ms_per_step * (job.warmup_steps + job.steps)

    def of_a_step(new_job: Callable[[], Job]) -> float:
        loops.truestep(whole := new_job())
        loops.forward_and_backward(passes := new_job())
        return whole.ms_per_step - passes.ms_per_step

    def compare(title: str, trials: dict[str, Callable[[], float]]) -> Rows:
        for trial in trials.values():
            trial()
        more, fewer = interleave(trials, repeats).values()
        return [(f"{title}: {', '.join(trials)}", more, fewer, more.median / fewer.median)]

    mlp, steps = Race(WORKLOADS["mlp"], images, CPU), scaled(80, scale, least=2)
    by_samples = {
        f"{count * mlp.workload.batch_size:,} samples": partial(of_an_epoch, mlp.jobs(1, count - 1))
        for count in (10 * steps, steps)
    }
    by_tensors = {}
    for blocks in (100, 10):
        workload = dataclasses.replace(WORKLOADS["deep"], build=partial(networks.deep, blocks))
        new_job = Race(workload, images, CPU).jobs(3, scaled(1500 // blocks, scale))
        by_tensors[f"{4 * blocks + 2} tensors"] = partial(of_a_step, new_job)
    return [
        *compare("Overhead of an MLP's epoch with its set-up, ms", by_samples),
        *compare("Overhead of a step of narrow blocks, ms", by_tensors),
    ]


def imports(repeats: int, scale: float) -> Rows:
    def trial(statement: str) -> float:
        clock = "time.perf_counter()"
        script = f"import time, torch; began = {clock}; {statement}; print({clock} - began)"
        return float(subprocess.check_output([sys.executable, "-c", script]))

    statements = ("from truestep import create_trainer", "from lightning import Trainer")
    trials = {statement: partial(trial, statement) for statement in statements}
    ours, theirs = interleave(trials, min(repeats, 3)).values()
    title = "Import beyond torch, s: truestep, Lightning"
    return [(title, ours, theirs, ours.median / theirs.median)]


PARTS = {part.__name__: part for part in (update, half_precision, memory, growth, imports)}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--parts", nargs="+", choices=PARTS)
    options = parser.parse_args(arguments)
    rows: Rows = []
    for name in options.parts or PARTS:
        say(name)
        rows += PARTS[name](options.repeats, options.scale)
    print_table(
        ["Measure: A, B", "A", "B", "A / B"], [(*row, f"{ratio:.2f}") for *row, ratio in rows]
    )
    results = {title: {"a": a, "b": b, "ratio": round(ratio, 3)} for title, a, b, ratio in rows}
    save(options.out, "overheads", results, whole=not options.parts and options.scale >= 1)


if __name__ == "__main__":
    main()
