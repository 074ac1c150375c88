"""How soon THOR and Adam reach the best training loss that momentum reaches in ten epochs.

The training loss is the mean over the last epoch's worth of steps. Each optimizer's rate is the
best of five on seed 0, and is then used for all seeds. Time is the process's CPU time on one
thread, which other work on the machine disturbs least.
"""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import fmean

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder
from torchvision.transforms import ToTensor

import truestep as ts
from benchmarks.measuring import argument_parser, print_table, save, say
from truestep.recipes.classify.models import build_model

BATCH_SIZE = 128
EPOCHS = 10
SEEDS = 3
MODELS = ("cnn", "cnn_nobn")
OPTIMIZERS: dict[str, Callable[[nn.Module, float], Optimizer]] = {
    "momentum": lambda network, lr: torch.optim.SGD(network.parameters(), lr, momentum=0.9),
    "THOR": ts.THOR,
    "Adam": lambda network, lr: torch.optim.Adam(network.parameters(), lr),
}
# The likeliest come first, because a rate's trial ends once it can no longer win.
RATES = {
    "momentum": (0.01, 0.03, 0.003, 0.1, 0.001),
    "THOR": (0.01, 0.03, 0.003, 0.1, 0.001),
    "Adam": (0.003, 0.001, 0.01, 0.0003, 0.03),
}


@dataclass(frozen=True)
class Run:
    """A run up to its lowest training loss. One that had a target stopped on reaching it."""

    lr: float
    loss: float
    steps: int
    seconds: float
    reached: bool
    accuracy: float

    def rank(self) -> tuple[float, float]:
        return self.steps if self.reached else math.inf, self.loss


class _Stopwatch(ts.Callback):
    """Keeps the time and the weights of the lowest loss so far, and stops at the target."""

    def __init__(self, window: int, target: float) -> None:
        self.window, self.target = window, target
        self.losses: list[float] = []
        self.loss, self.steps, self.seconds = math.inf, 0, 0.0
        self.weights: dict[str, torch.Tensor] = {}

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        self.start = time.process_time()

    def on_step_end(self, trainer: ts.Trainer, result: ts.StepResult) -> None:
        self.losses.append(float(result.loss))
        loss = fmean(self.losses[-self.window :])
        if len(self.losses) >= self.window and loss < self.loss:
            self.loss, self.steps = loss, len(self.losses)
            self.seconds = time.process_time() - self.start
            self.weights = {k: v.clone() for k, v in trainer.network.state_dict().items()}
        if self.loss <= self.target or not math.isfinite(loss):
            trainer.stop()


@dataclass(frozen=True)
class Contest:
    model: str
    train: TensorDataset
    val: TensorDataset
    epochs: int

    def run(
        self, name: str, lr: float, seed: int, target: float, max_steps: int | None = None
    ) -> Run:
        images, labels = self.train.tensors
        torch.manual_seed(seed)
        network = build_model(
            self.model,
            int(labels.max()) + 1,
            channels=3,
            image_size=images.shape[-1],
            pretrained=False,
            arguments={},
        )
        optimizer = OPTIMIZERS[name](network, lr)
        trainer = ts.create_trainer(
            network, nn.CrossEntropyLoss(), optimizer, {"top_1_accuracy"}, device="cpu", seed=seed
        )
        data = DataLoader(self.train, BATCH_SIZE, shuffle=True, drop_last=True)
        watch = _Stopwatch(len(data), target)
        trainer.train(self.epochs, data, callbacks=[watch], max_steps=max_steps)
        network.load_state_dict(watch.weights or network.state_dict())
        accuracy = trainer.eval(DataLoader(self.val, BATCH_SIZE))["top_1_accuracy"]
        run = Run(lr, watch.loss, watch.steps, watch.seconds, watch.loss <= target, accuracy)
        say(f"{self.model}, {name}, seed {seed}: {run}")
        return run

    def tuned(self, name: str, targets: list[float]) -> dict[str, list[Run]]:
        """A trial of each rate on seed 0, and the best rate's run on each seed."""
        trials: list[Run] = []
        for lr in RATES[name]:
            to_beat = min((trial.steps for trial in trials if trial.reached), default=None)
            trials.append(self.run(name, lr, 0, targets[0], to_beat))
        best = min(trials, key=Run.rank)
        others = [self.run(name, best.lr, seed, targets[seed]) for seed in range(1, len(targets))]
        return {"trials": trials, "seeds": [best, *others]}


def read(data: Path) -> tuple[TensorDataset, TensorDataset]:
    """Both splits in memory, standardised by the training images."""
    splits = [ImageFolder(data / split, ToTensor()) for split in ("train", "val")]
    images = [torch.stack([image for image, _ in split]) for split in splits]
    std, mean = torch.std_mean(images[0], (0, 2, 3), keepdim=True)
    train, val = (
        TensorDataset((x - mean) / std, torch.tensor(split.targets))
        for x, split in zip(images, splits, strict=True)
    )
    return train, val


def describe(runs: list[Run], baseline: list[Run]) -> list[str]:
    """A cell for each figure, which lists the seeds."""
    cells = []
    for run, base in zip(runs, baseline, strict=True):
        if run.reached or run is base:
            steps = f"{run.steps} ({run.steps / base.steps:.2f}x)"
            seconds = f"{run.seconds:.1f} ({run.seconds / base.seconds:.2f}x)"
        else:
            steps = seconds = "not reached"
        cells.append((f"{run.loss:.3f}", steps, seconds, f"{run.accuracy:.1%}"))
    return [", ".join(column) for column in zip(*cells, strict=True)]


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("data", type=Path, help="CIFAR-10 as class folders in train/ and val/")
    parser.add_argument("--epochs", type=int, default=EPOCHS)
    parser.add_argument("--seeds", type=int, default=SEEDS)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    train, val = read(options.data)

    rows, results = [], {}
    for model in MODELS:
        contest = Contest(model, train, val, options.epochs)
        runs = {"momentum": contest.tuned("momentum", [0.0] * options.seeds)}
        baseline = runs["momentum"]["seeds"]
        for name in ("THOR", "Adam"):
            runs[name] = contest.tuned(name, [run.loss for run in baseline])
        for name, found in runs.items():
            rows.append((model, name, found["seeds"][0].lr, *describe(found["seeds"], baseline)))
            results[f"{model} {name}"] = {key: list(map(asdict, found[key])) for key in found}
    headings = ["Network", "Optimizer", "Rate", "Loss", "Steps", "CPU seconds", "Validation top-1"]
    print_table(headings, rows)
    whole = (options.epochs, options.seeds) == (EPOCHS, SEEDS)
    save(options.out, "thor", {"training_images": len(train), **results}, whole=whole)


if __name__ == "__main__":
    main()
