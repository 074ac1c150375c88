"""The callbacks that log to an experiment tracker: MLflow or Weights & Biases."""

import base64
import importlib.util
import json
import logging
import os
import secrets
import sys
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from truestep._support.checks import check_count
from truestep._support.credentials import without_url_secrets
from truestep.callbacks.reporter import Reporter, as_png, curve_names, numbers_in, step_numbers
from truestep.callbacks.row_file import Row
from truestep.callbacks.trackers.entry_queue import EntryQueue
from truestep.callbacks.trackers.sender import Entry, has_database_client
from truestep.callbacks.trackers.uploader import Uploader
from truestep.errors import InputError
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class TrackerLog(Reporter):
    """The base of callbacks that send each step's values and images to an experiment tracker.

    All that is logged at one step forms one entry, which is queued once the step is over. A
    checkpoint holds a random key that identifies the tracker's run, and the entries that the
    tracker may lack. So saving needn't wait for the tracker, and a resume on any machine leaves no
    gap.

    Attributes:
        title: The tracker's name in messages.
        package: The import name of the tracker's client, which is also the name of our extra.
        run_class: The "module:class" path of the `TrackedRun` that the sender process creates.
        unconfirmed_bytes: How much of the sent entries to keep, for a client that buffers them.
    """

    title: ClassVar[str]
    package: ClassVar[str]
    run_class: ClassVar[str]
    unconfirmed_bytes: ClassVar[int] = 0

    def __init__(
        self,
        destination: dict[str, str | None],
        name: str | None,
        settings: Mapping[str, Any] | None,
        every_steps: int,
    ) -> None:
        super().__init__()
        spec = importlib.util.find_spec(self.package)
        if spec is None or spec.origin is None:  # A folder of old runs may have the same name.
            raise InputError(
                f"{type(self).__name__} needs {self.title}'s client, which comes with an extra: "
                f'pip install "path/to/truestep[{self.package}]"'
            )
        if not isinstance(settings, Mapping | None):
            raise TypeError(f"settings must be a dict, got a {type(settings).__name__}.")
        self.every_steps = check_count("every_steps", every_steps)
        self._destination = destination | {"name": name if name is None else _text("name", name)}
        self._settings = _plain(dict(settings or {}))
        self._key: str | None = None
        self._entries = EntryQueue(self.unconfirmed_bytes)
        self._entry: Entry | None = None
        self._uploader: Uploader | None = None

    def _forget_run(self) -> None:
        self._key = None

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        self._ending, self._settled_step = "failed", -1
        if not self.reporting:
            return
        if self._key is None or trainer.global_step == 0 or self.start == "branch":
            self.load_state_dict({"key": secrets.token_hex(8), "backlog": "", "entry": "null"})
        settings = _plain(trainer.settings | _describe_optimizers(trainer)) | self._settings
        open_request = {"kind": self.run_class, "key": self._key, "program": sys.argv[0]}
        open_request |= self._destination | {"settings": settings}  # type: ignore[arg-type]
        first_step = {"first_step": trainer.global_step}
        self._uploader = Uploader(self.title, open_request | first_step, self._entries)

    def report_step(self, row: Row, result: StepResult) -> None:
        self._queue_entry(before=row["step"])
        if row["skipped"] or row["step"] % self.every_steps == 0:
            numbers = step_numbers(row) | {"train/epoch": row["epoch"]}
            self._entry_at(row["step"], row["time"])["values"] |= {
                name: float(value) for name, value in numbers.items()
            }

    def on_eval_end(self, trainer: Trainer, scores: dict[str, Any]) -> None:
        self._add_values(trainer, numbers_in({"eval": scores}, longest_list=100))

    def on_log(self, trainer: Trainer, name: str, value: float) -> None:
        self._add_values(trainer, {f"terms/{name}": value})

    def on_image(self, trainer: Trainer, name: str, pixels: np.ndarray) -> None:
        if self.reporting:
            self.catch_up(before=trainer.global_step)
            entry = self._entry_at(trainer.global_step, time.time())
            picture = base64.b64encode(as_png(pixels)).decode()
            entry["images"] |= curve_names(trainer, {name: picture})

    def on_step_settled(self, trainer: Trainer) -> None:
        super().on_step_settled(trainer)
        self._settled_step = trainer.global_step

    def on_train_end(self, trainer: Trainer) -> None:
        self._ending, self._settled_step = "finished", trainer.global_step

    def on_interrupt(self, trainer: Trainer) -> None:
        self._ending = "killed"

    def close(self) -> None:
        uploader, self._uploader = self._uploader, None
        if uploader is not None:
            # A step whose evaluation was cut short is sent by the run that completes it.
            self._queue_entry(before=self._settled_step + 1)
            uploader.close(self._ending, self._settled_step)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {"key": self._key, "backlog": self._entries.text(), "entry": json.dumps(self._entry)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._uploader is not None:  # A hook that begins or ends training went back.
            return
        self._key, self._entry = state["key"], json.loads(state["entry"])
        self._entries = EntryQueue(self.unconfirmed_bytes)
        for line in state["backlog"].splitlines():
            self._entries.add(line)

    def _add_values(self, trainer: Trainer, values: dict[str, float]) -> None:
        if self.reporting:
            self.catch_up()
            entry = self._entry_at(trainer.global_step, time.time())
            entry["values"] |= curve_names(trainer, values)

    def _entry_at(self, step: int, when: float) -> Entry:
        """Return the entry in which the values and images of `step` are collected before sending.

        If another step's entry was being filled, it is queued, and a new one gets the time `when`.
        """
        if self._entry is None or self._entry["step"] != step:
            self._queue_entry()
            self._entry = Entry(step=step, time=when, values={}, images={})
        return self._entry

    def _queue_entry(self, before: int = sys.maxsize) -> None:
        """Queue the entry that is being filled for sending, if its step is below `before`."""
        if self._entry is not None and self._entry["step"] < before:
            had_dropped = self._entries.dropped
            self._entries.add(json.dumps(self._entry, separators=(",", ":")))
            self._entry = None
            if self._entries.dropped and not had_dropped:
                logger.warning("%s is too far behind, and will lack some steps.", self.title)


class MLflowLog(TrackerLog):
    """A callback that logs settings, steps, scores and images to MLflow.

    It needs the `mlflow` extra.

    Rank 0 sends from a separate process, about once a second. A resume continues the same MLflow
    run, with each step once. If the server is down, training goes on with a warning, and up to 64
    MiB of steps are kept until the server is back.

    MLflow can't delete steps. So if training goes back to a checkpoint and then gets other losses
    or rates than MLflow holds, it goes on in a copy of the run without the abandoned steps. The
    earlier run gets the tag `truestep.abandoned_after`, and "(abandoned)" in its name.

    Args:
        experiment: The experiment's name. It is created if it doesn't exist.
        tracking_uri: The address of the server or store. The default is `MLFLOW_TRACKING_URI`,
            or else MLflow's local store. Without SQLAlchemy, that is the folder `mlruns`.
        name: The run's name. By default MLflow chooses one.
        settings: More settings to log, beside those of the trainer and its optimizers.
        every_steps: Send every this many steps. A skipped step is always sent.
    """

    title, package = "MLflow", "mlflow"
    run_class = "truestep.callbacks.trackers.mlflow_run:MLflowRun"

    def __init__(
        self,
        experiment: str,
        tracking_uri: str | None = None,
        *,
        name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        every_steps: int = 1,
    ) -> None:
        uri = None if tracking_uri is None else str(tracking_uri)
        destination = {"experiment": _text("experiment", experiment), "tracking_uri": uri}
        super().__init__(destination, name, settings, every_steps)
        scheme = (uri or os.environ.get("MLFLOW_TRACKING_URI", "")).partition(":")[0]
        is_database = scheme.partition("+")[0] in ("sqlite", "postgresql", "mysql", "mssql")
        if is_database and not has_database_client():
            raise InputError(
                f"MLflow needs more packages for a {scheme} database: pip install sqlalchemy "
                "alembic. Or give the address of a server, or a folder, as the tracking URI."
            )


class WandbLog(TrackerLog):
    """A callback that logs settings, steps, scores and images to Weights & Biases.

    It needs the `wandb` extra, and handles resumes and outages as `MLflowLog` does. The API key,
    entity, mode, group and folder come from `wandb login` and the `WANDB_*` variables. A run that
    is abandoned gets the tag "abandoned", and its copy has its numbers but not its images.

    Args:
        project: The project's name.
        name: The run's name. By default W&B chooses one.
        settings: More settings to log, beside those of the trainer and its optimizers.
        every_steps: Send every this many steps. A skipped step is always sent.
    """

    title, package = "W&B", "wandb"
    run_class = "truestep.callbacks.trackers.wandb_run:WandbRun"
    unconfirmed_bytes = 1 << 20

    def __init__(
        self,
        project: str,
        *,
        name: str | None = None,
        settings: Mapping[str, Any] | None = None,
        every_steps: int = 1,
    ) -> None:
        super().__init__({"project": _text("project", project)}, name, settings, every_steps)


def _text(option: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise InputError(f"{option} must be a name, got {value!r}.")
    return value


def _plain(settings: dict[str, Any]) -> dict[str, Any]:
    """Return `settings` as JSON values, with any other value as text, and no URL's secrets."""
    return without_url_secrets(json.loads(json.dumps(settings, default=str, skipkeys=True)))


def _describe_optimizers(trainer: Trainer) -> dict[str, Any]:
    """Return each optimizer's class and constructor defaults, as settings for the tracker."""
    return {
        f"optimizer_{number}" if number else "optimizer": {"class": type(each).__name__}
        | each.defaults
        for number, each in enumerate(trainer.optimizers)
    }
