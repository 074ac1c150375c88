"""A SLURM job on two nodes requeues itself, goes on with one, and ends as an unbroken run does.

    python -m benchmarks.slurm

It starts a cluster of two nodes on loopback, for which it needs root and Debian's slurmctld,
slurmd, slurm-client and munge, and submits examples/job.sbatch. SLURM's limits are whole minutes,
so this takes up to three, mostly asleep.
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
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
AuthInfo=socket={folder}/munge.sock,cred_expire=10
SlurmUser=root
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
SelectType=select/cons_tres
SchedulerParameters=sched_interval=5
SlurmdParameters=config_overrides
NodeName=127.0.0.1 Port={ports[1]}
NodeName=127.0.0.2 NodeAddr=127.0.0.1 Port={ports[2]}
PartitionName=test Nodes=ALL Default=YES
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
    config.write_text(CONFIG.format(folder=folder, ports=[free_port() for _ in range(3)]))
    os.environ["SLURM_CONF"] = str(config)
    key.touch(0o600)
    key.write_bytes(os.urandom(128))
    files = {"key-file": key.name, "socket": "munge.sock", "pid-file": "pid", "seed-file": "seed"}

    with contextlib.ExitStack() as running:

        def start(*command):
            with (folder / f"{command[0]}.log").open("ab") as log:
                daemon = subprocess.Popen(command, stdout=log, stderr=log)
            running.callback(daemon.wait)
            running.callback(daemon.terminate)

        start("munged", "-F", "-f", *(f"--{flag}={folder / name}" for flag, name in files.items()))
        wait_until((folder / "munge.sock").exists, 30, "munged")
        start("slurmctld", "-D")
        for node in ("127.0.0.1", "127.0.0.2"):
            start("slurmd", "-D", "-N", node)
        wait_until(lambda: output_of("sinfo", "-h", "-o", "%t") == "idle", 60, "the nodes")
        yield


def run_job(command, log):
    """Submit the batch file, drain a node of the running job, and return the ended job's facts."""
    limits = ["--nodes=1-2", "--exclusive", f"--time={LIMIT_MINUTES}"]
    command = ["--ntasks-per-node=1", *command]  # srun takes this option.
    job = output_of("sbatch", "--parsable", *limits, f"--output={log}", BATCH_FILE, *command)
    try:
        wait_until(lambda: output_of("squeue", "-h", "-o", "%t") == "R", 60, "the start")
        output_of("scontrol", "update", "NodeName=127.0.0.2", "State=DRAIN", "Reason=benchmark")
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
    train += ["reproducible=true", "samples_per_step=16", "ema=true"]
    train += ["checkpoint.requeue=true", "--out"]

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        requeued, unbroken = folder / "requeued", folder / "unbroken"
        with cluster(folder):
            facts = run_job([*train, requeued], folder / "job.log")
        assert (facts["JobState"], facts["Restarts"]) == ("COMPLETED", "1"), facts

        rows = list(map(json.loads, (requeued / "metrics.jsonl").read_text().splitlines()))
        start, resume = (row for row in rows if row["event"] in ("start", "resume"))
        assert (start["world_size"], resume["world_size"]) == (2, 1)
        assert [row["step"] for row in rows if row["event"] == "step"] == [*range(1, STEPS + 1)]

        output_of(*train, unbroken)
        for ema in (False, True):
            weights = (read_weights(run / "checkpoints", ema=ema) for run in (requeued, unbroken))
            torch.testing.assert_close(*weights, rtol=0, atol=0)
    print(f"The job was warned at step {resume['step']} of {STEPS}, and went on with one node.")
    print("Its weights and their average equal those of one unbroken process, bit for bit.")


if __name__ == "__main__":
    main()
