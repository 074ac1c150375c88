"""Kill a run with SIGKILL at random moments, and compare how it ends with an unbroken run.

    python -m benchmarks.soak [--kills 200] [--seed 0]

The run shuffles, drops out, augments with torch, NumPy and `random`, mixes batches, accumulates,
overflows in fp16, and saves every third step. Each restart has another number of workers.
"""

import argparse
import json
import multiprocessing
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import truestep as ts
from truestep.checkpoint import read_weights

CLASSES = 5


class Noisy(Dataset):
    def __init__(self):
        self.images = torch.randn(150, 3, 8, 8, generator=torch.Generator().manual_seed(0))

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = self.images[index].roll(np.random.randint(3), 1) + 0.1 * torch.randn(3, 8, 8)
        return image.flip(2) if random.random() < 0.5 else image, index % CLASSES


def mixup(samples):
    images, labels = default_collate(samples)
    share, labels = np.random.beta(0.4, 0.4), nn.functional.one_hot(labels, CLASSES).float()
    return images.lerp(images.flip(0), share), labels.lerp(labels.flip(0), share)


def train(folder, workers):
    multiprocessing.set_start_method("fork", force=True)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(288, CLASSES),
    )
    trainer = ts.create_trainer(
        network,
        nn.CrossEntropyLoss(),
        torch.optim.AdamW(network.parameters()),
        amp_level="O2",
        amp_dtype="float16",
        loss_scale=ts.DynamicLossScale(2**18, growth_interval=4),
        gradient_accumulation_steps=2,
        clip_grad=True,
        ema=ts.EMA(0.9, ramp_updates=10),
        lr_schedule=lambda update: 0.01 / (1 + update / 20),
        device="cpu",
    )
    trainer.train(
        4,
        DataLoader(Noisy(), 6, shuffle=True, num_workers=workers, collate_fn=mixup),
        eval_data=DataLoader(Noisy(), 75),
        callbacks=[
            ts.JsonLinesLog(folder / "metrics.jsonl"),
            ts.Checkpoint(folder / "checkpoints", every_steps=3, keep=1),
        ],
    )


def attempt(folder, workers, seconds=None):
    """Start the run, and kill it after that long. Returns whether it finished first."""
    processes = multiprocessing.get_context("forkserver")
    process = processes.Process(target=train, args=(folder, workers))
    process.start()
    process.join(seconds)
    process.kill()
    process.join()
    if process.exitcode not in (0, -9):
        raise RuntimeError(f"A restart in {folder} failed with exit code {process.exitcode}.")
    return process.exitcode == 0


def outcome(folder):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    logged = ("event", "step", "loss", "skipped", "loss_scale", "lr", "grad_norm", "eval")
    return {
        "log": [[row.get(key) for key in logged] for row in rows if row["event"] != "resume"],
        "weights": {k: v.numpy().tobytes() for k, v in read_weights(folder).items()},
        "EMA": {k: v.numpy().tobytes() for k, v in read_weights(folder, ema=True).items()},
    }


def soak(folder, kills, seed):
    """Break runs, one after another, until that many kills are spent. Raises if one differs."""
    attempt(folder / "warm-up", 0)
    started = time.monotonic()
    attempt(folder / "unbroken", 1)
    duration, expected = time.monotonic() - started, outcome(folder / "unbroken")
    counts = Counter({"overflows in a run": sum(row[3] is True for row in expected["log"])})
    draw = random.Random(seed)
    while counts["kills"] < kills:
        counts["runs"] += 1
        run, started = folder / f"run-{counts['runs']}", time.monotonic()
        while not attempt(
            run,
            workers=draw.randint(0, 2),
            seconds=draw.uniform(0, duration / 2) if counts["kills"] < kills else None,
        ):
            counts["kills"] += 1
            counts["kills during a save"] += any(run.glob("checkpoints/.*-step-*"))
        duration = min(duration, time.monotonic() - started)  # The machine may have got quieter.
        for part, values in outcome(run).items():
            if values != expected[part]:
                raise AssertionError(f"The {part} of {run} and of the unbroken run differ.")
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["truestep.training.factory", "torch._dynamo"])
    with tempfile.TemporaryDirectory() as folder:
        counts = soak(Path(folder), options.kills, options.seed)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    print("Every restart worked. Weights, EMA and logs equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
