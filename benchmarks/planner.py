"""The planner's memory against the peak of real ranks, and its time for a 70B Llama."""

import ctypes
import gc
import os
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import timm
import torch
import torch.distributed as dist
import transformers
from torch import nn

import truestep as ts
from benchmarks.measuring import (
    ONE_THREAD_ON_LOOPBACK,
    argument_parser,
    memory_mb,
    print_table,
    save,
    say,
)

RANKS, STEPS = 2, 2
Job = tuple[nn.Module, Any, Any]
"""A network, its loss and a batch."""


def causal_llama(batch: tuple[int, int], **sizes: int) -> Job:
    config = transformers.LlamaConfig(**sizes, use_cache=False)
    tokens = torch.randint(config.vocab_size, batch, device="cpu")
    network = transformers.LlamaForCausalLM(config)
    return network, ts.CausalLM(), {"input_ids": tokens, "labels": tokens}


def llama(depth: int = 4, samples: int = 4) -> Job:
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4}
    widths = {"hidden_size": 512, "intermediate_size": 1536, "vocab_size": 8192}
    return causal_llama((samples, 128), num_hidden_layers=depth, **heads, **widths)


def classifier(network: nn.Module, samples: int, side: int) -> Job:
    pictures = torch.randn(samples, 3, side, side, device="cpu")
    return network, nn.CrossEntropyLoss(), (pictures, torch.randint(10, (samples,), device="cpu"))


def vit(depth: int = 6, samples: int = 4) -> Job:
    network = timm.create_model("vit_small_patch16_224", depth=depth, img_size=160, num_classes=10)
    return classifier(network, samples, 160)


def convnext(depth: int = 6, samples: int = 8) -> Job:
    network = timm.create_model(
        "convnext_pico", depths=(2, 2, depth, 2), conv_mlp=False, num_classes=10
    )
    return classifier(network, samples, 96)


NETWORKS: dict[str, tuple[Callable[..., Job], dict[str, Any]]] = {
    "Llama": (llama, {}),
    "ViT": (vit, {}),
    "ConvNeXt": (convnext, {}),
    "ViT at O1": (vit, {"amp_level": "O1", "amp_dtype": "bfloat16"}),
}
LAYOUTS = {
    "replicated": (ts.DataParallel(), False, 1),
    "sharded": (ts.Sharded(), False, 1),
    "split": (ts.TensorParallel(RANKS), False, RANKS),
    "sharded, recomputed, half batches": (ts.Sharded(), True, 2),
}
"""Each with whether it recomputes, and its passes in a step."""


def estimates(build: Callable[..., Job], options: dict[str, Any]) -> dict[str, Any]:
    with torch.device("meta"):
        job = build()
    plan = ts.plan_parallelism(*job, ranks=RANKS, memory_bytes=1e12, device="cpu", **options)
    return {
        name: next(
            each
            for each in plan.weighed
            if (each.strategy, each.layout.recomputes, each.layout.passes) == wanted
        )
        for name, wanted in LAYOUTS.items()
    }


def rise_in_memory(build: Callable[[], Job], estimate: Any) -> float:
    """From before the network is built to the highest point of the first steps."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Starts the record of the peak anew.
    before = memory_mb(peak=False)
    torch.manual_seed(0)
    network, loss, batch = build()
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = ts.create_trainer(
        network, loss, optimizer, strategy=estimate.strategy, **estimate.options
    )
    layout = estimate.layout
    trainer.train(1, [batch] * (STEPS * layout.passes * layout.division.data_ranks))
    return max(trainer.gather(memory_mb() - before))


def memory(names: list[str]) -> list[dict[str, Any]]:
    rows, seen = [], set()
    for name in names:
        build, options = NETWORKS[name]
        for title, estimate in estimates(build, options).items():
            sized = partial(build, samples=estimate.batch_size)
            if not {name, title} <= seen:  # A first use loads code, whose memory is not the step's.
                rise_in_memory(partial(sized, depth=2), estimate)
                seen |= {name, title}
            estimated, measured = estimate.bytes_per_rank / 1e6, rise_in_memory(sized, estimate)
            rows.append(
                {
                    "Network": name,
                    "Layout": title,
                    "Estimate, MB": round(estimated),
                    "Measured, MB": round(measured),
                    "Error": f"{estimated / measured - 1:+.1%}",
                }
            )
            if dist.get_rank() == 0:
                say(", ".join(map(str, rows[-1].values())))
    return rows


def large_llama() -> dict[str, Any]:
    """The sizes of Llama 3's 70B, with sequences of 4,096 tokens."""
    began = time.perf_counter()
    with torch.device("meta"):
        job = causal_llama(
            (2, 4096),
            num_hidden_layers=80,
            num_attention_heads=64,
            num_key_value_heads=8,
            hidden_size=8192,
            intermediate_size=28672,
            vocab_size=128256,
            max_position_embeddings=8192,
        )
    plan = ts.plan_parallelism(*job, ranks=64, memory_bytes=80e9, amp_level="O1", device="cuda")
    seconds = round(time.perf_counter() - began, 1)
    parameters = sum(parameter.numel() for parameter in job[0].parameters())
    print(f"\n{plan}\n\nBuilt {parameters:,} parameters and planned in {seconds} s.")
    return {"parameters": parameters, "seconds": seconds, "plan": str(plan).splitlines()}


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--networks", nargs="*", choices=NETWORKS, default=list(NETWORKS))
    options = parser.parse_args()
    if "RANK" not in os.environ:
        torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={RANKS}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*torchrun, *loopback, "-m", "benchmarks.planner", *sys.argv[1:]]
        # Left to itself, glibc keeps a varying share of what was freed.
        frees_at_once = {"MALLOC_MMAP_THRESHOLD_": "65536"}
        sys.exit(subprocess.call(command, env=os.environ | ONE_THREAD_ON_LOOPBACK | frees_at_once))

    dist.init_process_group("gloo")
    rows, is_main = memory(options.networks), dist.get_rank() == 0
    dist.destroy_process_group()
    if is_main:
        if rows:
            print_table(list(rows[0]), [list(row.values()) for row in rows])
        results = {"memory": rows, "llama_70b": large_llama()}
        save(options.out, "planner", results, whole=options.networks == list(NETWORKS))


if __name__ == "__main__":
    main()
