"""The calls to MLflow's client. Only the sender process imports this module."""

import base64
import contextlib
import io
import os
import re
import tempfile
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from PIL import Image

from truestep.callbacks.trackers.sender import Entry, describe, has_database_client

KEY_TAG, STEP_TAG = "truestep.run", "truestep.last_step"
ABANDONED_TAG = "truestep.abandoned_after"
METRICS_IN_A_REQUEST = 999
"""The server takes 1,000 items at once, and one is our tag."""


class MLflowRun:
    """An MLflow run to log to, which is found by `key` or else created. It is a `TrackedRun`.

    `key` is the id that checkpoints hold. It goes in a tag, since the server chooses the run's id.
    """

    def __init__(
        self,
        key: str,
        name: str | None,
        program: str,
        settings: dict[str, Any],
        experiment: str,
        tracking_uri: str | None,
    ) -> None:
        os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # `Uploader` retries.
        os.environ.setdefault("MLFLOW_ALLOW_FILE_STORE", "true")
        if not (tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or has_database_client()):
            tracking_uri = Path("mlruns").absolute().as_uri()
        client = self._client = MlflowClient(tracking_uri)
        found = client.get_experiment_by_name(experiment)
        self._experiment = found.experiment_id if found else client.create_experiment(experiment)
        self._key, self._settings = key, settings
        if runs := self._runs_with(key):
            run = runs[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {KEY_TAG: key, "mlflow.source.name": program}
            run = client.create_run(self._experiment, tags=tags, run_name=name)
        self._use(run)

    def _runs_with(self, key: str) -> list[Any]:
        """Return the runs that are tagged with `key`, newest first."""
        return self._client.search_runs([self._experiment], f"tags.`{KEY_TAG}` = '{key}'")

    def _use(self, run: Any) -> None:
        """Make `run` the MLflow run that is logged to, read its last step, and log the settings."""
        self._id, uri = run.info.run_id, self._client.tracking_uri
        self._sent_images: set[tuple[str, int]] = set()  # A retry must not repeat these.
        self.last_step = int(run.data.tags.get(STEP_TAG, -1))
        self.location = f"{run.info.run_name} in {uri}"
        if uri.startswith("http"):
            self.location = f"{uri.rstrip('/')}/#/experiments/{self._experiment}/runs/{self._id}"
        self._log_settings(self._settings, run.data.params, run.data.tags)

    def history(self, name: str) -> dict[int, float]:
        return {m.step: m.value for m in self._client.get_metric_history(self._id, name)}

    def cut_after(self, step: int) -> None:
        """Go on in a copy of the run without the steps after `step`, and mark the old as abandoned.

        The copy gets the tag by which a resume finds the run only when it is complete.
        """
        client, draft = self._client, f"{self._key}-draft"
        for unfinished in self._runs_with(draft):
            client.delete_run(unfinished.info.run_id)
        old = client.get_run(self._id)
        tags = old.data.tags | {KEY_TAG: draft, STEP_TAG: str(step)}
        copy = client.create_run(self._experiment, tags=tags).info.run_id
        client.log_batch(
            copy, params=[Param(*item) for item in old.data.params.items()], synchronous=True
        )
        for name in old.data.metrics:
            held = client.get_metric_history(self._id, name)
            kept = [Metric(name, m.value, m.timestamp, m.step) for m in held if m.step <= step]
            client.log_batch(copy, kept, synchronous=True)
        with contextlib.suppress(Exception):  # Perhaps only the artifact store is down.
            self._copy_images(copy, step)
        client.set_tag(copy, KEY_TAG, self._key, synchronous=True)
        self._use(client.get_run(copy))
        marks = [RunTag(KEY_TAG, f"{self._key}-abandoned"), RunTag(ABANDONED_TAG, str(step))]
        client.log_batch(old.info.run_id, tags=marks, synchronous=True)
        client.update_run(old.info.run_id, "KILLED", f"{old.info.run_name} (abandoned)")

    def _copy_images(self, copy: str, last_step: int) -> None:
        for image in self._client.list_artifacts(self._id, "images"):
            step = re.search(r"[+%]step[+%](\d+)[+%]", image.path)
            if step and int(step[1]) <= last_step:
                with tempfile.TemporaryDirectory() as folder:
                    file = self._client.download_artifacts(self._id, image.path, folder)
                    self._client.log_artifact(copy, file, "images")

    def _log_settings(
        self, settings: dict[str, Any], params: dict[str, str], tags: dict[str, str]
    ) -> None:
        """Log the settings as MLflow parameters.

        MLflow can't change a parameter, so a value that differs on resume goes into the tag
        `changed.NAME`.
        """
        new, changed = [], []
        for name, value in {
            _valid_key(k): str(v)[:6000] for k, v in _flat(settings).items()
        }.items():
            if name not in params:
                new.append(Param(name, value))
            elif value != tags.get(f"changed.{name}", params[name]):
                changed.append(RunTag(f"changed.{name}", value))
        self._client.log_batch(self._id, params=new, tags=changed, synchronous=True)

    def add(self, entries: list[Entry]) -> str | None:
        refusal = None
        try:
            self._log_images(entries)
        except Exception as error:
            # Perhaps only the artifact store is down, so the metrics are still sent.
            refusal = describe(error)
        # The server ignores a value that it has with the same step and time, as after a retry.
        metrics: list[Metric] = []
        for entry in entries:
            if len(metrics) + len(entry["values"]) > METRICS_IN_A_REQUEST:
                self._log_metrics(metrics, entry["step"] - 1)
                metrics = []
            metrics += [
                Metric(_valid_key(name), value, round(1000 * entry["time"]), entry["step"])
                for name, value in entry["values"].items()
            ]
        self._log_metrics(metrics, entries[-1]["step"])
        return refusal

    def _log_metrics(self, metrics: list[Metric], last_step: int) -> None:
        """Log the metrics, and tag the run with `last_step`.

        The tag is in the same request as the last metrics, so that a kill can't separate them.
        """
        early, last = metrics[:-METRICS_IN_A_REQUEST], metrics[-METRICS_IN_A_REQUEST:]
        self._client.log_batch(self._id, early, synchronous=True)
        tag = RunTag(STEP_TAG, str(last_step))
        self._client.log_batch(self._id, last, tags=[tag], synchronous=True)

    def _log_images(self, entries: list[Entry]) -> None:
        for entry in entries:
            for name, png in entry["images"].items():
                if (name, entry["step"]) not in self._sent_images:
                    image, key = (
                        Image.open(io.BytesIO(base64.b64decode(png))),
                        _valid_key(name, re.A),
                    )
                    self._client.log_image(
                        self._id, image, key=key, step=entry["step"], synchronous=True
                    )
                    self._sent_images.add((name, entry["step"]))

    def end(self, ending: str) -> None:
        self._client.set_terminated(self._id, ending.upper())


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested settings into one dict with dotted keys."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, dict) and value
        flat |= _flat(value, f"{prefix}{name}.") if is_section else {f"{prefix}{name}": value}
    return flat


def _valid_key(name: str, flags: int = 0) -> str:
    """Return `name` as a valid MLflow key, with underscores for what MLflow refuses.

    One key with a forbidden character or a part such as ".." would fail a whole batch. With
    `flags=re.ASCII`, letters outside ASCII are replaced too.
    """
    parts = re.sub(r"[^\w\-./ ]", "_", name[:240], flags=flags).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
