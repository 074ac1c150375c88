"""Real trackers whose stores are folders, and what they hold of each run."""

import contextlib
import dataclasses
import json
import multiprocessing
import re
import sys
from pathlib import Path

import mlflow
import numpy as np
from PIL import Image

import truestep as ts
from support import processes
from truestep.callbacks.trackers.wandb_run import history_in, records_in


@dataclasses.dataclass
class Held:
    """One run. `values` and `images` have a list of (step, value) for each name."""

    name: str
    settings: dict
    values: dict
    images: dict
    finished: bool
    abandoned: bool = False


class ForkedPopen(processes.Popen):
    """Starts a sender as a fork of this process, which has imported both clients already."""

    _context = staticmethod(lambda: multiprocessing.get_context("fork"))

    def _execute_child(self, *arguments):
        with contextlib.redirect_stdout(sys.__stdout__):  # The fork's must be a real file.
            super()._execute_child(*arguments)


class MLflow:
    def __init__(self, folder):
        self.folder, self.uri = folder, folder.as_uri()

    def log(self, **options):
        return ts.MLflowLog("tests", self.uri, **options)

    def runs(self):
        client = mlflow.MlflowClient(self.uri)
        experiment = client.get_experiment_by_name("tests").experiment_id
        return [self._held(client, run) for run in client.search_runs([experiment])]

    def _held(self, client, run):
        values = {
            name: [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, name)]
            for name in run.data.metrics
        }
        images = {}
        for file in (self.folder / run.info.experiment_id / run.info.run_id).rglob("*.png"):
            name, _, step, *_ = re.split("[+%]", file.name)
            images.setdefault(name, []).append((int(step), np.array(Image.open(file))))
        images = {name: sorted(shown, key=lambda pair: pair[0]) for name, shown in images.items()}
        finished = run.info.status == "FINISHED"
        settings, abandoned = run.data.params | run.data.tags, "abandoned" in run.info.run_name
        return Held(run.info.run_name, settings, values, images, finished, abandoned)


class Wandb:
    """Needs `WANDB_DIR` to be `folder`."""

    def __init__(self, folder):
        self.folder = folder

    def log(self, **options):
        return ts.WandbLog("tests", **options)

    def runs(self):
        runs = {}
        for file in sorted(self.folder.glob("wandb/offline-run-*/*.wandb")):
            self._read(file, runs.setdefault(file.name, Held("", {}, {}, {}, False)))
        return list(runs.values())

    def _read(self, file: Path, held):
        for record in records_in(file):
            held.name = record.run.display_name or held.name
            held.abandoned |= "abandoned" in record.run.tags
            held.settings |= _items(record.run.config.update) | _items(record.config.update)
            if record.HasField("exit"):
                held.finished = record.exit.exit_code == 0
        for row in history_in(file):
            for name, value in _items(row.item).items():
                if name.endswith(".path"):
                    pixels = np.array(Image.open(file.parent / "files" / value))
                    held.images.setdefault(name[:-5], []).append((row.step.num, pixels))
                else:
                    held.values.setdefault(name, []).append((row.step.num, value))


def _items(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}
