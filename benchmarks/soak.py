"""Break a run at random moments, and compare how it ends with an unbroken run.

    python -m benchmarks.soak [--kills 100] [--faults 1000] [--seed 0]
    python -m benchmarks.soak --store seaweedfs --kills 100 --faults 0

The run shuffles, drops out, augments with torch, NumPy and `random`, mixes batches, accumulates,
overflows in fp16, and saves every third step. After a SIGKILL it starts again with another number
of workers. After one of the other faults, which are exceptions, signals and write errors, it goes
on with the same trainer or with a new one.

With `--store` the checkpoints and the log go to an S3 server on loopback, in parts. Each start is
then that of a new machine: its disk is empty, and it waits for the last one's lease to expire.
"""

import argparse
import contextlib
import dataclasses
import difflib
import faulthandler
import json
import logging
import multiprocessing
import os
import random
import re
import signal
import tempfile
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import truestep as ts
from benchmarks import stores
from benchmarks.soak_faults import FAULTS
from truestep.checkpoint import Mirror, open_storage, read_weights
from truestep.checkpoint.storage import lease, machine, objects

STEPS, LOG = 52, "metrics.jsonl"
UNFINISHED = 3
"""The exit code of a process that has had its faults."""
HANG_SECONDS = 120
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


def new_trainer(ballast):
    torch.manual_seed(0)
    network = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.Flatten(),
        nn.Dropout(0.2),
        nn.Linear(288, CLASSES),
    )
    if ballast:  # 11 MiB, which are uploaded in three parts.
        network.register_buffer("ballast", torch.randint(256, (11 * 2**20,), dtype=torch.uint8))
    return ts.create_trainer(
        network,
        nn.CrossEntropyLoss(),
        torch.optim.AdamW(network.parameters()),
        amp_level="O2",
        amp_dtype="float16",
        loss_scale=ts.DynamicLossScale(2**18, growth_interval=4),
        gradient_accumulation_steps=2,
        clip_grad=True,
        ema=ts.EMA(0.9, ramp_updates=10),
        split_on_oom=False,  # Smaller batches would give other bits than the unbroken run's.
        lr_schedule=lambda update: 0.01 / (1 + update / 20),
        device="cpu",
    )


@dataclasses.dataclass
class Life:
    """One process of a run.

    Attributes:
        run: The run's folder or URL.
        notes: The file that gets a line for each fault that has struck.
    """

    run: Path | str
    notes: Path
    workers: int = 0
    faults: int = 0
    seed: float = 0
    step_seconds: float = 0

    def __call__(self, disk):
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(1)
        faulthandler.enable()
        logging.disable(logging.WARNING)
        warnings.filterwarnings("error", "A checkpoint is damaged")
        os.chdir(disk)
        tempfile.tempdir = disk
        if remote := isinstance(self.run, str):
            machine.machine_id = lambda: Path(disk).name
            lease.LEASE_SECONDS, objects.PART_BYTES = 1.0, 5 * 2**20
        draw, trainer = random.Random(self.seed), new_trainer(remote)
        for _ in range(self.faults):
            kind = draw.choice(list(FAULTS))
            fault = FAULTS[kind](draw, self.step_seconds)
            try:
                return self._train(trainer, [fault])
            except fault.ends_in:
                if not fault.has_struck:
                    raise
            finally:
                fault.undo.close()
                with self.notes.open("a") as notes:
                    notes.write(f"{kind}\n" * fault.has_struck)
            trainer = new_trainer(remote) if draw.random() < 0.5 else trainer
        if self.faults:
            raise SystemExit(UNFINISHED)
        self._train(trainer, [])

    def _train(self, trainer, faults):
        folder, store = self.run, None
        if isinstance(self.run, str):
            mirror = Mirror(open_storage(self.run), [LOG])
            mirror.fetch()
            folder, store = mirror.path, mirror.store
        saving = ts.Checkpoint(
            f"{self.run}/checkpoints", every_steps=3, keep=1, before_commit=store
        )
        trainer.train(
            4,
            DataLoader(Noisy(), 6, shuffle=True, num_workers=self.workers, collate_fn=mixup),
            eval_data=DataLoader(Noisy(), 75),
            callbacks=[ts.JsonLinesLog(folder / LOG), saving, *faults],
        )

    def attempt(self, seconds=None):
        """Start the process on an empty disk, and kill it after that long. Gives its exit code."""
        with tempfile.TemporaryDirectory(dir=self.notes.parent, ignore_cleanup_errors=True) as disk:
            process = multiprocessing.get_context("forkserver").Process(target=self, args=[disk])
            process.start()
            process.join(seconds or HANG_SECONDS)
            if seconds is None and process.is_alive():
                os.kill(process.pid, signal.SIGABRT)  # It prints where each of its threads is.
                process.join()
            process.kill()
            process.join()
        if process.exitcode not in (0, UNFINISHED, -9):
            raise RuntimeError(f"{self} failed with exit code {process.exitcode}.")
        return process.exitcode


def outcome(run):
    with open_storage(run).reading(LOG) as path:
        rows = [json.loads(line) for line in path.read_text().splitlines()]
    logged = ("event", "step", "loss", "skipped", "loss_scale", "lr", "grad_norm", "eval")
    return {
        "log": [[row.get(key) for key in logged] for row in rows if row["event"] != "resume"],
        "weights": {k: v.numpy().tobytes() for k, v in read_weights(run).items()},
        "EMA": {k: v.numpy().tobytes() for k, v in read_weights(run, ema=True).items()},
    }


def soak(folder, kills, seed, faults=0, s3=None):
    """Break runs, one after another, until the kills and faults are spent. Raises if one differs.

    With `s3`, a client of the server, the runs are in its bucket.
    """
    notes = folder / "faults"
    notes.touch()
    place = (lambda name: f"s3://runs/{name}") if s3 else folder.joinpath
    Life(folder / "warm-up", notes).attempt()
    started = time.monotonic()
    Life(place("unbroken"), notes, workers=1).attempt()
    duration, expected = time.monotonic() - started, outcome(place("unbroken"))
    counts = Counter({"overflows in a run": sum(row[3] is True for row in expected["log"])})
    draw, struck = random.Random(seed), []
    while counts["kills"] < kills or len(struck) < faults:
        counts["runs"] += 1
        run, code, started = place(f"run-{counts['runs']}"), None, time.monotonic()
        while code != 0:
            left = min(max(faults - len(struck), 0), 10)
            # Kills keep pace with the other faults.
            kill = counts["kills"] < kills * (len(struck) + 1) / (faults + 1)
            life = Life(run, notes, draw.randint(0, 2), left, draw.random(), duration / STEPS)
            code = life.attempt(draw.uniform(0, duration / 2) if kill else None)
            struck = notes.read_text().splitlines()
            if code == -9:
                counts.update(["kills", *_interrupted(run, s3)])
        duration = min(duration, time.monotonic() - started)  # The machine may have got quieter.
        _compare(outcome(run), expected, run)
    return counts + Counter({"other faults": len(struck)}) + Counter(sorted(struck))


def _compare(found, expected, run):
    if parts := [part for part in expected if found[part] != expected[part]]:
        logs = ([str(row) for row in each["log"]] for each in (expected, found))
        rows = difflib.unified_diff(*logs, "unbroken", str(run), lineterm="")
        title = f"{run} and the unbroken run differ in: {', '.join(parts)}."
        raise AssertionError("\n".join([title, *rows]))


def _interrupted(run, s3):
    names = open_storage(f"{run}/checkpoints").names() if s3 is None else _names(run, s3)
    if any(re.fullmatch(r"\..*-step-\d{8}", name) for name in names):
        yield "kills during a save"
    if s3 and s3.list_multipart_uploads("runs"):
        yield "kills inside an upload in parts"


def _names(run, s3):
    return [Path(name).name for name in s3.find(f"{run}/checkpoints")]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--faults", type=int, default=1000, help="beside the kills")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--store", choices=stores.SERVERS, help="an S3 server, in place of a disk")
    options = parser.parse_args()
    warm = ["truestep.training.factory", "torch._dynamo", "benchmarks.soak_faults"]
    warm += ["truestep.callbacks.checkpoint", "truestep.callbacks.logs"]
    multiprocessing.set_forkserver_preload([*warm, "s3fs"] if options.store else warm)
    server = stores.s3_server(options.store) if options.store else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, server as s3:
        counts = soak(Path(folder), options.kills, options.seed, options.faults, s3)
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    print("Every restart worked. Weights, EMA and logs equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
