"""The language-model recipe beside the Hugging Face Trainer: real tokens a second, and memory.

Each trains the same LoRA on the same fp32 model for one epoch, on the first prompts and
completions of a JSONL file, in batches of 8. A trial is a process of its own.
"""

import contextlib
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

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

DOCUMENTS = 64
LORA = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
"""The recipe's defaults."""
OURS, DEFAULTS, FLATTENED = "truestep", "Trainer, defaults", "Trainer, DataCollatorWithFlattening"


class Outcome(NamedTuple):
    """Of one trial. The time runs from before the first batch until after the last step."""

    tokens: int
    learnt_tokens: int
    trained_parameters: int
    seconds: float
    peak_mb: float


def by_recipe(model: str, data: Path) -> Outcome:
    from truestep.recipes.common.files import RunFiles
    from truestep.recipes.runner import assembly
    from truestep.recipes.runner.plan import make_plan

    times = []

    class Clock(ts.Callback):
        def on_train_begin(self, *_: Any) -> None:
            times.append(wait_and_read_clock())

        on_step_end = on_train_begin

    plan = make_plan("language-model", [f"model={model}", "lora=true"], data)
    with tempfile.TemporaryDirectory() as folder:
        recipe = plan.recipe_class(plan.settings, RunFiles(Path(folder)))
        recipe.read_data()
        recipe.prepare()
        recipe.restore()
        network = assembly.seeded_network(recipe, pretrained=True)
        trainer, loader = assembly.assemble(recipe, network), recipe.train_data()
        steps = trainer.count_steps(1, loader)
        trainer.set_lr_schedule(recipe.build_schedule(steps, steps))
        trainer.train(1, loader, callbacks=[Clock()])
    examples = recipe.corpus.examples["train"]
    return Outcome(
        int(examples.lengths().sum()),
        examples.count_learnt(),
        network.get_nb_trainable_parameters()[0],
        times[-1] - times[0],
        peak_mb(),
    )


def by_trainer(model: str, data: Path, flattened: bool) -> Outcome:
    import peft
    import transformers

    times = []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            times.append(wait_and_read_clock())

        on_step_end = on_train_begin

    tokenizer, examples = transformers.AutoTokenizer.from_pretrained(model), []
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    for row in map(json.loads, (data / "train.jsonl").read_text("utf-8").splitlines()):
        given = len(tokenizer(row["prompt"]).input_ids)
        ids = [*tokenizer(row["prompt"] + row["completion"]).input_ids, tokenizer.eos_token_id]
        examples.append({"input_ids": ids, "labels": [-100] * given + ids[given:]})
    base = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    network = peft.get_peft_model(base, peft.LoraConfig(**LORA))
    collator: Any = transformers.DataCollatorForSeq2Seq(tokenizer)
    if flattened:
        collator = transformers.DataCollatorWithFlattening()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(sys.stderr):
        arguments = transformers.TrainingArguments(folder, num_train_epochs=1, learning_rate=2e-4)
        transformers.Trainer(network, arguments, collator, examples, callbacks=[Clock()]).train()
    return Outcome(
        sum(len(example["input_ids"]) for example in examples),
        sum(label != -100 for example in examples for label in example["labels"]),
        network.get_nb_trainable_parameters()[0],
        times[-1] - times[0],
        peak_mb(),
    )


def wait_and_read_clock() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_mb() -> float:
    """Of the GPU if there is one, or else of the whole process."""
    return torch.cuda.max_memory_allocated() / 1e6 if torch.cuda.is_available() else memory_mb()


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("data", type=Path, help="JSONL of prompt and completion")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    options = parser.parse_args(arguments)
    lines = options.data.read_text("utf-8").splitlines()[: scaled(DOCUMENTS, options.scale, 2)]
    sides = {
        OURS: by_recipe,
        DEFAULTS: partial(by_trainer, flattened=False),
        FLATTENED: partial(by_trainer, flattened=True),
    }
    outcomes: dict[str, list[Outcome]] = {name: [] for name in sides}

    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "train.jsonl").write_text("\n".join(lines), "utf-8")
        Path(folder, "val.jsonl").write_text('{"text": "With this file, none is held out."}')

        def trial(name: str) -> float:
            outcomes[name].append(last := in_new_process(sides[name], options.model, Path(folder)))
            say(f"{name}: {last}")
            return last.tokens / last.seconds

        speeds = interleave({name: partial(trial, name) for name in sides}, options.repeats)

    work = {outcome[:3] for own in outcomes.values() for outcome in own}
    if len(work) > 1:
        raise SystemExit(f"The tokens, learnt tokens and trained parameters differ: {work}")
    peaks = {name: Measured([each.peak_mb for each in own]) for name, own in outcomes.items()}
    results = {
        name: {
            "real tokens a second": speeds[name],
            "speed ratio": round(speeds[name].median / speeds[DEFAULTS].median, 2),
            "peak MB": peaks[name],
            "memory ratio": round(peaks[name].median / peaks[DEFAULTS].median, 2),
        }
        for name in sides
    }
    print_table(["", *results[OURS]], [(name, *row.values()) for name, row in results.items()])
    job = {"model": options.model, "documents": len(lines)}
    job |= dict(zip(Outcome._fields, work.pop(), strict=False))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    save(options.out, "language_model", job | results, whole=options.scale >= 1, device=device)


if __name__ == "__main__":
    main()
