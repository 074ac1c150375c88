"""The preference accuracy that DPO with LoRA gives a small model, through the recipe.

A pair is two short English captions of Multi30k with the same number of words. The chosen caption
mentions a child, and the rejected caption doesn't. The model has no reason to prefer either, so it
starts near chance. No caption is in two pairs.

The accuracy is the share of held-out pairs whose chosen caption is the likelier. The run never sees
those pairs: transformers alone scores them, with the starting model and with the run's export. The
standard error of the gain is that of the mean of each pair's change.
"""

import gzip
import json
import random
import re
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.measuring import argument_parser, print_table, save, say, scaled
from truestep.cli import main as truestep

CHILD = re.compile(r"\b(boys?|girls?|child|children|kids?|baby|babies|toddlers?)\b", re.IGNORECASE)
PROMPT = "Caption:"
MOST_WORDS, TRAINING_PAIRS, HELD_OUT_PAIRS, PAIRS_AT_ONCE = 9, 400, 500, 16
KEYS = "lora=true", "lr=3e-4", "samples=0", "workers=0", "score_before=false"

Pair = dict[str, str]


def pairs_of(folder: Path) -> list[Pair]:
    lines = gzip.decompress((folder / "train.en.gz").read_bytes()).decode().splitlines()
    captions = sorted({" ".join(line.split()) for line in lines})
    generator = random.Random(0)
    generator.shuffle(captions)
    groups = defaultdict[tuple[int, bool], list[str]](list)
    for caption in captions:
        groups[len(caption.split()), bool(CHILD.search(caption))].append(caption)
    pairs = [
        {"prompt": PROMPT, "chosen": f" {chosen}", "rejected": f" {rejected}"}
        for words in range(MOST_WORDS + 1)
        for chosen, rejected in zip(groups[words, True], groups[words, False], strict=False)
    ]
    generator.shuffle(pairs)
    return pairs


@torch.no_grad()
def log_odds(model: str | Path, pairs: list[Pair]) -> torch.Tensor:
    """Return, for each pair, the chosen text's log-probability minus the rejected text's."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model, padding_side="right")
    tokenizer.pad_token = tokenizer.eos_token
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    ends = [pair[side] + tokenizer.eos_token for pair in pairs for side in ("chosen", "rejected")]
    sums = []
    for start in range(0, len(ends), 2 * PAIRS_AT_ONCE):
        texts = [PROMPT + end for end in ends[start : start + 2 * PAIRS_AT_ONCE]]
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        tokens, is_real = batch["input_ids"][:, 1:], batch["attention_mask"][:, 1:]
        logprobs = network(**batch).logits[:, :-1].log_softmax(-1).gather(-1, tokens[..., None])
        sums.append((logprobs[..., 0] * is_real).sum(1))  # The prompt's part cancels below.
    chosen, rejected = torch.cat(sums).view(-1, 2).T
    return chosen - rejected


def with_error(values: torch.Tensor) -> str:
    values = values.double()
    return f"{values.mean():.3f} ± {values.std() / len(values) ** 0.5:.3f}"


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder with Multi30k's train.en.gz")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1.0, help="times the number of pairs")
    options = parser.parse_args(arguments)
    pairs, count = pairs_of(options.data), scaled(HELD_OUT_PAIRS, options.scale, 2)
    held_out, training = pairs[:count], pairs[count:][: scaled(TRAINING_PAIRS, options.scale, 2)]
    began = time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        data, run, tuned = (str(Path(folder, name)) for name in ("pairs.jsonl", "run", "tuned"))
        Path(data).write_text("".join(f"{json.dumps(pair)}\n" for pair in training))
        train = ["train", "language-model", f"model={options.model}", *KEYS]
        for command in ([*train, "--data", data, "--out", run], ["export", run, tuned]):
            if status := truestep(command):
                raise SystemExit(status)
        say("Scoring the held-out pairs")
        before, after = log_odds(options.model, held_out), log_odds(tuned, held_out)
    results = {
        "training pairs": len(training),
        "held-out pairs": len(held_out),
        "accuracy before": with_error(before > 0),
        "accuracy after": with_error(after > 0),
        "gain": with_error((after > 0).int() - (before > 0).int()),
        "margins above 0": with_error(after > before),
        "seconds": round(time.perf_counter() - began),
    }
    print_table(list(results), [list(results.values())])
    job = {"model": options.model, "keys": KEYS}
    save(options.out, "preferences", job | results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
