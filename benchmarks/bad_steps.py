"""Whether `truestep explain` finds planted samples, and what `skip_spikes=10` does to the demo.

It spoils samples among 5,000 of the demo's pictures, trains the demo's network, and explains the
step of the last epoch that each falls in. A PNG file can be neither huge nor NaN, so the three
faults are planted in .npy files, which a recipe of its own reads. The wrong label is also planted
in a folder of PNG files, for the demo itself. The wrong label is drawn at random, so it may be one
that the network finds less surprising than some right one.
"""

import contextlib
import io
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision.datasets import DatasetFolder

import truestep as ts
from benchmarks.measuring import argument_parser, print_table, save
from truestep.cli import main as truestep
from truestep.recipes.classify.models import build_model
from truestep.recipes.classify.packed import read_idx
from truestep.recipes.demo.recipe import SHIPPED

COUNT, BATCH_SIZE, EPOCHS = 5000, 64, 3
FAULTS = ("mislabelled", "huge", "NaN")


class Arrays(ts.Recipe[ts.Settings]):
    """The demo's network, on class folders of .npy files."""

    def build_network(self, *, pretrained: bool) -> nn.Module:
        return build_model("cnn", 10, channels=1, image_size=28, pretrained=False, arguments={})

    def build_loss(self) -> nn.Module:
        return nn.CrossEntropyLoss()

    def build_optimizer(self, network: nn.Module) -> torch.optim.Optimizer:
        return torch.optim.AdamW(network.parameters(), self.settings.lr)

    def train_data(self) -> DataLoader[Any]:
        files = DatasetFolder(self.data_path(), np.load, (".npy",))
        return DataLoader(files, self.settings.batch_size, shuffle=True)


def command(*arguments: object) -> str:
    with contextlib.redirect_stdout(io.StringIO()) as out:
        if status := truestep(list(map(str, arguments))):
            sys.exit(status)
    return out.getvalue()


def planted_pictures(seed: int) -> Iterator[tuple[str, Tensor, str | None]]:
    """Each picture's class folder and file stem, its pixels, and the fault that it is to get."""
    pixels = read_idx(SHIPPED / "train-images-idx3-ubyte.gz", 3)
    labels = read_idx(SHIPPED / "train-labels-idx1-ubyte.gz", 1).tolist()
    draw = np.random.default_rng(seed)
    faults = dict(zip(draw.choice(COUNT, 3, replace=False).tolist(), FAULTS, strict=True))
    for index in range(COUNT):
        shift = draw.integers(1, 10) if faults.get(index) == "mislabelled" else 0
        yield f"{(labels[index] + shift) % 10}/{index:04d}", pixels[index], faults.get(index)


def write_data(root: Path, seed: int) -> dict[str, str]:
    """Returns the stem of each fault's file."""
    planted = {}
    for stem, pixels, fault in planted_pictures(seed):
        values = pixels.numpy()[None] / np.float32(255)
        values *= 1000 if fault == "huge" else 1
        values[0, 14, 14] += np.nan if fault == "NaN" else 0
        for folder in ("npy", "png/train", "png/val"):
            (root / folder / stem).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / "npy" / stem, values)
        for split in ("train", "val") if int(stem[2:]) < 100 else ("train",):
            Image.fromarray(pixels.numpy()).save(root / "png" / split / f"{stem}.png")
        planted |= {fault: stem} if fault else {}
    return planted


def rank_of(stem: str, run: Path, files: Path, seed: int) -> tuple[int, int, str]:
    """The file's step in the last epoch, its rank there, and the name that it is given."""
    index = sorted(files.glob("*/*")).index(next(files.glob(f"{stem}.*")))
    network = nn.Linear(1, 1)
    trainer = ts.create_trainer(network, None, torch.optim.SGD(network.parameters()), seed=seed)
    data: DataLoader[Any] = DataLoader(range(COUNT), BATCH_SIZE, shuffle=True)  # type: ignore[arg-type]
    steps = range(trainer.count_steps(EPOCHS, data), 0, -1)
    step = next(step for step in steps if index in trainer.samples_of(step, data))
    found = json.loads(command("explain", run, "--step", step, "--json", "--trust-code"))
    assert found["matches_log"], "the step was not run again as it first ran"
    names = [sample["name"] for sample in found["samples"]]
    name = next(name for name in names if stem in name)
    return step, names.index(name) + 1, name


def explain_planted(root: Path, seed: int) -> Iterator[tuple[Any, ...]]:
    planted = write_data(root, seed)
    settings = [f"epochs={EPOCHS}", f"batch_size={BATCH_SIZE}", f"seed={seed}"]
    settings += ["lr=3e-3", "skip_spikes=10"]
    runs = {
        "npy": ([f"{__file__}:Arrays"], "npy", FAULTS),
        "png": (["demo", "drop_last=false"], "png/train", FAULTS[:1]),
    }
    for kind, (recipe, files, faults) in runs.items():
        run = root / f"run-{kind}"
        command("train", *recipe, *settings, "--data", root / kind, "--out", run)
        for fault in faults:
            yield seed, fault, *rank_of(planted[fault], run, root / files, seed)


def demo(run: Path, seed: int, *settings: str) -> tuple[int, int, float]:
    """Its steps, how many were skipped, and its accuracy."""
    command("train", "demo", f"seed={seed}", *settings, "--out", run)
    summary = json.loads((run / "summary.json").read_text())
    skipped = sum(epoch["skipped"] for epoch in summary["history"])
    return summary["step"], skipped, round(summary["eval"]["top_1_accuracy"], 4)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    parser.add_argument("--only", choices=["planted", "demo"])
    options = parser.parse_args()
    ranks: list[tuple[Any, ...]] = []
    demos: list[tuple[Any, ...]] = []
    for seed in options.seeds:
        with tempfile.TemporaryDirectory() as scratch:
            root = Path(scratch)
            if options.only != "demo":
                ranks += explain_planted(root, seed)
            if options.only != "planted":
                *_, plain = demo(root / "plain", seed)
                demos.append((seed, *demo(root / "skipping", seed, "skip_spikes=10"), plain))
    print_table(["Seed", "Planted", "Step", "Rank", "Named as"], ranks)
    print_table(["Seed", "Steps", "Skipped", "Accuracy", "Without skip_spikes"], demos)
    save(options.out, "bad_steps", {"planted": ranks, "demo": demos}, whole=not options.only)


if __name__ == "__main__":
    main()
