"""Small runs that a release trains, as fixtures for `tests/migrations/test_run_folders.py`.

With a release's source first on the path, this writes that release's folders:

    PYTHONPATH=RELEASE/src:tests python -m support.released_runs tests/migrations/runs/COMMIT
"""

import contextlib
import json
import pickle
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from support.picture_folders import write_classes
from support.toy_language import toy_splits, write_toy

STOP_STEP, LAST_STEP = 3, 6
"""Each run stops inside its first epoch. The release then goes on with a copy, to `LAST_STEP`."""

_CNN = "model=cnn image_size=4 batch_size=4 momentum=0 epochs=2"
_THOR = f"thor {_CNN} pad=1 thor.block_size=2"
COMMANDS = {
    "classify": f"classify {_CNN} optimizer=sgd lr=0.05 holdout=0.2",
    "deep": f"classify {_CNN} optimizer=sgd lr=0.05 crop=pad pad=1",
    "thor": _THOR,
    "segment": "segment model=test_resnet pretrained=false stages=2 head_width=2 image_size=16 "
    "shorter_side=16 optimizer=sgd momentum=0 batch_size=2 epochs=1 warmup_steps=1",
    "translate": "translate-gru embedding_width=4 encoder_width=4 width=4 batch_size=8 epochs=1 "
    "beam_size=1 max_length=8",
    "fewshot": "fewshot ways=2 queries=2 latents=2 tasks_per_epoch=16 val_tasks=2 test_tasks=2 "
    "batch_size=2 epochs=1 latent_steps=1 finetune_steps=1",
}
MINDCV_FILE = "model: resnet18\npretrained: true\nepoch_size: 5\ndecay_epochs: 5\n"
CONFIGS_ONLY = {
    "pretrained": "classify model=resnet18.a1_in1k pretrained=true",
    "preset": "thor preset=resnet50",
    "mindcv": "mindcv.yaml",
}


def write_data(name, root):
    """Write the data of the run `name`. None of it has a folder called `val`."""
    random = np.random.default_rng(0)
    root.mkdir()
    if name in ("classify", "thor"):
        write_classes(root, 10)
    elif name == "deep":
        for split, count in (("train", 10), ("dev", 2)):
            for label, level in (("dark", 1000), ("light", 3000)):
                (root / split / label).mkdir(parents=True)
                for number in range(count):
                    pixels = random.integers(level, level + 1000, (4, 4), dtype=np.uint16)
                    Image.fromarray(pixels).save(root / split / label / f"{number}.png")
    elif name == "segment":
        (root / "classes.txt").write_text("0 sky\n1 road\n")
        (root / "images").mkdir()
        (root / "masks").mkdir()
        for number in range(14):
            mask = random.integers(0, 2, (16, 20), dtype=np.uint8)
            Image.fromarray(mask).save(root / f"masks/{number}.png")
            Image.fromarray(mask * 200).save(root / f"images/{number}.png")
    elif name == "translate":
        write_toy(root, {"train": toy_splits()["train"][:30] * 2})
    else:
        keys = [f"x-{label}-{number}" for label in range(10) for number in range(3)]
        vectors = random.normal(size=(len(keys), 4)).astype(np.float32)
        content = {"keys": keys, "embeddings": vectors}
        (root / "train_embeddings.pkl").write_bytes(pickle.dumps(content))
    return root


def validation_items(recipe, data):
    """Return the names of the items that a recipe, which has read its data, validates on."""
    if hasattr(recipe, "corpus"):
        return [source for source, _ in recipe.corpus.validation.pairs]
    # The releases that write the fixtures call `Segment.dataset` "layout".
    if segments := getattr(recipe, "dataset", None) or getattr(recipe, "layout", None):
        return [pair.image.name for pair in segments.splits["val"]]
    if isinstance(recipe.splits, dict):
        return list(recipe.splits["val"].classes)
    return [Path(path).relative_to(data).as_posix() for path in recipe.splits.val.paths]


def logged_steps(run):
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [{key: row[key] for key in ("lr", "loss")} for row in rows if row["event"] == "step"]


def _write_run(name, command, run, scratch):
    from truestep.cli import main

    try:
        from truestep.recipes.runner.trained import TrainedRun
    except ImportError:
        from truestep.recipes.trained import TrainedRun

    data, longer = write_data(name, scratch / "data"), scratch / "longer"
    train = ["train", *command.split(), "--data", str(data), "--max-steps"]
    assert main([*train, str(STOP_STEP), "--out", str(run)]) == 0
    assert main([*train, str(LAST_STEP), "--out", str(shutil.copytree(run, longer))]) == 0
    recipe = TrainedRun(run).recipe
    recipe.read_data()
    expected = {"validation": validation_items(recipe, data), "steps": logged_steps(longer)}
    run.with_suffix(".json").write_text(json.dumps(expected, indent=1) + "\n")
    for path in (run / "report.html", run / "findings.json", *run.rglob(".lock")):
        path.unlink(missing_ok=True)
    config = run / "config.yaml"
    config.write_text(config.read_text().replace(str(data), "DATA"))


def _write_all(out):
    try:
        from truestep.recipes.runner.plan import make_plan

        commands = {name: COMMANDS[name] for name in ("classify", "segment", "translate")}
        commands["thor"] = f"{_THOR} edition=3"
    except ImportError:
        from truestep.recipes.plan import make_plan

        commands = COMMANDS
        for name, command in CONFIGS_ONLY.items():
            recipe, *keys = command.split()
            with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
                Path("mindcv.yaml").write_text(MINDCV_FILE)
                text = make_plan(recipe, keys).to_yaml()
            (out / name).mkdir(parents=True)
            (out / name / "config.yaml").write_text(text)
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as scratch:
            _write_run(name, command, out / name, Path(scratch))


if __name__ == "__main__":
    _write_all(Path(sys.argv[1]).resolve())
