"""Running a run's steps again, up to the one that is to be explained."""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from truestep.callbacks.base import Callback
from truestep.checkpoint.frozen import FrozenWeights
from truestep.checkpoint.resume import Alone, first_whole
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError, InputError, NonFiniteError
from truestep.parallel.tensor_parallel import TensorParallel
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.assembly import assemble, seed_generators, seeded_network, set_schedule
from truestep.recipes.runner.parallelism import follow_kept_plan
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run, read_run
from truestep.report.spikes import LoggedStep, StandingOut
from truestep.step.result import StepResult
from truestep.training.explanation.findings import Explanation
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")


@dataclasses.dataclass
class Replayed:
    """A step's explanation, with what shows whether it is of the step that the run took.

    Attributes:
        logged: None for the step after the log's last, in which the run may have failed.
        loss, grad_norm: As the step gave them when it was run again.
        start: The step of the checkpoint from which that began, or 0.
        ranks: How many the run had at that step.
    """

    explanation: Explanation
    logged: LoggedStep | None
    loss: float
    grad_norm: float
    start: int
    ranks: int


def explain_run(plan: Plan, folder: RunFolder, step: int | None) -> Replayed:
    """Explain that step, or else the worst. Nothing in the folder is changed."""
    folder.changes_in(plan)  # It refuses settings that would make this another run.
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
        training = _Training(plan.recipe_class(plan.settings, files), state, ranks)
        training.run_until(step - 1)
        explanation = training.trainer.explain_next_step(training.data)
        with contextlib.suppress(NonFiniteError):
            training.run_until(step)
    loss, grad_norm = training.figures.get(step, (float("nan"), float("nan")))
    return Replayed(explanation, logged, loss, grad_norm, start, ranks)


def _logged(run: Run, step: int | None) -> LoggedStep | None:
    steps = run.steps["step"]
    if step == run.last_step + 1 and (run.total_steps or step) >= step:
        return None
    if not len(steps):
        raise InputError("this run has logged no step yet. Give --step 1 for its first.")
    standing_out = StandingOut(run)
    if step is None:
        return standing_out.at(standing_out.worst_first()[0])
    (rows,) = (steps == step).nonzero()
    if not len(rows):
        raise InputError(
            f"--step is {step}, and the run has steps {steps[0]:.0f} to {run.last_step}."
        )
    return standing_out.at(rows[0])


def _steps_text(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def _state_before(folder: RunFolder, step: int) -> dict[str, Any] | None:
    """That of the latest whole checkpoint before the step. Without one, the run starts afresh."""
    checkpoints = open_storage(folder.checkpoints)
    for store in map(Store, (checkpoints, checkpoints / "rank-00000")):
        if earlier := [saved for saved in store.steps() if saved < step]:
            try:
                return first_whole(store, earlier, Alone()).read()
            except CheckpointError:
                logger.warning("No checkpoint before step %d can be read.", step)
    return None


@contextlib.contextmanager
def _copy_of_files(folder: RunFolder) -> Iterator[RunFiles]:
    """A recipe may write to its files, as when it notes a picture that it can't read."""
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch, "files")
        if folder.files.is_dir():
            shutil.copytree(folder.files, copy, copy_function=shutil.copyfile)
        yield RunFiles(copy)


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """The run has given them once. Those of the explanation are new."""

    def is_new(record: logging.LogRecord) -> bool:
        return "explanation" in Path(record.pathname).parts

    logger.addFilter(is_new)
    try:
        yield
    finally:
        logger.removeFilter(is_new)


def _options_in_one_process(recipe: Recipe[Any], ranks: int) -> dict[str, Any]:
    """Those with which one process takes the steps that so many ranks took."""
    planned = follow_kept_plan(recipe, ranks)
    given = recipe.trainer_options() | planned
    if isinstance(strategy := given.get("strategy"), TensorParallel):
        ranks = max(1, ranks // strategy.size)  # Those of a group have the same batches.
    accumulation = given.get("gradient_accumulation_steps", 1)
    if not given.get("samples_per_step"):
        accumulation *= ranks
    return {"strategy": "auto", "sink": False, "gradient_accumulation_steps": accumulation}


class _Training(Callback):
    """The recipe's training in one process, without logs or checkpoints.

    Attributes:
        figures: The loss and gradient norm of the step that `run_until` ended with.
    """

    def __init__(self, recipe: Recipe[Any], state: dict[str, Any] | None, ranks: int) -> None:
        self._recipe, settings = recipe, recipe.settings
        recipe.read_data()
        seed_generators(settings.seed)
        recipe.prepare()
        recipe.restore()
        pretrained = state is None or settings.checkpoint.trainable_only
        network = seeded_network(recipe, pretrained=pretrained)
        options = _options_in_one_process(recipe, ranks)
        self.trainer, self.data = assemble(recipe, network, **options), recipe.train_data()
        total_steps = self.trainer.count_steps(settings.epochs, self.data)
        self._steps_per_epoch = set_schedule(recipe, self.trainer, total_steps)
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
            eval_every_steps=self._recipe.eval_every_steps(self._steps_per_epoch),
            callbacks=[*self._callbacks, self],
            max_steps=step,
        )
        if self.trainer.global_step < step:
            raise InputError(
                f"the recipe stopped training at step {self.trainer.global_step} when it was run "
                "again. Has its code or its data changed?"
            )

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if result.step == self._until:
            self.figures = {result.step: (result.loss, result.grad_norm)}
