"""What costs might grow with: each case at a size, and at ten times that size."""

import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, RandomSampler, TensorDataset

import truestep as ts
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    Measured,
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
)

Trial = Callable[[], float]

SAMPLES = TensorDataset(torch.arange(384.0).sin().view(48, 8), torch.arange(48) % 3)
LOADER = DataLoader(SAMPLES, 8, shuffle=True)


def mlp(classes: int = 3) -> nn.Module:
    return nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, classes))


def trainer_for(network: nn.Module, **options: Any) -> ts.Trainer:
    optimizer = torch.optim.AdamW(network.parameters())
    return ts.create_trainer(network, nn.CrossEntropyLoss(), optimizer, device="cpu", **options)


def milliseconds(work: Callable[[], object], count: int = 1) -> float:
    began = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - began) / count


def step_beside_a_buffer(megabytes: int, folder: Path) -> Trial:
    network = mlp()
    network.register_buffer("table", torch.ones(megabytes * 250_000))
    trainer, batches = trainer_for(network, ema=True), [SAMPLES[:8]] * 200
    trainer.train(1, batches)
    return partial(milliseconds, lambda: trainer.train(trainer.epoch + 1, batches), len(batches))


class _Large(Dataset):
    def __len__(self) -> int:
        return 10**7

    def __getitem__(self, index: int) -> Any:
        return SAMPLES[index % len(SAMPLES)]


def _first_step_with_replacement(samples: int) -> None:
    sampler = RandomSampler(_Large(), replacement=True, num_samples=samples)
    trainer_for(mlp()).train(1, DataLoader(_Large(), 8, sampler=sampler), max_steps=1)


def _score_miou(classes: int) -> None:
    trainer_for(mlp(classes), metrics={"miou"}).eval(LOADER)


def _rise_in_memory(work: Callable[[int], None], size: int) -> float:
    work(3)  # A first use imports modules.
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = memory_mb()
    work(size)
    return memory_mb() - before


def time_of(work: Callable[[int], None], size: int, folder: Path) -> Trial:
    return partial(milliseconds, partial(work, size))


def epoch_with_its_save(epochs: int, folder: Path) -> Trial:
    """The history of that many epochs is one summary, repeated."""
    trainer, saving = trainer_for(mlp()), ts.Checkpoint(folder)
    trainer.train(1, LOADER, eval_data=LOADER)
    state = trainer.state_dict()
    state["progress"] |= {"history": state["progress"]["history"] * epochs, "epoch": epochs}
    trainer.load_state_dict(state)
    ends: list[float] = []

    class Clock(ts.Callback):
        def on_epoch_end(self, trainer: ts.Trainer, summary: dict[str, Any]) -> None:
            ends.append(time.perf_counter())

    def trial() -> float:
        trainer.train(trainer.epoch + 12, LOADER, eval_data=LOADER, callbacks=[saving, Clock()])
        return 1000 * (ends[-1] - ends[-11]) / 10

    return trial


def resume(tensors: int, folder: Path) -> Trial:
    def once() -> float:
        layers = (nn.Linear(8, 8) for _ in range(tensors // 2))
        trainer, saving = trainer_for(nn.Sequential(*layers)), ts.Checkpoint(folder)
        return milliseconds(lambda: trainer.train(1, [SAMPLES[:8]], callbacks=[saving]))

    once()
    # Trials of equal length, so that a machine's short bursts of speed favour neither size.
    return lambda: statistics.mean(once() for _ in range(max(5000 // max(tensors, 500), 1)))


def two_steps_of(epochs: int) -> None:
    trainer_for(mlp()).train(epochs, LOADER, max_steps=2)


def epoch_beside_a_sparse_buffer(entries: int) -> None:
    network, diagonal = mlp(), torch.arange(entries).expand(2, -1)
    matrix = torch.sparse_coo_tensor(diagonal, torch.ones(entries), check_invariants=False)
    network.register_buffer("adjacency", matrix)
    with tempfile.TemporaryDirectory() as folder:
        trainer_for(network).train(1, LOADER, callbacks=[ts.Checkpoint(folder)])


def first_step_of_a_loss(terms: int) -> None:
    """None of the terms declares its count, and the step has two batches."""

    def compute(network: nn.Module, batch: Any) -> dict[str, torch.Tensor]:
        scores = network(batch[0])
        return {f"term {n}": (scores - n).square().mean() for n in range(terms)}

    network = mlp()
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = ts.create_trainer(network, ts.Objective(compute), optimizer, device="cpu")
    trainer.step(SAMPLES[:8], SAMPLES[8:12])


TIMES: dict[str, tuple[Callable[[int, Path], Trial], int]] = {
    "A step beside a constant buffer of N MB, ms": (step_beside_a_buffer, 20),
    "The first step of N samples with replacement, ms": (
        partial(time_of, _first_step_with_replacement),
        2_000_000,
    ),
    "An epoch with its save, after N epochs, ms": (epoch_with_its_save, 1_000),
    "Resuming N parameter tensors, ms": (resume, 500),
    "The first step of a loss of N terms, ms": (partial(time_of, first_step_of_a_loss), 100),
    "Two steps of `epochs=N`, ms": (partial(time_of, two_steps_of), 10**8),
    "`miou` over N classes, ms": (partial(time_of, _score_miou), 2_000),
    "An epoch and a save beside a sparse buffer of N entries, ms": (
        partial(time_of, epoch_beside_a_sparse_buffer),
        100_000,
    ),
}

MEMORIES = {
    "The first step of N samples with replacement, MB": (_first_step_with_replacement, 2_000_000),
    "`miou` over N classes, MB": (_score_miou, 2_000),
}


def _train_again_and_again(rank: int, folder: str, calls: int, counts: Any) -> None:
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=2)
    trainer, process = trainer_for(mlp()), psutil.Process()
    for call in range(1, 10 * calls + 1):
        trainer.train(call, LOADER, callbacks=[ts.Checkpoint(f"{folder}/run")])
        if rank == 0 and call in (calls, 10 * calls):
            counts.put((process.num_fds(), process.num_threads()))
    dist.destroy_process_group()


def handles_and_threads(calls: int) -> Iterator[tuple[str, int, int, int]]:
    os.environ.update(ONE_THREAD_ON_LOOPBACK)
    counts = torch.multiprocessing.get_context("spawn").SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(_train_again_and_again, (folder, calls, counts), nprocs=2)
    for kind, few, many in zip(("Handles", "Threads"), counts.get(), counts.get(), strict=True):
        yield f"{kind} after N calls of `train` on two ranks", calls, few, many


def _ratio(large: Any, small: Any) -> str:
    large, small = (each.median if isinstance(each, Measured) else each for each in (large, small))
    return f"{large / small:.2f}" if small else "-"


def main(arguments: list[str] | None = None) -> None:
    options = argument_parser(__doc__, repeats=9).parse_args(arguments)
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)  # Each resume finds its run finished.
    rows: list[tuple[str, int, Any, Any]] = []
    for title, (build, size) in TIMES.items():
        say(title)
        size = scaled(size, options.scale, least=3)
        sizes = [size, 10 * size, 0] if build is step_beside_a_buffer else [size, 10 * size]
        with tempfile.TemporaryDirectory() as folder:
            trials = {str(n): build(n, Path(folder, str(n))) for n in sizes}
            small, large, *none = interleave(trials, options.repeats).values()
        rows.append((title, size, small, large))
        rows += [(f"The same without it, and with {10 * size} MB", 0, ms, large) for ms in none]
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "4096"  # Or glibc would use freed memory again.
    for title, (work, size) in MEMORIES.items():
        size = scaled(size, options.scale, least=3)
        rises = (round(in_new_process(_rise_in_memory, work, n), 1) for n in (size, 10 * size))
        rows.append((title, size, *rises))
    rows += handles_and_threads(3)

    table = [(what, f"{n:,}", small, large, _ratio(large, small)) for what, n, small, large in rows]
    print_table(["Case", "N", "At N", "At 10 N", "Ratio"], table)
    results = {what: {"n": n, "at_n": small, "at_10_n": large} for what, n, small, large in rows}
    save(options.out, "growth", results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
