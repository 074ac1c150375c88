"""Replaying a run from a checkpoint up to the step that is to be explained."""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.callbacks.base import Callback
from truestep.checkpoint.finding import find_store
from truestep.checkpoint.frozen import FrozenWeights
from truestep.checkpoint.resume import SingleProcess, first_whole
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.weights import read_state
from truestep.errors import CheckpointError, InputError, NonFiniteError
from truestep.parallel.tensor_parallel import TensorParallel
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.schedule import RunSchedule
from truestep.recipes.runner.assembly import assemble, seed_generators, seeded_network
from truestep.recipes.runner.branches import recorded_parent
from truestep.recipes.runner.parallelism import follow_kept_plan
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run, read_run
from truestep.report.spikes import LoggedStep, StepOutliers
from truestep.step.result import StepResult
from truestep.training.explanation.findings import Explanation
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


@dataclasses.dataclass
class Replayed:
    """A replayed step's explanation, with the values that show whether it matches the log.

    Attributes:
        explanation: What the trainer found about the step's samples and layers.
        logged: The step as the log has it. It is None for the step after the log's last, in which
            the run may have failed.
        loss: The step's loss in the replay.
        grad_norm: The step's gradient norm in the replay.
        start: The step of the checkpoint from which the replay began, or 0 without a checkpoint.
        ranks: The number of ranks that the original run had at this step.
    """

    explanation: Explanation
    logged: LoggedStep | None
    loss: float
    grad_norm: float
    start: int
    ranks: int


def explain_run(plan: Plan, folder: RunFolder, step: int | None) -> Replayed:
    """Retrain from a checkpoint up to `step`, and find the samples and layers that dominate it.

    Without `step`, the log's most abnormal step is taken. `plan` has the recipe's name and
    settings. The replay runs in this process, and changes nothing in the run folder.
    """
    folder.changes_in(plan)  # Raises if a setting was changed that a run must keep.
    folder.fetch(folder.metrics, folder.files)
    if not folder.metrics.is_file():
        raise InputError(f"{folder.location} has no {folder.metrics.name}, so no step to explain.")
    run = read_run(folder.metrics)
    logged = _logged(run, step)
    step = logged.step if logged else run.last_step + 1
    starts = [start for start in run.starts if start.step < step]
    ranks = int(starts[-1].platform["world_size"]) if starts else 1
    state = _state_before(folder, step)
    start = state["ledger"]["steps"] if state else 0
    logger.info("Running %s again.", _steps_text(start + 1, step))
    with _copy_of_files(folder) as files, _without_notices():
        training = _Training(folder.create_recipe(plan, files=files), state, ranks)
        training.run_until(step - 1)
        explanation = training.trainer.explain_next_step(training.data)
        with contextlib.suppress(NonFiniteError):
            training.run_until(step)
    loss, grad_norm = training.figures.get(step, (float("nan"), float("nan")))
    return Replayed(explanation, logged, loss, grad_norm, start, ranks)


def _logged(run: Run, step: int | None) -> LoggedStep | None:
    """Return the log's record of `step`, or of its most abnormal step if `step` is None.

    The step after the log's last has no record but can be explained, since the run may have failed
    in it. So it gives None, unless the run has finished. Any other absent step raises `InputError`.
    """
    steps = run.steps["step"]
    if step == run.last_step + 1 and (run.total_steps or step) >= step:
        return None
    if not len(steps):
        raise InputError("this run has logged no step yet. Give --step 1 for its first.")
    outliers = StepOutliers(run)
    if step is None:
        return outliers.at(outliers.worst_first()[0])
    (rows,) = (steps == step).nonzero()
    if not len(rows):
        raise InputError(
            f"--step is {step}, and the run has steps {steps[0]:.0f} to {run.last_step}."
        )
    return outliers.at(rows[0])


def _steps_text(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def _state_before(folder: RunFolder, step: int) -> dict[str, Any] | None:
    """Return the state in the latest readable checkpoint before `step`, or None without one.

    A run that was started from another run's checkpoint falls back on that checkpoint.
    """
    store = find_store(open_storage(folder.checkpoints))
    if store and (earlier := [saved for saved in store.steps() if saved < step]):
        try:
            return first_whole(store, earlier, SingleProcess()).read()
        except CheckpointError:
            logger.warning("No checkpoint before step %d can be read.", step)
    if parent := recorded_parent(folder):
        return read_state(open_storage(parent.checkpoint))
    return None


@contextlib.contextmanager
def _copy_of_files(folder: RunFolder) -> Iterator[RunFiles]:
    """Yield a temporary copy of the run's `files/` folder.

    A recipe may write there, as when it records an unreadable image, and the run must not change.
    """
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "files")
        if folder.files.is_dir():
            shutil.copytree(folder.files, copy, copy_function=shutil.copyfile)
        yield RunFiles(copy)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Hide the library's log messages in a block, except those of `training/explanation`.

    The replay would otherwise repeat the notices that the original run has shown.
    """

    def is_new(record: logging.LogRecord) -> bool:
        return "explanation" in Path(record.pathname).parts

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _options_in_one_process(recipe: Recipe[Any], ranks: int) -> dict[str, Any]:
    """Return trainer options with which one process takes the steps that `ranks` ranks took.

    Gradient accumulation takes the place of the data-parallel ranks.
    """
    planned = follow_kept_plan(recipe, ranks)
    given = recipe.trainer_options() | planned
    if isinstance(strategy := given.get("strategy"), TensorParallel):
        ranks = max(1, ranks // strategy.size)  # A tensor-parallel group shares its batches.
    accumulation = given.get("gradient_accumulation_steps", 1)
    if not given.get("samples_per_step"):
        accumulation *= ranks
    return {"strategy": "auto", "sink": False, "gradient_accumulation_steps": accumulation}


class _Training(Callback):
    """A recipe's trainer, rebuilt in one process without logs or checkpoints, to replay steps.

    It starts from the checkpoint's `state`, or from step 0 for None. It is also the callback with
    which `run_until` stops training at a given step.

    Attributes:
        figures: Maps the last step of the latest `run_until` to its loss and gradient norm.
    """

    def __init__(self, recipe: Recipe[Any], state: dict[str, Any] | None, ranks: int) -> None:
        self._recipe, settings = recipe, recipe.settings
        recipe.read_data()
        seed_generators(settings.seed)
        recipe.prepare()
        recipe.restore()
        pretrained = state is None or bool(state.get("frozen"))
        network = seeded_network(recipe, pretrained=pretrained)
        options = _options_in_one_process(recipe, ranks)
        self.trainer, self.data = assemble(recipe, network, **options), recipe.train_data()
        self._schedule = RunSchedule.of(recipe, self.trainer, self.data)
        if state is not None:
            FrozenWeights(network, self.trainer.gather).put_back(state)
            self.trainer.load_state_dict(state)
        self._callbacks, self._eval_data = recipe.callbacks(), recipe.validation_data()
        self._until = 0
        self.figures: dict[int, tuple[float, float]] = {}

    def run_until(self, step: int) -> None:
        self._until = step
        self.trainer.train(
            None,
            self.data,
            eval_data=self._eval_data,
            eval_every_steps=self._recipe.eval_every_steps(self._schedule.steps_per_epoch),
            eval_every_epochs=self._recipe.eval_every_epochs(),
            callbacks=[self._schedule, *self._callbacks, self],
            max_steps=step + 1,  # A stop comes first, and is not followed by an evaluation.
            progress=False,
        )
        if self.trainer.global_step < step:
            raise InputError(
                f"the recipe stopped training at step {self.trainer.global_step} when it was run "
                "again. Has its code or its data changed?"
            )

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.global_step >= self._until:
            trainer.stop()

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if result.step == self._until:
            trainer.stop()
            self.figures = {result.step: (result.loss, result.grad_norm)}
