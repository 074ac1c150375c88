"""Two torchrun nodes train, one is lost and comes back, and the run ends as an unbroken one.

    python -m benchmarks.two_nodes [--loopback]

Each node has a network namespace of its own, which takes root and iproute2. Without them both
talk over loopback. The nodes share no checkpoint folder.
"""

import argparse
import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from benchmarks.soak import CLASSES, Noisy
from truestep.checkpoint import read_weights

LOST_AT_STEP = 22
SECONDS = 600


class LoseNode(ts.Callback):
    """Kills this node's torchrun and its rank without warning, once."""

    def __init__(self, marker):
        self.marker = marker

    def on_step_end(self, trainer, result):
        if result.step == LOST_AT_STEP and self.marker.exists():
            self.marker.unlink()
            os.kill(os.getppid(), signal.SIGKILL)
            os.kill(os.getpid(), signal.SIGKILL)


def train(disk):
    torch.manual_seed(0)
    network = nn.Sequential(nn.Flatten(), nn.Dropout(0.2), nn.Linear(192, CLASSES))
    optimizer = torch.optim.AdamW(network.parameters())
    trainer = ts.create_trainer(
        network, nn.CrossEntropyLoss(), optimizer, ema=True, device="cpu", timeout_seconds=120
    )
    checkpoint = ts.Checkpoint(
        disk / "checkpoints", every_steps=5, save_on="rank", background=False
    )
    first = []

    class FirstStep(ts.Callback):
        def on_train_begin(self, trainer):
            first.append(trainer.global_step + 1)

    callbacks = [checkpoint, FirstStep(), LoseNode(disk / "lose-me")]
    trainer.train(3, DataLoader(Noisy(), 6, shuffle=True), callbacks=callbacks)
    print(f"Rank {trainer.rank} ran steps {first[0]} to {trainer.global_step}.", flush=True)


@contextlib.contextmanager
def namespaces():
    """Yields each node's command prefix, and the address of the first."""

    def ip(words):
        subprocess.run(["ip", *words.split()], check=True, capture_output=True)

    names = [f"ts{os.getpid()}n{node}" for node in range(2)]
    with contextlib.ExitStack() as made:
        for name in names:
            ip(f"netns add {name}")
            made.callback(ip, f"netns delete {name}")
        ip(f"-n {names[0]} link add link0 type veth peer name link0 netns {names[1]}")
        for node, name in enumerate(names, 1):
            ip(f"-n {name} address add 10.77.0.{node}/24 dev link0")
            ip(f"-n {name} link set link0 up")
            ip(f"-n {name} link set lo up")
        yield [["ip", "netns", "exec", name] for name in names], "10.77.0.1"


def job(folder, prefixes, address, lose):
    def start(node):
        disk = folder / f"node-{node}"
        disk.mkdir(parents=True, exist_ok=True)
        command = (
            f"-m torch.distributed.run --nnodes 2 --nproc-per-node 1 --max-restarts 3 --node-rank "
            f"{node} --master-addr {address} --master-port {port} -m benchmarks.two_nodes --disk"
        )
        with (folder / f"node-{node}.log").open("ab") as log:
            node = subprocess.Popen(
                [*prefixes[node], sys.executable, *command.split(), disk], stderr=log
            )
        running.callback(node.wait)
        running.callback(node.terminate)
        return node

    with contextlib.ExitStack() as running:
        # Bound but not listening: node 0 can take this port, and no other program is given it.
        reserved = running.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        if lose:
            (folder / "node-1").mkdir(parents=True)
            (folder / "node-1" / "lose-me").touch()
        nodes = [start(0), start(1)]
        if lose:
            print(f"Node 1 was lost, with exit code {nodes[1].wait(SECONDS)}. Starting it again.")
            nodes[1] = start(1)
        if any(node.wait(SECONDS) for node in nodes):
            sys.exit("".join(log.read_text() for log in folder.glob("*.log")))
    return read_weights(folder / "node-0" / "checkpoints")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--loopback", action="store_true")
    parser.add_argument("--disk", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.disk:
        return train(options.disk)

    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        network = [[], []], "127.0.0.1"
        if not options.loopback and shutil.which("ip"):
            with contextlib.suppress(subprocess.CalledProcessError):
                network = stack.enter_context(namespaces())
        print("The nodes talk", "between namespaces." if network[0][0] else "over loopback.")
        unbroken = job(folder / "unbroken", *network, lose=False)
        broken = job(folder / "broken", *network, lose=True)
        torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    print("The weights equal the unbroken run's, bit for bit.")


if __name__ == "__main__":
    main()
