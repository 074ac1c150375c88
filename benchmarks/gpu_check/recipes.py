"""Each built-in recipe for a few steps on made-up data: trained, resumed, scored and used."""

import math
import multiprocessing
import sys
import tempfile
import traceback
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.gpu_check.parts import report
from support.chat_model import write_model, write_pairs
from support.command import summary, truestep
from support.picture_folders import write_splits
from support.shapes import glyphs, write_scenes
from support.toy_language import write_toy

STEPS = 8
"""Enough for the sink to replay its graph, which it captures after three."""


def write_glyphs(folder: Path) -> Path:
    np.savez(folder / "glyphs.npz", train=glyphs(24), val=glyphs(4, seed=1), test=glyphs(8, seed=2))
    return folder


def write_colours(folder: Path) -> Path:
    return write_splits(folder, train=24)


def write_model_and_pairs(folder: Path) -> Path:
    write_model(folder / "model")
    return write_pairs(folder / "pairs")


class Trial(NamedTuple):
    """A recipe with its keys, its data, and an input for `predict`. {} is the data's folder."""

    words: str
    write_data: Callable[[Path], Path] | None = None
    predicted: str | None = None


_PICTURES = "image_size=32 batch_size=8"
_SCENES = "model=test_resnet pretrained=false head_width=8 shorter_side=48 image_size=48"
_TASKS = "ways=3 queries=3 latents=16 batch_size=6 val_tasks=6 test_tasks=12 tasks_per_epoch=60"
_WORDS = "model={}/model epochs=3 max_new_tokens=8 amp_level=auto"
_RED, _SCENE, _GERMAN = "{}/val/red/0.png", "{}/val/images/scene 0.png", "ein hund brot sieht ."

TRIALS = {
    "demo": Trial("demo"),
    "classify": Trial(
        f"classify model=resnet10t {_PICTURES} amp_level=auto erase=0.5 mixup=0.2 cutmix=1",
        write_colours,
        _RED,
    ),
    "classify, sink": Trial(f"classify model=cnn {_PICTURES} sink=true", write_colours),
    "thor": Trial(f"thor {_PICTURES} thor.refresh_steps=2", write_colours, _RED),
    "fewshot": Trial(
        f"fewshot {_TASKS} image_size=16 embedder.epochs=1 embedder.batch_size=16", write_glyphs
    ),
    "translate-gru": Trial(
        "translate-gru embedding_width=24 encoder_width=16 width=32 batch_size=16 amp_level=auto",
        write_toy,
        _GERMAN,
    ),
    "translate-transformer": Trial(
        "translate-transformer layers=1 width=32 heads=2 feed_forward_width=32 amp_level=auto",
        write_toy,
        _GERMAN,
    ),
    "segment": Trial(f"segment {_SCENES} amp_level=auto", write_scenes, _SCENE),
    "segment, deterministic": Trial(f"segment {_SCENES} deterministic=true", write_scenes),
    "language-model": Trial(f"language-model {_WORDS}", write_model_and_pairs, "Hund ="),
    "language-model, LoRA": Trial(
        f"language-model {_WORDS} lora=true dtype=bfloat16", write_model_and_pairs
    ),
}


def run(name: str, device: str) -> None:
    trial = TRIALS[name]
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "data"), Path(folder, "run")
        data.mkdir()
        source = ["--data", trial.write_data(data)] if trial.write_data else []
        words = [word.format(data) for word in trial.words.split()]
        command = "train", *words, f"device={device}", *source, "--out", out
        said = "".join(truestep(*command, "--max-steps", n).text for n in (2, STEPS))
        ended = summary(out)
        assert ended["step"] == STEPS, said
        assert (ended["device"] == "cpu") == (device == "cpu"), f"it ran on {ended['device']}"
        scores = [value for value in ended["eval"].values() if isinstance(value, float)]
        assert scores and all(map(math.isfinite, scores)), ended["eval"]
        assert device == "cpu" or "run eagerly" not in said, said
        if trial.predicted:
            assert truestep("predict", out, trial.predicted.format(data)).out.strip()


def main(device: str) -> int:
    found = dict.fromkeys(TRIALS, "not run")
    # A fault on a GPU spoils its process. Each trial is a fork of one that has never used CUDA.
    forks = multiprocessing.get_context("forkserver")
    forks.set_forkserver_preload(["torch._dynamo", "truestep.recipes.classify"])
    for name in TRIALS:
        with ProcessPoolExecutor(1, forks) as pool:
            error = pool.submit(run, name, device).exception()
        if error:
            traceback.print_exception(error)
        found[name] = f"failed: {error!r}" if error else "passed"
        report(found)
    return 0 if set(found.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
