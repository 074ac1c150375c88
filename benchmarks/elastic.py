"""Under elastic torchrun a node is lost and comes back, and the run ends as one process's does.

    python -m benchmarks.elastic

Each node has a network namespace of its own, which takes root and iproute2. The second node's link
goes down before its processes are killed, as in a power cut, so nothing tells the first node.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from benchmarks.slurm import wait_until
from benchmarks.soak import CLASSES, Noisy
from benchmarks.two_nodes import namespaces
from truestep.checkpoint import read_weights

EPOCHS, BATCH_SIZE, SAMPLES_PER_STEP = 30, 5, 20
STEPS_A_STAGE = 12
SECONDS = 240
"""How long any stage may take. It is well below the collectives' timeout."""

TORCHRUN = (
    "-m torch.distributed.run --nnodes 1:2 --nproc-per-node 1 --max-restarts 3 "
    "--rdzv-backend c10d --rdzv-endpoint {master}:29400 --rdzv-id elastic --local-addr {address} "
    "--rdzv-conf is_host={is_host},last_call_timeout=5 -m benchmarks.elastic --folder"
)


class Pace(ts.Callback):
    """Notes each step's number of ranks, and keeps the run from ending before its last stage."""

    def __init__(self, folder):
        self.folder = folder

    def on_step_end(self, trainer, result):
        if trainer.rank == 0:
            with (self.folder / "sizes").open("a") as sizes:
                print(trainer.world_size, file=sizes)
        if (self.folder / "slowly").exists():
            time.sleep(0.25)


def train(folder):
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU()),
        *(nn.Flatten(), nn.Dropout(0.2), nn.Linear(144, CLASSES)),
    )
    trainer = ts.create_trainer(
        network,
        nn.CrossEntropyLoss(),
        torch.optim.AdamW(network.parameters()),
        ema=True,
        device="cpu",
        reproducible=True,
        samples_per_step=SAMPLES_PER_STEP,
    )
    log = ts.JsonLinesLog(folder / "metrics.jsonl")
    callbacks = [log, ts.Checkpoint(folder / "checkpoints", every_steps=5), Pace(folder)]
    trainer.train(EPOCHS, DataLoader(Noisy(), BATCH_SIZE, shuffle=True), callbacks=callbacks)


def kill(node):
    """Kill a torchrun and its ranks, none of which gets the time to tell anyone."""
    with contextlib.suppress(psutil.NoSuchProcess):
        agent = psutil.Process(node.pid)
        for process in (agent, *agent.children(recursive=True)):
            process.kill()
    node.wait()


def broken_run(folder, prefixes, master):
    """Return how many seconds passed from the loss of a node to the other's next step."""
    sizes = folder / "sizes"

    def start(node):
        address = f"{master[:-1]}{node + 1}"
        command = TORCHRUN.format(master=master, address=address, is_host=int(node == 0)).split()
        with (folder / f"node-{node}.log").open("ab") as log:
            process = subprocess.Popen(
                [*prefixes[node], sys.executable, *command, folder], stdout=log, stderr=log
            )
        running.callback(lambda: process.poll() is None and kill(process))
        return process

    def train_on(size, steps=STEPS_A_STAGE):
        def has_trained():
            assert first.poll() is None, "The first node has ended."
            return sizes.read_text().split()[-steps:] == [str(size)] * steps

        wait_until(has_trained, SECONDS, f"steps on {size} ranks")

    def set_link(state):
        subprocess.run([*prefixes[1], "ip", "link", "set", "link0", state], check=True)

    folder.mkdir()
    sizes.touch()
    (folder / "slowly").touch()
    with contextlib.ExitStack() as running:
        first, second = start(0), start(1)
        train_on(2)
        set_link("down")
        kill(second)
        lost_at = time.monotonic()
        train_on(1, steps=1)
        seconds = time.monotonic() - lost_at
        train_on(1)
        set_link("up")
        second = start(1)
        train_on(2)
        (folder / "slowly").unlink()
        assert [first.wait(SECONDS), second.wait(SECONDS)] == [0, 0]
    return seconds


def rows_of(folder, *events):
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] in events]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    if folder := parser.parse_args().folder:
        return train(folder)

    # With its shared store, torchrun never tells a node that comes back where rank 0 is.
    os.environ.update(OMP_NUM_THREADS="1", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name, namespaces() as network:
        broken, unbroken = Path(name, "broken"), Path(name, "unbroken")
        try:
            seconds = broken_run(broken, *network)
        except BaseException:
            print(*(log.read_text() for log in sorted(broken.glob("*.log"))), sep="\n")
            raise
        unbroken.mkdir()
        train(unbroken)
        for row in rows_of(broken, "start", "resume"):
            print(f"After step {row['step']}, the number of ranks was {row['world_size']}.")
        print(f"The first node went on alone {seconds:.0f} s after the second was lost.")
        losses = [[row["loss"] for row in rows_of(run, "step")] for run in (broken, unbroken)]
        assert losses[0] == losses[1] != []
        for ema in (False, True):
            weights = (read_weights(run / "checkpoints", ema=ema) for run in (broken, unbroken))
            torch.testing.assert_close(*weights, rtol=0, atol=0)
    print("The losses, the weights and their average equal one unbroken process's, bit for bit.")


if __name__ == "__main__":
    main()
