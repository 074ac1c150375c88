"""`sink=True` on a CPU, beside eager trainers and a loop that is compiled by hand.

Each contender has a process of its own, for the allocator's sake. Inductor's cache starts empty.
"""

import functools
import os
import tempfile
import time
from collections.abc import Callable
from typing import Any

import torch

from benchmarks import loops
from benchmarks.allocator import OURS, TUNED, tuned_with_allocator
from benchmarks.job import Job
from benchmarks.measuring import (
    argument_parser,
    in_new_process,
    interleave,
    print_results,
    processes,
    save,
    say,
    scaled,
)
from benchmarks.race import CONTENDERS as OTHERS
from benchmarks.race import Race, check_agreement
from benchmarks.workloads import WORKLOADS, Images

SINK, LIGHTNING = "truestep, `sink=True`", "Lightning"
CONTENDERS: dict[str, Callable[[Job], Any]] = {
    SINK: functools.partial(loops.truestep, sink=True, keep_freed_memory=True),
    OURS: functools.partial(loops.truestep, keep_freed_memory=True),
    LIGHTNING: OTHERS["lightning"].train,
    TUNED: OTHERS["tuned"].train,
    "Hand-tuned loop, with the same `mallopt`": tuned_with_allocator,
    "Hand-tuned loop, with `torch.compile`": OTHERS["hand-compiled"].train,
}
WARM_UP_STEPS = 8


@functools.cache
def race_on(workload: str) -> Race:
    return Race(WORKLOADS[workload], Images.load(), torch.device("cpu"))


def start(contender: str, workload: str) -> tuple[float, float | None]:
    """Return the seconds that a first few steps take, and the loss of the weights after them."""
    job = race_on(workload).jobs(1, WARM_UP_STEPS - 1, shuffle=False)()
    job.lr /= 100  # At the usual rate, these steps would magnify a deep network's rounding.
    began = time.perf_counter()
    weights = CONTENDERS[contender](job)
    return time.perf_counter() - began, weights and job.loss_of(weights)


def ms_per_step(contender: str, workload: str, scale: float) -> float:
    steps = scaled(2 * WORKLOADS[workload].steps, scale)
    CONTENDERS[contender](job := race_on(workload).jobs(WARM_UP_STEPS, steps)())
    return job.ms_per_step


def measure(workload: str, repeats: int, scale: float) -> dict[str, Any]:
    with processes(CONTENDERS) as calls:
        starts = {name: call(start, name, workload) for name, call in calls.items()}
        losses = {name: loss for name, (_, loss) in starts.items() if loss is not None}
        check_agreement({workload: losses}, "cpu")
        trials = {
            name: functools.partial(call, ms_per_step, name, workload, scale)
            for name, call in calls.items()
        }
        times = interleave(trials, repeats)
    rows = {
        name: {
            "ms a step": times[name],
            "The sink's speed over it": round(times[name].median / times[SINK].median, 2),
            f"Seconds for the first {WARM_UP_STEPS} steps": round(starts[name][0], 1),
        }
        for name in CONTENDERS
    }
    print_results(f"{WORKLOADS[workload].title}, batch {WORKLOADS[workload].batch_size}", rows)
    restart, _ = in_new_process(start, SINK, workload)
    print(f"With the cache filled, a new process takes {restart:.1f} s for the sink's first steps.")
    return {"contenders": rows, "losses": losses, "seconds_to_restart": round(restart, 1)}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=7)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS)
    options = parser.parse_args(arguments)
    results = {}
    with tempfile.TemporaryDirectory() as os.environ["TORCHINDUCTOR_CACHE_DIR"]:
        for workload in options.workloads or ("mlp", "deep"):
            say(WORKLOADS[workload].title)
            results[workload] = measure(workload, options.repeats, options.scale)
    save(options.out, "sink", results, whole=options.scale >= 1 and not options.workloads)


if __name__ == "__main__":
    main()
