"""Break a run at random moments, and compare how it ends with an unbroken run.

    python -m benchmarks.soak [--kills 100] [--faults 1000] [--seed 0]
    python -m benchmarks.soak --store seaweedfs --kills 100 --faults 0
    python -m benchmarks.soak --store seaweedfs --kills 0 --faults 0 --freezes 40

The run shuffles, drops out, augments with torch, NumPy and `random`, mixes batches, accumulates,
overflows in fp16, and saves every third step. After a SIGKILL it starts again with another number
of workers. After one of the other faults, which are exceptions, signals and write errors, it goes
on with the same trainer or with a new one.

With `--store` the checkpoints and the log go to an S3 server on loopback, in parts. Each start is
then that of a new machine: its disk is empty, its clock is up to ten minutes off, and it waits for
the last one's lease to expire. `--freezes` stops a writer with SIGSTOP between a check of its lease
and a change to a checkpoint or to the log, starts a successor, and wakes the writer before, during
or after the successor's run. Whenever all processes have ended or are frozen, every checkpoint in
the store must be whole, and the log must have each step up to the newest checkpoint once.
"""

import argparse
import contextlib
import dataclasses
import difflib
import faulthandler
import itertools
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
import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

import truestep as ts
from benchmarks import stores
from benchmarks.soak_faults import FAULTS
from truestep.checkpoint import InUse, Mirror, open_storage, read_weights
from truestep.checkpoint.format import Reader
from truestep.checkpoint.storage import client, lease, machine, object_calls
from truestep.checkpoint.store import Store

STEPS, LOG = 52, "metrics.jsonl"
UNFINISHED = 3
"""The exit code of a process that has had its faults."""
REFUSED = 4
"""The exit code of a process that has lost the lease to another, or never got it."""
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
        freezes_at: Before which of its changes to the store the process freezes.
        freezes_in: Whether the changes to the "checkpoints" count for that, or those to the "log".
        has_rivals: Whether another process of the run may be alive.
    """

    run: Path | str
    notes: Path
    workers: int = 0
    faults: int = 0
    seed: float = 0
    step_seconds: float = 0
    freezes_at: int | None = None
    freezes_in: str = "checkpoints"
    has_rivals: bool = False

    def __call__(self, disk):
        multiprocessing.set_start_method("fork", force=True)
        torch.set_num_threads(1)
        os.chdir(disk)
        os.dup2(os.open("stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        faulthandler.enable(2)
        logging.disable(logging.WARNING)
        warnings.filterwarnings("error", "A checkpoint is damaged")
        tempfile.tempdir, draw = disk, random.Random(self.seed)
        if isinstance(self.run, str):
            machine.machine_id = lambda: Path(disk).name
            lease.LEASE_SECONDS, object_calls.PART_BYTES = 1.0, 5 * 2**20
            true_time, skew = time.time, draw.uniform(-600, 600)
            time.time = lambda: true_time() + skew
        if self.freezes_at is not None:
            self._arrange_freeze()
        try:
            self._live(draw)
        except (ts.CheckpointError, UserWarning) as error:
            # A process that froze as it resumed may find that its checkpoint has been pruned.
            if Path("frozen").exists() or (self.has_rivals and isinstance(error, InUse)):
                raise SystemExit(REFUSED) from None
            raise

    def _arrange_freeze(self):
        """Freeze inside the store's client, which is called after the lease has been checked."""
        left, once = itertools.count(self.freezes_at, -1), client.Client.once

        def freezing(call, method, *args, **options):
            if self.freezes_in == "log":  # The lease's requests are not counted.
                counts = method in ("put_file", "cp_file") and call.root == self.run[len("s3://") :]
            else:
                is_change = method in ("pipe_file", "put_file", "cp_file", "rm_file")
                counts = is_change and call.root.endswith("checkpoints")
            if counts and next(left) == 0:
                Path("frozen").touch()
                os.kill(os.getpid(), signal.SIGSTOP)
            return once(call, method, *args, **options)

        client.Client.once = freezing

    def _live(self, draw):
        trainer = new_trainer(remote := isinstance(self.run, str))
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
        if not isinstance(self.run, str):
            return self._train_in(self.run, None, trainer, faults)
        storage = open_storage(self.run)
        with storage.held() if self.has_rivals else contextlib.nullcontext():
            mirror = Mirror(storage, [LOG])
            mirror.fetch()
            return self._train_in(mirror.path, mirror.store, trainer, faults)

    def _train_in(self, folder, store, trainer, faults):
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
        """Start the process, and kill it after that long. Gives its exit code."""
        with contextlib.closing(Started(self)) as started:
            if seconds is None or started.wait(seconds):
                started.wait_until_still()
            return started.end()


class Started:
    """A `Life`'s process, on an empty disk."""

    def __init__(self, life):
        self.life = life
        self._disk = tempfile.TemporaryDirectory(dir=life.notes.parent, ignore_cleanup_errors=True)
        context = multiprocessing.get_context("forkserver")
        self._process = context.Process(target=life, args=[self._disk.name])
        self._process.start()
        self._is_woken = self._has_hung = False

    @property
    def is_frozen(self):
        if self._is_woken or not Path(self._disk.name, "frozen").exists():
            return False
        return psutil.Process(self._process.pid).status() == psutil.STATUS_STOPPED

    def wake(self):
        self._is_woken = True
        os.kill(self._process.pid, signal.SIGCONT)

    def wait(self, seconds):
        """Wait that long at most for the process to end or freeze. Gives whether it has."""
        deadline = time.monotonic() + seconds
        while self._process.is_alive() and not self.is_frozen:
            if (left := deadline - time.monotonic()) <= 0:
                return False
            self._process.join(min(left, 0.05))
        return True

    def wait_until_still(self):
        if not self.wait(HANG_SECONDS):
            self._has_hung = True
            os.kill(self._process.pid, signal.SIGABRT)  # It prints where each of its threads is.
            self._process.join(HANG_SECONDS)
            self.end()

    def end(self):
        """Kill the process if it lives, and give its exit code, or raise with its stderr."""
        self._process.kill()
        self._process.join()
        if self._has_hung or self._process.exitcode not in (0, UNFINISHED, REFUSED, -9):
            hung = f"was aborted after {HANG_SECONDS} s, and " if self._has_hung else ""
            file = Path(self._disk.name, "stderr")
            said = file.read_text(errors="replace") if file.exists() else ""
            code = self._process.exitcode
            raise RuntimeError(f"{self.life} {hung}failed with exit code {code}:\n{said}")
        return self._process.exitcode

    def close(self):
        self._process.kill()
        self._process.join()
        self._disk.cleanup()


def log_rows(run):
    with open_storage(run).reading(LOG) as path:
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]]


def outcome(run):
    rows = log_rows(run)
    logged = ("event", "step", "loss", "skipped", "loss_scale", "lr", "grad_norm", "eval")
    return {
        "log": [[row.get(key) for key in logged] for row in rows if row["event"] != "resume"],
        "weights": {k: v.numpy().tobytes() for k, v in read_weights(run).items()},
        "EMA": {k: v.numpy().tobytes() for k, v in read_weights(run, ema=True).items()},
    }


def soak(folder, kills, seed, faults=0, s3=None, freezes=0):
    """Break runs, one after another, until all the faults are spent. Raises if one differs.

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
    while counts["freezes"] < freezes:
        counts["runs"] += 1
        _freeze_and_wake(run := place(f"run-{counts['runs']}"), notes, draw, counts, freezes)
        _compare(outcome(run), expected, run)
        counts["retired names"] += sum(name.startswith(".retired") for name in _names(run, s3))
    return counts + Counter({"other faults": len(struck)}) + Counter(sorted(struck))


def _freeze_and_wake(run, notes, draw, counts, freezes):
    """Take a run to its end with writers that freeze, of which several may be frozen at once."""
    frozen, awake, has_finished, newest = [], [], False, 0
    with contextlib.ExitStack() as stack:
        while frozen or not has_finished:
            if not has_finished:
                place, changes = ("log", 12) if counts["freezes"] % 2 else ("checkpoints", 60)
                at = draw.randrange(changes) if counts["freezes"] < freezes else None
                life = Life(run, notes, seed=draw.random(), has_rivals=True)
                life.freezes_at, life.freezes_in = at, place
                awake.append(Started(life))
                stack.callback(awake[0].close)
            for sleeper in [each for each in frozen if has_finished or draw.random() < 0.5]:
                is_late = has_finished or awake[0].wait(draw.uniform(0, 5))
                counts[f"wakes {'after' if is_late else 'during'} the successor's run"] += 1
                frozen.remove(sleeper)
                awake.append(sleeper)
                sleeper.wake()
            while awake:
                (started := awake.pop()).wait_until_still()
                if started.is_frozen:
                    frozen.append(started)
                    counts.update(["freezes", f"freezes in the {started.life.freezes_in}"])
                else:
                    has_finished |= (code := started.end()) == 0
                    counts["refusals"] += code == REFUSED
            newest = _require_whole(run, newest)


def _require_whole(run, newest):
    """Raise if a checkpoint is damaged, the latest is before `newest`, or the log is behind it.

    Gives the latest checkpoint's step.
    """
    store = Store(open_storage(f"{run}/checkpoints"))
    for step in (steps := store.steps()):
        Reader(store.folder(step)).verify()
    if max(steps, default=0) < newest:
        raise AssertionError(f"{run} had step {newest}, and is left with {steps}.")
    logged = [row["step"] for row in log_rows(run) if row["event"] == "step"] if steps else []
    if logged[: (latest := max(steps, default=0))] != list(range(1, latest + 1)):
        raise AssertionError(f"{run} has a checkpoint of step {latest}, and a log of {logged}.")
    return latest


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
    parser.add_argument("--freezes", type=int, default=0, help="of a writer; needs --store")
    options = parser.parse_args()
    if options.freezes and not options.store:
        parser.error("--freezes needs --store. On a disk, a frozen process keeps its lock.")
    warm = ["truestep.factory", "torch._dynamo", "benchmarks.soak_faults"]
    warm += ["truestep.callbacks.checkpoint", "truestep.callbacks.logs"]
    multiprocessing.set_forkserver_preload([*warm, "s3fs"] if options.store else warm)
    server = stores.s3_server(options.store) if options.store else contextlib.nullcontext()
    with tempfile.TemporaryDirectory() as folder, server as s3:
        counts = soak(
            Path(folder), options.kills, options.seed, options.faults, s3, options.freezes
        )
    print(", ".join(f"{count} {name}" for name, count in counts.items()))
    print("Every restart worked. Weights, EMA and logs equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
