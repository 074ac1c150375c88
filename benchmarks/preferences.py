"""The preference accuracy that DPO with LoRA gives a small model, through the recipe.

The pairs are made from short sentences of Multi30k. The prompt is the English sentence, and the
chosen answer is its German translation. The rejected answer has one article or preposition replaced
by another, which the model often can't tell. The held-out pairs come from Multi30k's validation and
test sets. The accuracy is the share of them whose chosen answer is likelier than the rejected one,
which needs no reference model.
"""

import gzip
import json
import random
import tempfile
import time
from pathlib import Path

from benchmarks.measuring import argument_parser, print_table, save, scaled
from truestep.cli import main as truestep

KINDS = [
    ["Ein", "Eine"],
    ["ein", "eine", "einen", "einem", "einer"],
    ["der", "die", "das", "dem", "den"],
    ["auf", "in", "mit", "an"],
]
MOST_WORDS, TRAINING_PAIRS, HELD_OUT_PAIRS = 8, 200, 100
KEYS = "lora=true", "lr=3e-4", "samples=0", "workers=0"


def sentences(folder: Path, *splits: str) -> list[tuple[str, str]]:
    def lines(name: str) -> list[str]:
        return gzip.decompress((folder / name).read_bytes()).decode().splitlines()

    sides = ([lines(f"{split}.{side}.gz") for side in ("de", "en")] for split in splits)
    return [pair for german, english in sides for pair in zip(german, english, strict=True)]


def pairs_of(translations: list[tuple[str, str]], count: int) -> list[dict[str, str]]:
    generator, pairs = random.Random(0), []
    for german, english in translations:
        words = german.split()
        places = [(i, kind) for i, word in enumerate(words) for kind in KINDS if word in kind]
        if places and max(len(words), len(english.split())) <= MOST_WORDS:
            place, kind = generator.choice(places)
            words[place] = generator.choice([word for word in kind if word != words[place]])
            prompt, chosen = f"English: {english}\nGerman:", " ".join(german.split())
            pairs.append(
                {"prompt": prompt, "chosen": f" {chosen}", "rejected": f" {' '.join(words)}"}
            )
    return generator.sample(pairs, count)


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="the folder with Multi30k's train.de.gz and so on")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--scale", type=float, default=1.0, help="times the number of pairs")
    options = parser.parse_args(arguments)
    held_out = sentences(options.data, "val", "test2016")
    english = {translation for _, translation in held_out}
    training = [pair for pair in sentences(options.data, "train") if pair[1] not in english]
    splits = {
        "train": pairs_of(training, scaled(TRAINING_PAIRS, options.scale)),
        "val": pairs_of(held_out, scaled(HELD_OUT_PAIRS, options.scale)),
    }
    with tempfile.TemporaryDirectory() as folder:
        data, run = Path(folder, "pairs"), Path(folder, "run")
        data.mkdir()
        for split, pairs in splits.items():
            (data / f"{split}.jsonl").write_text("".join(f"{json.dumps(p)}\n" for p in pairs))
        began, places = time.perf_counter(), ["--data", str(data), "--out", str(run)]
        if status := truestep(
            ["train", "language-model", f"model={options.model}", *KEYS, *places]
        ):
            raise SystemExit(status)
        seconds = round(time.perf_counter() - began)
        before = json.loads((run / "files" / "scores_before.json").read_text())
        after = json.loads((run / "summary.json").read_text())["eval"]
    results = {
        "training pairs": len(splits["train"]),
        "held-out pairs": len(splits["val"]),
        "accuracy before": round(before["chosen_likelier"], 3),
        "accuracy after": round(after["chosen_likelier"], 3),
        "margins above 0": round(after["accuracy"], 3),
        "seconds": seconds,
    }
    print_table(list(results), [list(results.values())])
    job = {"model": options.model, "keys": KEYS}
    save(options.out, "preferences", job | results, whole=options.scale >= 1)


if __name__ == "__main__":
    main()
