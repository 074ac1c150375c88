"""The host's time in a mixed-precision step, and the memory of a language model's step."""

import itertools
import os
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import transformers

import truestep as ts
from benchmarks.measuring import (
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

HOST_BOUND = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 12}
"""Tensors too small to matter, so that a step's time is the host's, as it often is on a GPU."""

LARGE_VOCABULARY = {
    "vocab_size": 49_152,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
}

Steps = Callable[[int], object]
"""Takes that many steps."""


def llama(sizes: dict[str, int], shape: tuple[int, int]) -> tuple[Any, dict[str, torch.Tensor]]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=2, **sizes)
    tokens = torch.randint(config.vocab_size, shape)
    return transformers.LlamaForCausalLM(config), {"input_ids": tokens, "labels": tokens}


def by_hand(network: Any, batch: dict[str, torch.Tensor], autocast: bool) -> Steps:
    """Fused AdamW, and nothing kept of the output but the loss."""
    optimizer = torch.optim.AdamW(network.parameters(), fused=True)

    def steps(count: int) -> None:
        for _ in range(count):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = network(**batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    return steps


def by_truestep(network: Any, batch: dict[str, Any], loss: Any = None, **options: Any) -> Steps:
    optimizer = torch.optim.AdamW(network.parameters())
    options["keep_freed_memory"] = False  # The allocator is the same for all who share the process.
    trainer = ts.create_trainer(network, loss, optimizer, device="cpu", **options)
    return lambda count: trainer.train(trainer.epoch + 1, [batch] * count)


def milliseconds(steps: Steps, count: int) -> float:
    began = time.perf_counter()
    steps(count)
    return 1000 * (time.perf_counter() - began) / count


class _InTurns(ts.Callback):
    """Runs a step of the loop after each of the trainer's, so that drift falls on both alike."""

    def __init__(self, loop: Steps) -> None:
        self._loop, self._began = loop, time.perf_counter()
        self.ms: dict[str, list[float]] = {"truestep": [], "loop": []}

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        self.ms["truestep"].append(1000 * (time.perf_counter() - self._began))
        self.ms["loop"].append(milliseconds(self._loop, 1))
        self._began = time.perf_counter()


def host_time(steps: int) -> dict[str, dict[str, Measured]]:
    torch.set_num_threads(1)
    # So that the rules, like autocast, run PyTorch's own half products on any processor.
    capabilities = {**torch.cpu.get_capabilities(), "amx_bf16": True}
    torch.cpu.get_capabilities = lambda: capabilities
    loop, times, warm_up = by_hand(*llama(HOST_BOUND, (1, 4)), autocast=True), {}, 3
    for casting, level in itertools.product(("native", "rules"), ("O1", "O2")):
        network, batch = llama(HOST_BOUND, (1, 4))
        options = {"amp_level": level, "amp_dtype": "bfloat16", "amp_casting": casting}
        optimizer = torch.optim.AdamW(network.parameters())
        trainer = ts.create_trainer(network, None, optimizer, device="cpu", **options)
        trainer.train(1, [batch] * (warm_up + steps), callbacks=[turns := _InTurns(loop)])
        times[f"{level}, {casting}"] = {k: Measured(v[warm_up:]) for k, v in turns.ms.items()}
    return times


LANGUAGE_RUNS = {
    "Plain loop": partial(by_hand, autocast=False),
    "truestep, `loss=None`": by_truestep,
    "truestep, `ts.CausalLM()`": lambda *given: by_truestep(*given, ts.CausalLM()),
}


def language_steps(name: str, scale: float) -> Steps:
    return LANGUAGE_RUNS[name](*llama(LARGE_VOCABULARY, (4, scaled(512, scale, least=2))))


def rise_in_memory(name: str, scale: float) -> float:
    """From a network that is built to the peak of three steps, with the optimizer's state."""
    LANGUAGE_RUNS[name](*llama(HOST_BOUND, (1, 4)))(1)  # A first step imports modules.
    steps, before = language_steps(name, scale), memory_mb(peak=False)
    steps(3)
    return memory_mb() - before


def language_model(repeats: int, scale: float) -> dict[str, Any]:
    runs = {name: language_steps(name, scale) for name in LANGUAGE_RUNS}
    for steps in runs.values():
        steps(1)
    times = interleave({name: partial(milliseconds, s, 1) for name, s in runs.items()}, repeats)
    # Otherwise glibc keeps what was freed, by an amount that varies from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    return {
        name: {"ms": ms, "mb": round(in_new_process(rise_in_memory, name, scale))}
        for name, ms in times.items()
    }


def main(arguments: list[str] | None = None) -> None:
    parser, parts = argument_parser(__doc__, repeats=5), ["host", "language"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    options, results = parser.parse_args(arguments), {}
    if "host" in options.parts:
        say("The host's time")
        steps = scaled(30 * options.repeats, options.scale)
        times = results["host_ms"] = in_new_process(host_time, steps)
        rows = [
            (name, ms["truestep"], ms["loop"], f"{ms['truestep'].median / ms['loop'].median:.2f}")
            for name, ms in times.items()
        ]
        heading = "A 12-layer Llama of width 8 in bf16, ms a step"
        print_table([heading, "truestep", "Autocast loop", "Ratio"], rows)
    if "language" in options.parts:
        say("A language model")
        runs = results["language_model"] = language_model(options.repeats, options.scale)
        ms, mb = runs["Plain loop"]["ms"].median, runs["Plain loop"]["mb"]
        rows = [
            (name, own["mb"], f"{own['mb'] / mb:.2f}", own["ms"], f"{own['ms'].median / ms:.2f}")
            for name, own in runs.items()
        ]
        print_table(["49,152 words, 4 x 512 tokens", "MB", "Ratio", "ms a step", "Ratio"], rows)
    save(
        options.out, "mixed_precision", results, whole=options.scale == 1 and options.parts == parts
    )


if __name__ == "__main__":
    main()
