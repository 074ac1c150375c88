"""What `ts.WholeStep` costs beside plain accumulation, on a contrastive loss over 8 batches."""

import os
import time
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import truestep as ts
from benchmarks import networks
from benchmarks.measuring import (
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    scaled,
)

BATCHES = 8
ENCODERS = {"CNN": (networks.cnn, 64), "Transformer": (networks.Transformer, 32)}
"""Each with the pairs of pictures in a batch."""


def encode(network: nn.Module, batch: tuple[Tensor, Tensor]) -> tuple[Tensor, ...]:
    return F.normalize(network(torch.cat(batch))).chunk(2)


def info_nce(network: nn.Module, first: Tensor, second: Tensor) -> Tensor:
    return F.cross_entropy(first @ second.T / 0.1, torch.arange(len(first)))


def in_each_batch(network: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    return info_nce(network, *encode(network, batch))


OBJECTIVES = {
    "whole step": ts.WholeStep(encode, info_nce),
    "accumulation": ts.Objective(in_each_batch, count="samples"),
}


def stepper(encoder: str, objective: str, joined: bool = False) -> Callable[[], object]:
    """`joined` makes one batch of the step's pictures."""
    torch.manual_seed(0)
    build, pairs = ENCODERS[encoder]
    network, pictures = build(), torch.randn(2, BATCHES * pairs, 1, 28, 28)
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = ts.create_trainer(network, OBJECTIVES[objective], optimizer, device="cpu")
    return partial(trainer.step, *map(tuple, pictures.chunk(1 if joined else BATCHES, 1)))


def milliseconds(step: Callable[[], object], steps: int) -> float:
    began = time.perf_counter()
    for _ in range(steps):
        step()
    return 1000 * (time.perf_counter() - began) / steps


def rise_in_memory(encoder: str, objective: str, joined: bool = False) -> float:
    step, before = stepper(encoder, objective, joined), memory_mb(peak=False)
    milliseconds(step, 2)
    return memory_mb() - before


def main(arguments: list[str] | None = None) -> None:
    options = argument_parser(__doc__, repeats=9).parse_args(arguments)
    # For the processes that measure memory. Left to itself, glibc keeps a varying share of what was
    # freed, which moves either side's peak by a third from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    results = {}
    for encoder in ENCODERS:
        steps = {name: stepper(encoder, name) for name in OBJECTIVES}
        for step in steps.values():
            step()
        count = scaled(1, options.scale)
        trials = {name: partial(milliseconds, step, count) for name, step in steps.items()}
        whole, plain = interleave(trials, options.repeats).values()
        rises = [in_new_process(rise_in_memory, encoder, name) for name in OBJECTIVES]
        results[encoder] = {
            "ms, whole step": whole,
            "ms, accumulation": plain,
            "time ratio": round(whole.median / plain.median, 2),
            "MB, whole step": round(rises[0]),
            "MB, accumulation": round(rises[1]),
            "memory ratio": round(rises[0] / rises[1], 2),
            "MB, one large batch": round(
                in_new_process(rise_in_memory, encoder, "accumulation", True)
            ),
        }
    headings = ["Encoder", *results["CNN"]]
    print_table(headings, [(name, *row.values()) for name, row in results.items()])
    save(options.out, "whole_step", results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
