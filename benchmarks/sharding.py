"""A Llama of 300M parameters from the meta device: each rank's memory, and a step's time."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM, LlamaConfig

import truestep as ts
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    Measured,
    argument_parser,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
)
from truestep import Checkpoint, create_trainer
from truestep.devices.base import Device

RANKS, WORDS, TOKENS = 4, 32_000, 128
O1 = {"amp_level": "O1", "amp_dtype": "bfloat16"}
# Memory that is freed goes back to the system, so that a peak is that of the tensors.
_RETURNS_MEMORY = {"MALLOC_MMAP_THRESHOLD_": "65536"}


def llama(scale: float) -> Any:
    config = LlamaConfig(
        vocab_size=scaled(WORDS, scale, 100),
        hidden_size=1024,
        intermediate_size=2816,
        num_hidden_layers=scaled(18, scale, 2),
        num_attention_heads=16,
        use_cache=False,
    )
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config)


def batches(count: int, words: int) -> list[dict[str, Tensor]]:
    ids = torch.randint(words, (count, 1, TOKENS), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": each, "labels": each} for each in ids]


def trainer_for(network: Any, **options: Any) -> ts.Trainer:
    optimizer = torch.optim.AdamW(network.parameters(), lr=1e-4)
    options |= {"strategy": "sharded", "init_weights": network._init_weights, "device": "cpu"}
    return create_trainer(network, None, optimizer, clip_grad=True, clip_value=1.0, **options)


def memory(folder: Path, scale: float, steps: int) -> dict[str, Any]:
    """Train until that step and save, after resuming from what the folder holds."""
    network = llama(scale)
    before, data = memory_mb(peak=False), batches(3 * RANKS, network.config.vocab_size)
    trainer = trainer_for(network, **O1, samples_per_step=RANKS)
    trainer.train(1, data, max_steps=steps, callbacks=[Checkpoint(folder / "run", keep=1)])
    return {
        "rise": trainer.gather(memory_mb() - before),
        "parameters": sum(p.numel() for p in network.parameters()),
        "loss": trainer.history[-1]["loss"] if trainer.history else None,
    }


def times(kind: str, folder: Path, scale: float, repeats: int) -> dict[str, Any]:
    """Ours is at O1 beside a loop under "autocast", and beside one with all weights in "bf16"."""
    ours, theirs = llama(scale), llama(scale)
    trainer = trainer_for(ours, **{} if kind == "fp32" else O1)
    policy = MixedPrecisionPolicy(torch.bfloat16 if kind == "bf16" else None, torch.float32)
    for block in (*theirs.model.layers, theirs):
        fully_shard(block, mp_policy=policy)
    theirs.to_empty(device="cpu")
    for name, weight in theirs.state_dict().items():
        weight.to_local().copy_(ours.get_parameter(name).detach().to_local())
    for own, other in zip(theirs.buffers(), ours.buffers(), strict=True):
        own.copy_(other)
    optimizer = torch.optim.AdamW(theirs.parameters(), lr=1e-4, fused=True)
    batch = batches(RANKS, ours.config.vocab_size)[trainer.rank]
    losses: dict[str, list[float]] = {"truestep": [], "by hand": []}

    def by_hand() -> float:
        with torch.autocast("cpu", torch.bfloat16, enabled=kind == "autocast"):
            loss = theirs(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    def timed(name: str, step: Callable[[], float]) -> Callable[[], float]:
        def trial() -> float:
            dist.barrier()
            began = time.perf_counter()
            losses[name].append(step())
            dist.barrier()
            return time.perf_counter() - began

        return trial

    steps = {"truestep": lambda: trainer.step(batch).local_loss, "by hand": by_hand}
    trials = {name: timed(name, step) for name, step in steps.items()}
    interleave(trials, 1)
    seconds = interleave(trials, repeats)
    torch.testing.assert_close(*losses.values(), rtol=2e-3 if kind == "fp32" else 5e-2, atol=0)
    return {name: each.values for name, each in seconds.items()}


PARTS: dict[str, Any] = {"memory": memory}
PARTS |= {kind: partial(times, kind) for kind in ("fp32", "autocast", "bf16")}


def launched(ranks: int, part: str, folder: Path, scale: float, number: int) -> Any:
    """What the part returns on rank 0."""
    say(f"{part} on {ranks}")
    torchrun = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    worker = ["-m", "benchmarks.sharding", "--worker", part, str(folder), str(scale), str(number)]
    env = os.environ | ONE_THREAD_ON_LOOPBACK | (_RETURNS_MEMORY if part == "memory" else {})
    subprocess.run([sys.executable, *(torchrun if ranks > 1 else ()), *worker], env=env, check=True)
    return json.loads((folder / "result.json").read_text())


def compare_memory(scale: float) -> dict[int, Any]:
    runs = {}
    for ranks in (1, RANKS):
        with tempfile.TemporaryDirectory() as name:
            runs[ranks] = [launched(ranks, "memory", Path(name), scale, n) for n in (2, 3)]
    torch.testing.assert_close(runs[RANKS][1]["loss"], runs[1][1]["loss"], rtol=1e-3, atol=0)
    rows = []
    for title, alone, sharded in zip(
        ("Start, two steps and a save", "Resume, a step and a save"), *runs.values(), strict=True
    ):
        one, most = alone["rise"][0], max(sharded["rise"])
        rows.append([title, f"{most:,.0f}", f"{one:,.0f}", f"{most / one:.2f}"])
    millions = runs[1][0]["parameters"] / 1e6
    print_table([f"Peak rise for {millions:.0f}M at O1, MB", "A rank of 4", "Alone", "Ratio"], rows)
    return runs


def compare_times(part: str, scale: float, repeats: int) -> dict[str, list[float]]:
    with tempfile.TemporaryDirectory() as name:
        seconds = launched(RANKS, part, Path(name), scale, repeats)
    ours, theirs = (Measured(values) for values in seconds.values())
    row = [part, ours, theirs, f"{ours.median / theirs.median:.2f}"]
    print_table(["Seconds a step on 4 ranks", "truestep", "fully_shard by hand", "Ratio"], [row])
    return seconds


def main() -> None:
    if sys.argv[1:2] == ["--worker"]:
        part, path, scale, number = sys.argv[2:]
        result = PARTS[part](Path(path), float(scale), int(number))
        if ts.placement().rank == 0:
            (Path(path) / "result.json").write_text(json.dumps(result))
        return
    # Without bf16 units the loop's products would be many times slower than ours.
    has_units = Device(torch.device("cpu")).has_half_units(torch.bfloat16)
    usual = list(PARTS) if has_units else ["memory", "fp32"]
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=usual)
    options = parser.parse_args()
    results = {
        part: compare_memory(options.scale)
        if part == "memory"
        else compare_times(part, options.scale, options.repeats)
        for part in options.parts
    }
    save(options.out, "sharding", results, whole=options.scale == 1 and options.parts == usual)


if __name__ == "__main__":
    main()
