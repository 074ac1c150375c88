"""The language-model recipe's data: the time to encode it, the time to start, and memory.

A first encoding is all that the recipe does from the file to its datasets, beside a plain pass that
parses the lines and gives them to the template and the tokenizer, 1,000 at a time. A start is a new
process until the end of its first step, on a tiny model with a real tokenizer. Memory is that
process's peak until the data is ready. The text is the tokenizer's words, drawn by Zipf's law.
"""

import itertools
import json
import os
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import truestep as ts
from benchmarks.measuring import (
    argument_parser,
    in_new_process,
    interleave,
    memory_mb,
    print_table,
    save,
    say,
)
from truestep.recipes.common.files import RunFiles
from truestep.recipes.language_model import LanguageModel
from truestep.recipes.runner import training
from truestep.recipes.runner.mirrored import open_run
from truestep.recipes.runner.plan import make_plan

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODED_MB, SMALL_MB, LARGE_MB = 2, 1, 100
TEMPLATE_WITH_TOOLS = (
    "{% if tools %}<|im_start|>system\n{{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}"
    "{% for call in m.tool_calls %}{{ call.function | tojson }}{% endfor %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

Words = Callable[[int], str]


def chat(words: Words, turns: int, length: int) -> dict[str, Any]:
    sizes = {"user": length // 3, "assistant": length}
    turn = [(role, size) for _ in range(turns) for role, size in sizes.items()]
    return {"messages": [{"role": role, "content": words(size)} for role, size in turn]}


def chat_with_tools(words: Words) -> dict[str, Any]:
    names = [f"tool_{number}" for number in range(3)]
    about = {"description": "Looks the query up, and returns what it finds. " * 3}
    tools = [{"type": "function", "function": {"name": name} | about} for name in names]
    question, answer = chat(words, 1, 60)["messages"]
    messages = [question]
    for name in names:
        call = {"type": "function", "function": {"name": name, "arguments": {"query": words(5)}}}
        messages += [{"role": "assistant", "content": "", "tool_calls": [call]}]
        messages += [{"role": "tool", "content": words(60)}]
    return {"messages": [*messages, answer], "tools": tools}


KINDS: dict[str, Callable[[Words], dict[str, Any]]] = {
    "Texts of 500 words": lambda words: {"text": words(500)},
    "Completions of 30 words": lambda words: {"prompt": words(10), "completion": f" {words(20)}"},
    "Chats of 1 turn, 28 words": partial(chat, turns=1, length=21),
    "Chats of 4 turns, 480 words": partial(chat, turns=4, length=90),
    "Chats of 200 turns": partial(chat, turns=200, length=21),
    "Chats with 3 tool calls": chat_with_tools,
}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=3)
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is not idle")
    options = parser.parse_args(arguments)
    clock = time.process_time if options.cpu_time else time.perf_counter
    with tempfile.TemporaryDirectory() as name:
        root = Path(name)
        model, words = write_model(root / "model")
        encoding = {}
        for kind, record in KINDS.items():
            say(kind)
            data = write(root / "data.jsonl", partial(record, words), ENCODED_MB * options.scale)
            encoding[kind] = first_encodings(model, data, clock, options.repeats)
        os.environ["HF_DATASETS_CACHE"] = str(root / "cache")
        starts: dict[str, list[dict[str, float]]] = {}
        for size in (SMALL_MB, LARGE_MB * options.scale):
            say(f"Starting on {size:g} MB")
            data = write(root / f"{size}.jsonl", partial(chat, words, 4, 90), size)
            for case in ("First start", "Second start"):
                began, out = time.perf_counter(), root / f"{case}-{size}"
                found = in_new_process(start, model, data, out)
                seconds = found["cpu"] if options.cpu_time else found["clock"] - began
                starts.setdefault(case, []).append({"seconds": seconds, "mb": found["mb"]})

    rows = [
        [
            kind,
            own["plain"],
            own["truestep"],
            f"{own['truestep'].median / own['plain'].median:.2f}x",
        ]
        for kind, own in encoding.items()
    ]
    print_table(["Seconds to encode", "Plain pass", "truestep", "Ratio"], rows)
    rows = [
        [
            case,
            f"{small['seconds']:.1f} and {large['seconds']:.1f}",
            f"{large['seconds'] / small['seconds']:.2f}x",
            f"{small['mb']:.0f} and {large['mb']:.0f}",
        ]
        for case, (small, large) in starts.items()
    ]
    print_table([f"{SMALL_MB} and {LARGE_MB * options.scale:g} MB", "Seconds", "Ratio", "MB"], rows)
    results = {"encoding_seconds": encoding, "starts": starts}
    save(options.out, "text_data", results, whole=options.scale >= 1 and not options.cpu_time)


def write_model(folder: Path) -> tuple[Path, Words]:
    """Return the folder of a tiny model, and a function that makes a text of so many words."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    (folder / "tools.jinja").write_text(TEMPLATE_WITH_TOOLS)

    pieces = tokenizer.convert_ids_to_tokens(range(len(tokenizer)))
    known = [piece[1:] for piece in pieces if piece[0] == "Ġ" and piece[1:].isalpha()]
    random, weights = np.random.default_rng(0), 1 / np.arange(1, len(known) + 1)
    drawn = [known[i] for i in random.choice(len(known), 1 << 20, p=weights / weights.sum())]

    def words(count: int) -> str:
        first = random.integers(len(drawn) - count)
        return " ".join(drawn[first : first + count])

    return folder, words


def write(path: Path, record: Callable[[], dict[str, Any]], megabytes: float) -> Path:
    with path.open("w", encoding="utf-8") as file:
        written = 0
        while written < megabytes * 1e6:
            written += file.write(json.dumps(record()) + "\n")
    return path


def first_encodings(model: Path, data: Path, clock: Callable[[], float], repeats: int) -> Any:
    with data.open(encoding="utf-8") as file:
        has_tools = "tools" in json.loads(file.readline())
    keys = [f"model={model}", *[f"chat_template={model / 'tools.jinja'}"] * has_tools]
    plan = make_plan("language-model", keys, data)
    recipe = plan.recipe_class(plan.settings, RunFiles(data.with_name("absent")))
    tokenizer = recipe.model.tokenizer

    def by_recipe() -> float:
        with tempfile.TemporaryDirectory() as cache:
            os.environ["HF_DATASETS_CACHE"], began = cache, clock()
            recipe.read_data()
            return clock() - began

    def plainly() -> float:
        began = clock()
        with data.open(encoding="utf-8") as file:
            while rows := list(map(json.loads, itertools.islice(file, 1000))):
                tokenizer(texts_of(rows), add_special_tokens=False, verbose=False)
        return clock() - began

    def texts_of(rows: list[dict[str, Any]]) -> list[str]:
        if "messages" not in rows[0]:
            return ["".join(row.values()) for row in rows]
        chats = [row["messages"] for row in rows]
        return tokenizer.apply_chat_template(chats, rows[0].get("tools"), tokenize=False)

    return interleave({"plain": plainly, "truestep": by_recipe}, repeats)


class _FirstStep(ts.Callback):
    """Ends the run after its first step."""

    class Reached(Exception):
        pass

    def on_step_end(self, *_: Any) -> None:
        raise self.Reached


def start(model: Path, data: Path, out: Path) -> dict[str, float]:
    torch.set_num_threads(1)
    found, prepare = {}, LanguageModel.prepare

    def after_reading(recipe: LanguageModel) -> None:
        found["mb"] = memory_mb()  # Later, the peak is that of the model's check.
        prepare(recipe)

    keys = [f"model={model}", "score_before=false", "batch_size=1", "workers=0"]
    with mock.patch.object(LanguageModel, "prepare", after_reading), suppress(_FirstStep.Reached):
        training.train(make_plan("language-model", keys, data), open_run(out), last=[_FirstStep()])
    return found | {"clock": time.perf_counter(), "cpu": time.process_time()}


if __name__ == "__main__":
    main()
