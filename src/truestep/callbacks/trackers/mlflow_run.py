"""The calls to MLflow's client. Only the sender process imports this module."""

import base64
import io
import os
import re
from typing import Any

from mlflow import MlflowClient
from mlflow.entities import Metric, Param, RunTag
from PIL import Image

from truestep.callbacks.trackers.sender import Entry, describe

KEY_TAG, STEP_TAG = "truestep.run", "truestep.last_step"
METRICS_IN_A_REQUEST = 999
"""The server takes 1,000 items at once, and one is our tag."""


class MLflowRun:
    """A `TrackedRun` in MLflow. The server chooses the run's id, so our `key` goes in a tag."""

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
        client = self._client = MlflowClient(tracking_uri)
        found = client.get_experiment_by_name(experiment)
        experiment_id = found.experiment_id if found else client.create_experiment(experiment)
        if runs := client.search_runs([experiment_id], f"tags.`{KEY_TAG}` = '{key}'"):
            run = runs[0]
            client.update_run(run.info.run_id, status="RUNNING")
        else:
            tags = {KEY_TAG: key, "mlflow.source.name": program}
            run = client.create_run(experiment_id, tags=tags, run_name=name)
        self._id = run.info.run_id
        self._sent_images: set[tuple[str, int]] = set()  # A retry must not repeat these.
        self._log_settings(settings, run.data.params, run.data.tags)
        self.last_step = int(run.data.tags.get(STEP_TAG, -1))
        self.location = f"{run.info.run_name} in {client.tracking_uri}"
        if client.tracking_uri.startswith("http"):
            page = f"#/experiments/{experiment_id}/runs/{self._id}"
            self.location = f"{client.tracking_uri.rstrip('/')}/{page}"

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

    One key with a forbidden character or a part such as ".." would fail a whole batch.
    """
    parts = re.sub(r"[^\w\-./ ]", "_", name[:240], flags=flags).split("/")
    return "/".join(re.sub(r"^\.+|^$", "_", part) for part in parts)
