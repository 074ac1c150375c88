"""Small jobs for the planner, and the memory that PyTorch allocates when they really train."""

import ctypes
import functools
import gc
import itertools
from pathlib import Path

import torch
from torch import nn
from torch.profiler import ProfilerActivity, profile

import truestep as ts
from benchmarks.measuring import memory_mb
from support import language_models


class Block(nn.Module):
    def __init__(self, width, growth):
        super().__init__()
        self.norm, self.up = nn.LayerNorm(width), nn.Linear(width, growth * width)
        self.down = nn.Linear(growth * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


def mlp(samples=512, width=64, depth=4, growth=4):
    network = nn.Sequential(*(Block(width, growth) for _ in range(depth)))
    return network, nn.MSELoss(), (torch.ones(samples, width), torch.ones(samples, width))


def pictures(samples=32, width=16):
    """A CPU's convolutions pad their copies of the operands to as many as 16 channels."""
    blocks = (
        nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.BatchNorm2d(width), nn.GELU())
        for _ in range(6)
    )
    network = nn.Sequential(*blocks, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 10))
    batch = torch.ones(samples, width, 16, 16), torch.zeros(samples, dtype=torch.long)
    return network, nn.CrossEntropyLoss(), batch


def tokens(samples=4):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
    network = language_models.model(vocab_size=500, tie_word_embeddings=True, **sizes)
    return network, ts.CausalLM(), language_models.tokens([64] * samples, 64)


def train(job, estimate):
    layout, (network, loss, batch) = estimate.layout, job(estimate.batch_size)
    optimizer = torch.optim.AdamW(network.parameters())
    options = estimate.options | {"keep_freed_memory": False}  # `resident_peak` calls `mallopt`.
    trainer = ts.create_trainer(network, loss, optimizer, strategy=estimate.strategy, **options)
    trainer.train(1, [batch] * (2 * layout.passes * layout.division.data_ranks))


def allocated_peak(job, estimate):
    """The most bytes of tensors at any time, from the network's building through two steps."""
    gc.collect()  # Or an earlier trainer might be freed during the count.
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        train(job, estimate)
    events = [e for e in recorded.profiler.kineto_results.events() if e.name() == "[memory]"]
    events.sort(key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events))


def resident_peak(job, estimate):
    """The same by the process's memory, since the profiler misses what gloo's threads free."""
    train(functools.partial(job, width=8), estimate)  # A first use loads code.
    gc.collect()
    libc, mmap_threshold = ctypes.CDLL("libc.so.6"), -3
    libc.mallopt(mmap_threshold, 2**16)
    libc.malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = memory_mb(peak=False)
    train(job, estimate)
    return (memory_mb() - before) * 1e6


def under_each_strategy():
    job = functools.partial(mlp, width=500, depth=2)  # `Sharded` gathers these block by block.
    plan = ts.plan_parallelism(*job(128), ranks=2, memory_bytes=1e12)
    simplest = [e for e in plan.weighed if e.batch_size == 128 and not e.layout.recomputes]
    assert len(simplest) == 3
    return [(each.bytes_per_rank, resident_peak(job, each)) for each in simplest]
