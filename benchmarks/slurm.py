"""A two-task SLURM job meets its time limit, requeues itself, and ends as an unbroken run does.

    python -m benchmarks.slurm

It starts a cluster of one node on loopback, for which it needs root and Debian's slurmctld, slurmd,
slurm-client and munge, and submits examples/job.sbatch. SLURM's limits are whole minutes, so this
takes about three, mostly asleep.
"""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from truestep.checkpoint import read_weights

BATCH_FILE = Path(__file__).parents[1] / "examples" / "job.sbatch"
LIMIT_MINUTES = 4
STEPS = 300

CONFIG = """\
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.sock,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=5
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=2
PartitionName=test Nodes=localhost Default=YES
"""


class TooSlowForTheLimit(ts.Callback):
    """Makes each step take a second, until SLURM has started the job again."""

    def on_step_end(self, trainer, result):
        if "SLURM_JOB_ID" in os.environ and "SLURM_RESTART_COUNT" not in os.environ:
            time.sleep(1)


class Job(ts.Recipe):
    """Shuffles, drops out and normalises, so that any slip in a resume changes the weights."""

    def build_network(self, *, pretrained):
        return nn.Sequential(
            nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.2), nn.Linear(16, 3)
        )

    def build_loss(self):
        return nn.CrossEntropyLoss()

    def build_optimizer(self, network):
        return torch.optim.AdamW(network.parameters())

    def train_data(self):
        x = torch.randn(16 * STEPS // 10, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8, shuffle=True)

    def callbacks(self):
        return [TooSlowForTheLimit()]


def output_of(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def wait_until(condition, seconds, what):
    deadline = time.monotonic() + seconds
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {seconds} s for {what}.")
        time.sleep(1)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def cluster(folder):
    """Inside, SLURM's commands talk to daemons that keep all their files in `folder`."""
    config, key = folder / "slurm.conf", folder / "munge.key"
    config.write_text(CONFIG.format(folder=folder, ports=[free_port(), free_port()]))
    os.environ["SLURM_CONF"] = str(config)
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = {"key-file": key.name, "socket": "munge.sock", "pid-file": "pid", "seed-file": "seed"}

    with contextlib.ExitStack() as running:

        def start(*command):
            with (folder / f"{command[0]}.log").open("wb") as log:
                daemon = subprocess.Popen(command, stdout=log, stderr=log)
            running.callback(daemon.wait)
            running.callback(daemon.terminate)

        start("munged", "-F", "-f", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_until((folder / "munge.sock").exists, 30, "munged")
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%t") == "idle", 60, "the node")
        yield


def run_job(command, log):
    """Submit the batch file, and return SLURM's facts about the job once it has ended."""
    limits = ["--ntasks=2", f"--time={LIMIT_MINUTES}"]
    job = output_of("sbatch", "--parsable", *limits, f"--output={log}", BATCH_FILE, *command)
    try:
        wait_until(lambda: not output_of("squeue", "-h"), 3 * 60 * LIMIT_MINUTES, "the job")
    except BaseException:
        output_of("scancel", job)
        raise
    finally:
        print(log.read_text() if log.exists() else "The job never started.")
    facts = output_of("scontrol", "show", "job", job).split()
    return dict(fact.split("=", 1) for fact in facts if "=" in fact)


def main():
    if missing := [n for n in ("munged", "slurmctld", "slurmd", "sbatch") if not shutil.which(n)]:
        sys.exit(f"Not on the PATH: {', '.join(missing)}.\n\n{__doc__}")
    os.environ.update(OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo")
    train = [sys.executable, "-m", "truestep", "train", f"{__file__}:Job", "device=cpu"]
    train += ["ema=true", "checkpoint.requeue=true", "--out"]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        requeued, unbroken = folder / "requeued", folder / "unbroken"
        with cluster(folder):
            facts = run_job([*train, requeued], folder / "job.log")
        assert (facts["JobState"], facts["Restarts"]) == ("COMPLETED", "1"), facts

        rows = list(map(json.loads, (requeued / "metrics.jsonl").read_text().splitlines()))
        start, resume = (row for row in rows if row["event"] in ("start", "resume"))
        assert start["world_size"] == resume["world_size"] == 2
        assert [row["step"] for row in rows if row["event"] == "step"] == [*range(1, STEPS + 1)]

        output_of(*train, unbroken, "--nproc=2")
        for ema in (False, True):
            weights = (read_weights(run / "checkpoints", ema=ema) for run in (requeued, unbroken))
            torch.testing.assert_close(*weights, rtol=0, atol=0)
    print(f"The job was warned at step {resume['step']} of {STEPS}, and requeued itself once.")
    print("Its weights and their average equal those of an unbroken run, bit for bit.")


if __name__ == "__main__":
    main()
