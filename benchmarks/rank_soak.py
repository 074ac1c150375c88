"""Kill a reproducible run again and again, and restart it on a random number of ranks.

    python -m benchmarks.rank_soak [--kills 50] [--seed 0]

The run has BatchNorm, dropout, augmentation and mixup, overflows in fp16, has short last steps, and
saves every third step. Its weights, EMA and log must equal those of one unbroken process.
"""

import argparse
import logging
import multiprocessing
import os
import random
import socket
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from benchmarks.soak import CLASSES, LOG, Noisy, mixup, outcome

EPOCHS = 12
MOST_RANKS = 4


class Countdown(ts.Callback):
    """Tells the soak when rank 0 has taken `steps` steps since it started."""

    def __init__(self, steps, reached):
        self.left, self.reached = steps, reached

    def on_step_end(self, trainer, result):
        self.left -= 1
        if self.left == 0 and trainer.rank == 0:
            self.reached.set()


def train(run, rank, ranks, port, countdown):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    if ranks > 1:
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
    os.dup2(os.open(f"{run}.stderr", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    logging.disable(logging.WARNING)
    torch.manual_seed(0)
    network = nn.Sequential(
        *(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2)),
        nn.Linear(288, CLASSES),
    )
    trainer = ts.create_trainer(
        network,
        nn.CrossEntropyLoss(),
        torch.optim.AdamW(network.parameters()),
        amp_level="O2",
        amp_dtype="float16",
        loss_scale=ts.DynamicLossScale(2**18, growth_interval=4),
        clip_grad=True,
        ema=ts.EMA(0.9, ramp_updates=10),
        lr_schedule=lambda update: 0.01 / (1 + update / 20),
        device="cpu",
        reproducible=True,
        samples_per_step=36,
    )
    saving = ts.Checkpoint(run / "checkpoints", every_steps=3, keep=1)
    trainer.train(
        EPOCHS,
        DataLoader(Noisy(), 6, shuffle=True, collate_fn=mixup),
        eval_data=DataLoader(Noisy(), 20),
        callbacks=[ts.JsonLinesLog(run / LOG), saving, countdown],
        progress=False,
    )


def start(run, ranks, draw=None):
    """Train on `ranks` ranks, and return whether to the end. With `draw`, kill them on the way."""
    context = multiprocessing.get_context("forkserver")
    countdown = Countdown(draw.randint(1, 6) if draw else 0, context.Event())
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        arguments = [(run, r, ranks, holder.getsockname()[1], countdown) for r in range(ranks)]
        processes = [context.Process(target=train, args=each) for each in arguments]
        for process in processes:
            process.start()
        while all(process.is_alive() for process in processes):
            if countdown.reached.wait(0.02):
                time.sleep(draw.uniform(0, 0.05))
                for process in draw.sample(processes, ranks):
                    process.kill()
                break
        for process in processes:
            process.join()
    codes = {process.exitcode for process in processes}
    if codes != {0} and not countdown.reached.is_set():
        raise RuntimeError(Path(f"{run}.stderr").read_text())
    return codes == {0}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    multiprocessing.set_forkserver_preload(["benchmarks.soak", "truestep.factory", "torch._dynamo"])
    draw, counts = random.Random(options.seed), Counter()
    with tempfile.TemporaryDirectory() as name:
        start(unbroken := Path(name, "unbroken"), 1)
        expected = outcome(unbroken)
        counts["overflows in a run"] = sum(row[3] is True for row in expected["log"])
        while counts["kills"] < options.kills:
            counts["runs"] += 1
            run, has_ended = Path(name, f"run-{counts['runs']}"), False
            while not has_ended:
                ranks = draw.randint(1, MOST_RANKS)
                has_ended = start(run, ranks, draw if counts["kills"] < options.kills else None)
                counts.update([f"starts on {ranks} ranks", *([] if has_ended else ["kills"])])
            if differing := [key for key, found in outcome(run).items() if found != expected[key]]:
                raise SystemExit(f"Run {counts['runs']} differs in its {', '.join(differing)}.")
    print("Every run ended with the unbroken one's weights, EMA and log.")
    for name, count in sorted(counts.items()):
        print(f"{count:5}  {name}")


if __name__ == "__main__":
    main()
