"""The callback that profiles a few steps of a run."""

import json
import logging
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from truestep._support.checks import check_count
from truestep.callbacks.base import Callback
from truestep.errors import InputError
from truestep.step.result import StepResult
from truestep.training.profiling.flops import FlopMeter
from truestep.training.profiling.recording import Recording
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


class Profile(Callback):
    """A callback that measures where the time of a few steps goes. It changes no bit of the run.

    It writes `trace.json`, a Chrome trace with named parts and layers, and `profile.json`. That
    file has the mean `seconds` that a step spent in `data`, `forward`, `backward`, `reduce`,
    `update` and `hooks`, the same for its `layers`, `flops_per_step` and `peak_memory_bytes`. Rank
    1 writes `trace-1.json` and `profile-1.json`, and so on. Evaluations are left out.

    Args:
        directory: The folder for the files. They replace those of an earlier profile.
        steps: The first and the last step to profile, as `result.step` numbers them. A run that
            ends or resumes between the two gets a profile of the steps that it has taken.

    Attributes:
        figures: The contents of this rank's `profile.json`, or `None` until it is written.
    """

    def __init__(self, directory: str | os.PathLike[str], steps: Sequence[int] = (10, 15)) -> None:
        if isinstance(steps, str) or not isinstance(steps, Sequence) or len(steps) != 2:
            raise TypeError(
                f"steps must be the first and the last step, as (10, 15), got {steps!r}."
            )
        first = max(check_count("The first of steps", steps[0], least=0), 1)
        self.directory = Path(directory)
        self.steps = first, check_count("The last of steps", steps[1], least=first)
        self.figures: dict[str, Any] | None = None
        self._meter: FlopMeter | None = None
        self._recording: Recording | None = None
        self._is_waiting = False
        self._ended: StepResult | None = None
        self._results: list[StepResult] = []

    def on_train_ready(self, trainer: Trainer) -> None:
        try:
            self.directory.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(
                f"Can't make the folder {str(self.directory)!r}: {error.strerror}. "
                "Choose another path."
            ) from error
        self._is_waiting, self._ended, self._results = trainer.global_step < self.steps[1], None, []
        if not self._is_waiting:  # That is no mistake if an earlier start has written the profile.
            is_written = self._path(trainer, "profile").exists()
            self._explain(trainer, logging.INFO if is_written else logging.WARNING, "begins after")
        if self._is_waiting and trainer.settings["sink"]:
            self._meter = trainer.watch_flops()  # Only the steps before the graph can be counted.
        self._approach(trainer, is_after_step=False)

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if self._recording is not None and self._recording.has_started:
            self._ended = result.without_outputs()

    def on_step_settled(self, trainer: Trainer) -> None:
        if self._recording is None or not self._recording.has_started:
            self._approach(trainer, is_after_step=True)
        elif self._ended is not None:  # This hook also follows an evaluation or an epoch's end.
            self._recording.end_step()
            self._results.append(self._ended)
            self._ended = None
            if trainer.global_step < self.steps[1]:
                self._recording.start(is_after_step=True)
            else:
                self._finish(trainer)

    def on_train_end(self, trainer: Trainer) -> None:
        if self._is_waiting and not self._results:
            self._explain(trainer, logging.WARNING, "has ended with")

    def on_train_exit(self, trainer: Trainer) -> None:
        self._finish(trainer)

    def _approach(self, trainer: Trainer, *, is_after_step: bool) -> None:
        """Get ready a step before the first to be profiled, and start when that step is next."""
        ahead = self.steps[0] - trainer.global_step
        if not self._is_waiting or ahead > 2:
            return
        if self._recording is None:
            self._meter = self._meter or trainer.watch_flops()
            self._recording = trainer.watch_parts(self._meter)
        if ahead <= 1:
            self._recording.start(is_after_step=is_after_step)

    def _finish(self, trainer: Trainer) -> None:
        recording, meter, results = self._recording, self._meter, self._results
        self._recording, self._meter, self._results, self._is_waiting = None, None, [], False
        if meter is not None:
            meter.close()
        if recording is None or not (figures := recording.finish(self._path(trainer, "trace"))):
            return
        flops, peak = figures["flops_per_step"], trainer.peak_tflops
        possible = peak and 1e12 * peak * trainer.world_size * figures["step_seconds"]
        self.figures = {
            "samples_per_step": sum(result.samples for result in results) / len(results),
            "items_per_step": sum(result.items for result in results) / len(results),
            "mfu": flops / possible if flops and possible else None,
        } | figures
        path = self._path(trainer, "profile")
        path.write_text(json.dumps(self.figures, indent=2) + "\n", encoding="utf-8")

    def _path(self, trainer: Trainer, name: str) -> Path:
        return self.directory / (f"{name}-{trainer.rank}.json" if trainer.rank else f"{name}.json")

    def _explain(self, trainer: Trainer, level: int, event: str) -> None:
        if trainer.rank == 0:
            logger.log(
                level,
                "Profile writes nothing, since it is for steps %d to %d, and training %s step %d.",
                *self.steps,
                event,
                trainer.global_step,
            )
