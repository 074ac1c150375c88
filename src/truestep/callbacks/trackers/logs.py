"""The callbacks that log to a tracker."""

import base64
import importlib.util
import json
import logging
import secrets
import sys
import time
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from truestep._support.checks import check_count
from truestep.callbacks.reporter import Reporter, as_png, numbers_in, step_numbers
from truestep.callbacks.row_file import Row
from truestep.callbacks.trackers.backlog import Backlog
from truestep.callbacks.trackers.courier import Courier
from truestep.callbacks.trackers.sender import Entry
from truestep.errors import InputError
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class TrackerLog(Reporter):
    """Sends an entry for each step, once nothing more can be logged at that step.

    A checkpoint holds the run's key and the entries that the tracker may lack. So it needn't wait
    for the tracker, and a resume on any machine leaves no gap.
    """

    title: ClassVar[str]
    package: ClassVar[str]
    """The name of the client, and of our extra."""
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
        self._backlog = Backlog(self.unconfirmed_bytes)
        self._entry: Entry | None = None
        self._courier: Courier | None = None

    def on_train_begin(self, trainer: Trainer) -> None:
        super().on_train_begin(trainer)
        self._ending, self._settled_step = "failed", -1
        if not self.reporting:
            return
        if self._key is None or trainer.global_step == 0:
            self.load_state_dict({"key": secrets.token_hex(8), "backlog": "", "entry": "null"})
        settings = _plain(trainer.settings | _describe_optimizers(trainer)) | self._settings
        opening = {"kind": self.run_class, "key": self._key, "program": sys.argv[0]}
        opening |= self._destination | {"settings": settings}  # type: ignore[arg-type]
        self._courier = Courier(self.title, opening, self._backlog, trainer.global_step)

    def report_step(self, row: Row, result: StepResult) -> None:
        self._seal(before=row["step"])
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
            entry["images"][name] = base64.b64encode(as_png(pixels)).decode()

    def on_step_settled(self, trainer: Trainer) -> None:
        super().on_step_settled(trainer)
        self._settled_step = trainer.global_step

    def on_train_end(self, trainer: Trainer) -> None:
        self._ending, self._settled_step = "finished", trainer.global_step

    def on_interrupt(self, trainer: Trainer) -> None:
        self._ending = "killed"

    def close(self) -> None:
        courier, self._courier = self._courier, None
        if courier is not None:
            # A step whose evaluation was cut short is sent by the run that completes it.
            self._seal(before=self._settled_step + 1)
            courier.close(self._ending)

    def state_dict(self) -> dict[str, Any]:
        self.catch_up()
        return {"key": self._key, "backlog": self._backlog.text(), "entry": json.dumps(self._entry)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._courier is not None:  # A callback has rolled training back. The run stays.
            return
        self._key, self._entry = state["key"], json.loads(state["entry"])
        self._backlog = Backlog(self.unconfirmed_bytes)
        for line in state["backlog"].splitlines():
            self._backlog.add(line)

    def _add_values(self, trainer: Trainer, values: dict[str, float]) -> None:
        if self.reporting:
            self.catch_up()
            self._entry_at(trainer.global_step, time.time())["values"] |= values

    def _entry_at(self, step: int, when: float) -> Entry:
        if self._entry is None or self._entry["step"] != step:
            self._seal()
            self._entry = Entry(step=step, time=when, values={}, images={})
        return self._entry

    def _seal(self, before: int = sys.maxsize) -> None:
        if self._entry is not None and self._entry["step"] < before:
            had_dropped = self._backlog.dropped
            self._backlog.add(json.dumps(self._entry, separators=(",", ":")))
            self._entry = None
            if self._backlog.dropped and not had_dropped:
                logger.warning("%s is too far behind, and will lack some steps.", self.title)


class MLflowLog(TrackerLog):
    """Log settings, steps, terms, scores and images to MLflow. Needs the `mlflow` extra.

    A resume carries on the same run. A server that is down costs a warning.

    Args:
        experiment: Its name. It is created if need be.
        tracking_uri: Unset, MLflow's own choice, which follows `MLFLOW_TRACKING_URI`.
        name: The run's name.
        settings: Your own, to log beside those of the trainer and its optimizers.
        every_steps: Thins the steps out. A skipped step is sent all the same.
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


class WandbLog(TrackerLog):
    """Log the same as `MLflowLog` to a project in Weights & Biases. Needs the `wandb` extra.

    The key, entity, mode, group and folder come from `wandb login` and the `WANDB_*` variables.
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
    return json.loads(json.dumps(settings, default=str, skipkeys=True))


def _describe_optimizers(trainer: Trainer) -> dict[str, Any]:
    """Each one's class and arguments, which a schedule leaves as they are."""
    return {
        f"optimizer_{number}" if number else "optimizer": {"class": type(each).__name__}
        | each.defaults
        for number, each in enumerate(trainer.optimizers)
    }
