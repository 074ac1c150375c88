"""A step of DPO beside a plain loop and TRL's trainer: its time, and its peak memory.

Each trains the same Llama with 49,152 words in fp32, whole and with LoRA, on the same four pairs,
with fused AdamW, clipping and no recomputation. Memory is the rise in a new process's peak, from a
network that is built to the end of two steps, with glibc set to return what is freed.
"""

import contextlib
import copy
import itertools
import math
import os
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import peft
import tokenizers
import torch
import torch.nn.functional as F
import transformers

import truestep as ts
from benchmarks.measuring import (
    Measured,
    argument_parser,
    in_new_process,
    memory_mb,
    print_table,
    save,
    say,
    scaled,
)

SIZES = {"vocab_size": 49_152, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
PROMPT, ANSWERS = 64, ((256, 192), (160, 256), (224, 128), (192, 224))
"""The tokens of each prompt, and of the chosen and the rejected answer of each pair."""
BETA, LR, END = 0.1, 1e-5, 0
OURS, LOOP, TRL = "truestep", "Plain loop", "TRL's DPOTrainer"

Pair = dict[str, list[int]]
AfterStep = Callable[[float], None]
"""Is called with each step's loss."""


class Outcome(NamedTuple):
    milliseconds: list[float]
    losses: list[float]
    peak_mb: float


def job(sizes: dict[str, int], lora: bool, scale: float) -> tuple[Any, list[Pair]]:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(num_attention_heads=2, tie_word_embeddings=True, **sizes)
    network: Any = transformers.LlamaForCausalLM(config)
    if lora:
        adapter = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        network = peft.get_peft_model(network, adapter)

    def words(count: int) -> list[int]:
        return torch.randint(1, config.vocab_size, (scaled(count, scale),)).tolist()

    return network, [
        {"prompt": words(PROMPT), "chosen": [*words(a), END], "rejected": [*words(b), END]}
        for a, b in ANSWERS
    ]


def padded(pairs: list[Pair], side: str) -> dict[str, torch.Tensor]:
    def rows(row: Callable[[Pair], list[int]], pad: int) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence([torch.tensor(row(p)) for p in pairs], True, pad)

    return {
        "input_ids": rows(lambda pair: pair["prompt"] + pair[side], END),
        "attention_mask": rows(lambda pair: [1] * len(pair["prompt"] + pair[side]), 0),
        "labels": rows(lambda pair: [-100] * len(pair["prompt"]) + pair[side], -100),
    }


def adamw(network: Any) -> torch.optim.Optimizer:
    trained = [parameter for parameter in network.parameters() if parameter.requires_grad]
    return torch.optim.AdamW(trained, LR, weight_decay=0, fused=True)


def by_truestep(network: Any, pairs: list[Pair], steps: int, after_step: AfterStep) -> None:
    class Report(ts.Callback):
        def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
            after_step(result.loss)

    batch = {side: padded(pairs, side) for side in ("chosen", "rejected")}
    options: dict[str, Any] = {"device": "cpu", "clip_grad": True, "clip_value": 1.0}
    options["keep_freed_memory"] = False  # The allocator is the same for all who share the process.
    trainer = ts.create_trainer(network, ts.DPO(BETA), adamw(network), **options)
    trainer.train(1, [batch] * steps, callbacks=[Report()], progress=False)


def by_hand(network: Any, pairs: list[Pair], steps: int, after_step: AfterStep) -> None:
    def log_odds(model: Any) -> torch.Tensor:
        sums = []
        for side in ("chosen", "rejected"):
            inputs = padded(pairs, side)
            targets = F.pad(inputs.pop("labels")[:, 1:], (0, 1), value=-100)
            logits = model(**inputs, use_cache=False).logits
            losses = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="none")
            sums.append(-losses.view_as(targets).sum(1))
            del logits
        return sums[0] - sums[1]

    has_adapter, optimizer = isinstance(network, peft.PeftModel), adamw(network)
    reference = network if has_adapter else copy.deepcopy(network)
    for _ in range(steps):
        with (
            torch.no_grad(),
            network.disable_adapter() if has_adapter else contextlib.nullcontext(),
        ):
            before = log_odds(reference)
        loss = -F.logsigmoid(BETA * (log_odds(network) - before)).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        after_step(loss.item())


def by_trl(network: Any, pairs: list[Pair], steps: int, after_step: AfterStep) -> None:
    import datasets
    import trl

    class Report(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                after_step(logs["loss"])

    # Each token is a word, and the trainer adds the end token itself.
    vocabulary = {f"<{token}>": token for token in range(network.config.vocab_size)}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, f"<{END}>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token=f"<{END}>")
    rows = [
        {key: "".join(f"<{t}> " for t in tokens if t != END) for key, tokens in pair.items()}
        for pair in pairs
    ]
    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        settings = trl.DPOConfig(
            folder,
            beta=BETA,
            learning_rate=LR,
            lr_scheduler_type="constant",
            max_steps=steps,
            per_device_train_batch_size=len(pairs),
            gradient_checkpointing=False,
            bf16=False,
            use_cpu=True,
            pad_to_multiple_of=None,
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
        )
        trainer = trl.DPOTrainer(
            network,
            None if isinstance(network, peft.PeftModel) else copy.deepcopy(network),
            settings,
            train_dataset=datasets.Dataset.from_list(rows),
            processing_class=tokenizer,
            callbacks=[Report()],
            optimizers=(adamw(network), None),
        )
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()


SIDES = {LOOP: by_hand, TRL: by_trl, OURS: by_truestep}


def trial(name: str, lora: bool, steps: int, scale: float) -> Outcome:
    """The first step is not timed. A tiny job goes first, so that all modules are imported."""
    say(f"{name}, with LoRA" if lora else name)
    tiny = SIZES | {"vocab_size": 8, "hidden_size": 8}
    SIDES[name](*job(tiny, lora, 0), 1, lambda loss: None)
    (network, pairs), ends, losses = job(SIZES, lora, scale), [], []

    def after_step(loss: float) -> None:
        ends.append(time.perf_counter())
        losses.append(loss)

    before = memory_mb(peak=False)
    SIDES[name](network, pairs, steps + 1, after_step)
    times = [1000 * (end - start) for start, end in itertools.pairwise(ends)]
    return Outcome(times, losses, memory_mb() - before)


def main(arguments: list[str] | None = None) -> None:
    options = argument_parser(__doc__, repeats=3).parse_args(arguments)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # TRL would report its use.
    kinds, results = {"Whole model": False, "LoRA": True}, {}
    timed = {
        (kind, name): trial(name, lora, options.repeats, options.scale)
        for kind, lora in kinds.items()
        for name in SIDES
    }
    # Otherwise glibc keeps what was freed, by an amount that varies from run to run.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    for kind, lora in kinds.items():
        for name in SIDES:
            both = zip(timed[kind, name].losses, timed[kind, LOOP].losses, strict=True)
            if not all(math.isclose(*losses, abs_tol=1e-3) for losses in both):
                raise SystemExit(f"{name} has other losses than the plain loop.")
        times = {name: Measured(timed[kind, name].milliseconds) for name in SIDES}
        mb = {name: in_new_process(trial, name, lora, 1, options.scale).peak_mb for name in SIDES}
        results[kind] = {
            name: {
                "MB": round(mb[name]),
                "of the loop's": round(mb[name] / mb[LOOP], 2),
                "ms a step": times[name],
                "of TRL's": round(times[name].median / times[TRL].median, 2),
            }
            for name in SIDES
        }
    for kind, rows in results.items():
        print_table([kind, *rows[OURS]], [(name, *row.values()) for name, row in rows.items()])
    save(options.out, "dpo", results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
