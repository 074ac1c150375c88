"""A run that is killed twice is one run in MLflow and in W&B, with every step once.

    python -m benchmarks.trackers [--mlflow PATH]

It starts `mlflow server` on loopback, for which it needs the whole package mlflow, in this or
another environment. W&B is offline. The first kill finds the trackers ahead of the last checkpoint.
The second comes while the server is silent, so MLflow is behind it.
"""

import argparse
import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import truestep as ts
from benchmarks.slurm import free_port, wait_until

EPOCHS, STEPS = 6, 600
NO_TELEMETRY = {
    "DO_NOT_TRACK": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


class Extras(ts.Callback):
    """Logs a term and images, and waits to be killed at the step that HOLD_AT names."""

    def on_step_end(self, trainer, result):
        trainer.log("twice", 2 * result.step)
        if str(result.step) == os.environ["HOLD_AT"]:
            print("Holding.", flush=True)
            time.sleep(600)

    def on_epoch_end(self, trainer, summary):
        trainer.log_image("weights", trainer.network[0].weight)


class Job(ts.Recipe):
    def build_network(self, *, pretrained):
        return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.2), nn.Linear(16, 3))

    def build_loss(self):
        return nn.CrossEntropyLoss()

    def build_optimizer(self, network):
        return torch.optim.AdamW(network.parameters())

    def train_data(self):
        x = torch.randn(8 * STEPS // EPOCHS, 8, generator=torch.Generator().manual_seed(0))
        return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), 8, shuffle=True)

    validation_data = train_data

    def callbacks(self):
        return [Extras()]


@contextlib.contextmanager
def killed_on_leaving(command, **options):
    """The process and all that it has started get SIGKILL, as on a machine that is lost."""
    with psutil.Popen(command, **options) as process:
        try:
            yield process
        finally:
            for each in [*process.children(recursive=True), process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    each.kill()


@contextlib.contextmanager
def server(program, folder, port):
    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    command = [program, "server", "--host=127.0.0.1", f"--port={port}", "--workers=1"]
    command += [f"--backend-store-uri=sqlite:///{folder}/mlflow.db"]
    variables = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    variables["MLFLOW_MODEL_CATALOG_URI"] = ""  # which it would otherwise download
    with (
        (folder / "server.log").open("ab") as log,
        killed_on_leaving(command, cwd=folder, env=variables, stdout=log, stderr=log) as process,
    ):
        wait_until(is_listening, 300, "mlflow server")
        yield process


@contextlib.contextmanager
def suspended(process):
    with contextlib.ExitStack() as stack:
        for each in [process, *process.children(recursive=True)]:
            each.suspend()
            stack.callback(each.resume)
        yield


@contextlib.contextmanager
def held_at(step, command):
    options = {"env": os.environ | {"HOLD_AT": str(step)}, "stdout": subprocess.PIPE, "text": True}
    with killed_on_leaving(command, **options) as training:
        assert "Holding.\n" in training.stdout
        yield
    print(f"Killed at step {step}.", flush=True)


def in_mlflow():
    """Each run's status, its (step, value) pairs by name, and the steps of its images."""
    from mlflow import MlflowClient

    client = MlflowClient()
    experiment = client.get_experiment_by_name("check")
    for run in client.search_runs([experiment.experiment_id]) if experiment else ():
        key = run.info.run_id
        values = {
            name: [(metric.step, metric.value) for metric in client.get_metric_history(key, name)]
            for name in ("train/loss", "terms/twice", "eval/loss")
        }
        files = [file.path for file in client.list_artifacts(key, "images")]
        images = sorted(int(path.split("+")[2]) for path in files if path.endswith(".png"))
        yield run.info.status, values, images


def in_wandb(folder):
    """The ids in the offline files, their (step, value) pairs by name, and the steps of images."""
    from truestep.callbacks.trackers.wandb_run import history_in

    files, values = sorted(folder.glob("wandb/offline-run-*/*.wandb")), {}
    for row in (row for file in files for row in history_in(file)):
        for item in row.item:
            name = item.key or ".".join(item.nested_key)
            values.setdefault(name, []).append((row.step.num, json.loads(item.value_json)))
    return {file.name for file in files}, values, [step for step, _ in values["weights.path"]]


def in_log(run):
    rows = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    return {
        "train/loss": [(row["step"], row["loss"]) for row in rows if row["event"] == "step"],
        "terms/twice": [(step, 2 * step) for step in range(1, STEPS + 1)],
        "eval/loss": [(row["step"], row["eval"]["loss"]) for row in rows if "eval" in row],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--mlflow", default="mlflow", help="the command that has the server")
    program, port = parser.parse_args().mlflow, free_port()

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ.update(NO_TELEMETRY, MLFLOW_TRACKING_URI=f"http://127.0.0.1:{port}")
        os.environ.update({f"WANDB{kind}_DIR": name for kind in ("", "_CACHE", "_CONFIG", "_DATA")})
        train = [sys.executable, "-m", "truestep", "train", f"{__file__}:Job", "device=cpu"]
        train += [f"epochs={EPOCHS}", "checkpoint.background=false", "--out", folder / "run"]
        train += ["mlflow.experiment=check", "wandb.project=check"]

        def has_step_240():
            return any(len(values["train/loss"]) >= 240 for _, values, _ in in_mlflow())

        with server(program, folder, port) as process:
            with held_at(250, train):
                wait_until(has_step_240, 120, "MLflow to get ahead of the checkpoint")
            with suspended(process), held_at(450, train):
                time.sleep(5)  # for the clients to start
            subprocess.run(train, env=os.environ | {"HOLD_AT": ""}, check=True)
            ((status, values, images),) = in_mlflow()
        ids, offline_values, offline_images = in_wandb(folder)
        expected = in_log(folder / "run")

    assert [step for step, _ in expected["train/loss"]] == [*range(1, STEPS + 1)]
    assert (status, len(ids)) == ("FINISHED", 1)
    assert values == {name: offline_values[name] for name in expected} == expected
    assert images == offline_images == [*range(STEPS // EPOCHS, STEPS + 1, STEPS // EPOCHS)]
    print(f"MLflow and W&B each hold one run, with {STEPS} steps, {EPOCHS} scores and as many")
    print("images, each once. The values are those of metrics.jsonl.")


if __name__ == "__main__":
    main()
