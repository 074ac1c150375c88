"""Repeating measurements fairly, and writing them down."""

import argparse
import contextlib
import gc
import importlib.metadata
import json
import multiprocessing
import os
import platform
import statistics
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

import truestep

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "benchmarks" / "results"
ONE_THREAD_ON_LOOPBACK = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_PACKAGES = ("torch", "lightning", "accelerate", "transformers", "torchdata", "trl")


@dataclass(frozen=True)
class Measured:
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def quartiles(self) -> tuple[float, float]:
        if len(self.values) < 2:
            return self.median, self.median
        low, _, high = statistics.quantiles(self.values, method="inclusive")
        return low, high

    def __str__(self) -> str:
        """The median, and half the distance between the quartiles."""
        low, high = self.quartiles
        digits = 2 if self.median < 10 else 1 if self.median < 100 else 0
        return f"{self.median:,.{digits}f} ± {(high - low) / 2:.{digits}f}"


def interleave(trials: Mapping[str, Callable[[], float]], repeats: int) -> dict[str, Measured]:
    """Run the trials in turn, each round starting one later, so that drift falls on all alike."""
    names = list(trials)
    values: dict[str, list[float]] = {name: [] for name in names}
    for turn in range(repeats):
        first = turn % len(names)
        for name in names[first:] + names[:first]:
            gc.collect()
            values[name].append(trials[name]())
    return {name: Measured(values[name]) for name in names}


def argument_parser(doc: str | None, repeats: int | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=doc, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for the JSON")
    if repeats is not None:
        parser.add_argument("--repeats", type=int, default=repeats)
        parser.add_argument(
            "--scale", type=float, default=1.0, help="times the steps or sizes; 0.01 to try it out"
        )
    return parser


def scaled(count: int, scale: float, least: int = 1) -> int:
    return max(round(count * scale), least)


def say(progress: str) -> None:
    print(progress, file=sys.stderr, flush=True)


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (headings, ["---"] * len(headings), *rows):
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def print_results(heading: str, rows: dict[str, dict[str, Any]]) -> None:
    columns = next(iter(rows.values()))
    print_table([heading, *columns], [(name, *row.values()) for name, row in rows.items()])


def save(
    folder: Path, name: str, results: Mapping[str, Any], *, whole: bool, device: str = "cpu"
) -> None:
    """Write the results beside what they were measured on, and print the latter.

    A run that is not `whole` gets a file of its own, so that it never replaces the published one.
    """
    machine = {
        "processor": _processor(),
        "cores": os.cpu_count(),
        "threads": torch.get_num_threads(),
        "gpu": torch.cuda.get_device_name() if device == "cuda" else None,
        "python": platform.python_version(),
    }
    installed = {package.name.lower() for package in importlib.metadata.distributions()}
    machine |= {name: importlib.metadata.version(name) for name in _PACKAGES if name in installed}
    machine["truestep"] = truestep.__version__  # An editable install's metadata may be older.
    print(", ".join(f"{key} {value}" for key, value in machine.items() if value))
    path = folder / (f"{name}.json" if whole else f"{name}-partial.json")
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps({"machine": machine, **results}, indent=1, default=_plain)
    path.write_text(text + "\n", encoding="utf-8")
    say(f"Wrote {path}")


def _plain(measured: Measured) -> dict[str, Any]:
    return {"median": round(measured.median, 4), "all": [round(x, 4) for x in measured.values]}


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    lines = listing.read_text().splitlines() if listing.exists() else []
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    name = names[0] if names else platform.machine()
    return f"{name} ({torch.backends.cpu.get_cpu_capability()})"


def in_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a measurement of memory, which must not inherit an earlier one's peak."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def _load_code() -> None:
    """Import what a first step would, so that all processes do that at the same time."""
    torch.optim.AdamW([torch.zeros(1)])


@contextlib.contextmanager
def processes(names: Iterable[str]) -> Iterator[dict[str, Callable[..., Any]]]:
    """Yield for each name a function that makes a call in a process which only that name uses."""

    def call(pool: ProcessPoolExecutor, *function_and_arguments: Any) -> Any:
        return pool.submit(*function_and_arguments).result()

    with contextlib.ExitStack() as stack:
        new_pool = partial(ProcessPoolExecutor, 1, multiprocessing.get_context("spawn"))
        pools = {name: stack.enter_context(new_pool()) for name in names}
        wait([pool.submit(_load_code) for pool in pools.values()])
        yield {name: partial(call, pool) for name, pool in pools.items()}


def memory_mb(peak: bool = True) -> float:
    """This process's resident memory, at its highest so far or now. Linux only."""
    status = Path("/proc/self/status").read_text().split()
    return int(status[status.index("VmHWM:" if peak else "VmRSS:") + 1]) * 1024 / 1e6


def tensors_mb(state: Any) -> float:
    """The size of the tensors in a nested state. Of a sharded tensor, this rank's part counts."""
    tensors = [leaf for leaf in tree_leaves(state) if isinstance(leaf, torch.Tensor)]
    parts = [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
    return sum({part.data_ptr(): part.nbytes for part in parts}.values()) / 1e6
