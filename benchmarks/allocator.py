"""What `keep_freed_memory` gains on a CPU, what it costs in memory, and what it leaves behind.

The allocator belongs to a process, and its page faults differ from one process to the next. So each
trial has a new one.
"""

import time
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from benchmarks import loops, networks
from benchmarks.job import Job
from benchmarks.measuring import (
    Measured,
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_results,
    processes,
    save,
    say,
    scaled,
)
from benchmarks.workloads import WORKLOADS, Workload
from truestep.devices.allocator import freed_memory_kept


class Llama(nn.Module):
    """A Hugging Face Llama that returns only its logits."""

    def __init__(self, words: int, width: int, layers: int) -> None:
        import transformers

        super().__init__()
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_hidden_layers": layers}
        config = transformers.LlamaConfig(vocab_size=words, num_attention_heads=4, **sizes)
        self.model = transformers.LlamaForCausalLM(config)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def language_model(title: str, words: int, width: int, layers: int, context: int) -> Workload:
    return Workload(title, partial(Llama, words, width, layers), 4, 4, 4, context=context)


FEWEST_WORDS = 8192
TIMED = {
    "cnn": WORKLOADS["cnn"],
    "resnet18": Workload(
        "ResNet-18 at 224", networks.resnet18, 16, 3, 3, convolutional=True, image_size=224
    ),
    "llama": language_model("Llama of width 256", FEWEST_WORDS, 256, 4, context=256),
}
WITH_LARGE_LOGITS = [
    language_model(f"Logits of {4 * context * words * 4 // 2**20} MiB", words, 64, 2, context)
    for words, context in ((65_536, 32), (49_152, 64), (49_152, 128), (49_152, 512))
]
"""Small models, whose memory is mostly logits. The first has the largest logits that are kept."""

ARRAY_MB = (1, 8, 64)


def tuned_with_allocator(job: Job) -> None:
    with torch.device("meta"):
        outline = job.workload.build()
    with freed_memory_kept(outline):
        loops.by_hand(job, tuned=True)


OURS, OFF, TUNED = "truestep", "truestep, `keep_freed_memory=False`", "Hand-tuned loop"
CONTENDERS: dict[str, Callable[[Job], Any]] = {
    OURS: partial(loops.truestep, keep_freed_memory=True),
    OFF: partial(loops.truestep, keep_freed_memory=False),
    TUNED: partial(loops.by_hand, tuned=True),
    "Hand-tuned loop, with the same `mallopt`": tuned_with_allocator,
}


def ms_per_step(contender: str, workload: Workload, scale: float) -> float:
    warmup, steps = scaled(workload.warmup_steps, scale), scaled(workload.steps, scale)
    samples = (warmup + steps) * workload.batch_size
    if workload.context:
        tokens = torch.randint(FEWEST_WORDS, (2, samples, workload.context))
        dataset = TensorDataset(*tokens)
    else:
        shape = 1 if workload.image_size == 28 else 3, workload.image_size, workload.image_size
        dataset = TensorDataset(torch.randn(samples, *shape), torch.randint(10, (samples,)))
    CONTENDERS[contender](job := Job(workload, dataset, torch.device("cpu"), warmup, steps))
    return job.ms_per_step


def time_and_peak(contender: str, workload: Workload, scale: float) -> tuple[float, float]:
    return ms_per_step(contender, workload, scale), memory_mb()


def measure(
    contenders: Iterable[str], workload: Workload, repeats: int, scale: float
) -> tuple[dict[str, Measured], dict[str, Measured]]:
    """Return each contender's ms a step, and its processes' peak MB."""
    say(workload.title)
    peaks: dict[str, list[float]] = {name: [] for name in contenders}

    def trial(name: str) -> float:
        ms, peak = in_new_process(time_and_peak, name, workload, scale)
        peaks[name].append(peak)
        return ms

    times = interleave({name: partial(trial, name) for name in peaks}, repeats)
    return times, {name: Measured(values) for name, values in peaks.items()}


def steps(repeats: int, scale: float) -> dict[str, Any]:
    results = {}
    for key, workload in TIMED.items():
        times, peaks = measure(CONTENDERS, workload, repeats, scale)
        results[key] = {
            name: {
                "ms a step": times[name],
                "Speed over the hand-tuned loop": round(
                    times[TUNED].median / times[name].median, 2
                ),
                "Peak MB": peaks[name],
                "Memory over the hand-tuned loop's": round(
                    peaks[name].median / peaks[TUNED].median, 2
                ),
            }
            for name in CONTENDERS
        }
        print_results(f"{workload.title}, batch {workload.batch_size}", results[key])
    return results


def logits(repeats: int, scale: float) -> dict[str, Any]:
    results = {}
    for workload in WITH_LARGE_LOGITS:
        _, peaks = measure((OURS, OFF), workload, repeats, scale)
        ratio = round(peaks[OURS].median / peaks[OFF].median, 2)
        results[workload.title] = peaks | {"Ratio": ratio}
    print_results("A language model's peak MB", results)
    return results


def numpy_milliseconds(megabytes: int) -> float:
    values, rounds = np.ones(megabytes * 10**6 // 8), 2 * max(ARRAY_MB) // megabytes
    began = time.perf_counter()
    for _ in range(rounds):
        (np.abs(values - 1) + values * 2).sum()
    return 1000 * (time.perf_counter() - began) / rounds


def afterwards(repeats: int, scale: float) -> dict[str, Any]:
    after, fresh, results = "After `train`", "In a fresh process", {}
    with processes((after, fresh)) as calls:
        calls[after](ms_per_step, OURS, TIMED["cnn"], scale)
        for size in ARRAY_MB:
            trials = {name: partial(call, numpy_milliseconds, size) for name, call in calls.items()}
            times = interleave(trials, 3 * repeats)
            ratio = round(times[after].median / times[fresh].median, 2)
            results[f"Arrays of {size} MB"] = times | {"Ratio": ratio}
    print_results("NumPy code, ms", results)
    return results


PARTS = {"steps": steps, "logits": logits, "afterwards": afterwards}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    options = parser.parse_args(arguments)
    results = {name: PARTS[name](options.repeats, options.scale) for name in options.parts}
    whole = options.scale >= 1 and options.parts == list(PARTS)
    save(options.out, "allocator", results, whole=whole)


if __name__ == "__main__":
    main()
