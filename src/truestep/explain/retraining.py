"""Training a run again in one process, from one of its checkpoints, without changing the run."""

import contextlib
import itertools
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

from truestep.callbacks.base import Callback
from truestep.checkpoint.finding import find_store
from truestep.checkpoint.frozen import FrozenWeights
from truestep.checkpoint.resume import SingleProcess, first_whole
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.weights import read_state
from truestep.errors import CheckpointError, InputError
from truestep.parallel.tensor_parallel import TensorParallel
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.schedule import schedule_of
from truestep.recipes.runner.assembly import assemble, fix_threads, seed_generators, seeded_network
from truestep.recipes.runner.branches import recorded_parent
from truestep.recipes.runner.earlier_configs import as_at_step, steps_of_changes
from truestep.recipes.runner.parallelism import follow_kept_plan
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run, Start, read_run
from truestep.step.result import StepResult
from truestep.training.trainer import Trainer

logger = logging.getLogger("truestep")

PlanReader = Callable[[RunFolder], Plan]
"""A function that returns the settings in a run's config, with the command's changes."""


def read_log(folder: RunFolder) -> Run:
    folder.fetch(folder.metrics, folder.files)
    if not folder.metrics.is_file():
        raise InputError(f"{folder.location} has no {folder.metrics.name}, so no step to repeat.")
    return read_run(folder.metrics)


def start_of(run: Run, step: int) -> Start | None:
    """Return the start or resume that took `step`, or None if the log has none."""
    return next((start for start in reversed(run.starts) if start.step < step), None)


def ranks_at(run: Run, step: int) -> int:
    return int(start.platform["world_size"]) if (start := start_of(run, step)) else 1


def steps_text(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


class Retraining:
    """Takes a run's steps up to `last` again, each with the settings that it had.

    It starts from the latest checkpoint before `last`. Use it as a context manager.

    Attributes:
        first: The number of steps that were done in that checkpoint, or 0 without one.
    """

    def __init__(self, folder: RunFolder, read_plan: PlanReader, run: Run, last: int) -> None:
        self._folder, self._run, self._exits = folder, run, contextlib.ExitStack()
        self._state = state_before(folder, last)
        self.first = self._state["ledger"]["steps"] if self._state else 0
        self._plans: dict[int, Plan] = {}
        for step in [self.first, *(n for n in steps_of_changes(folder) if self.first < n < last)]:
            then = as_at_step(folder, step)
            # Later settings would repeat the notices of the first.
            with _without_notices() if self._plans else contextlib.nullcontext():
                self._plans[step] = read_plan(then)
                then.show_notices(self._plans[step])
            then.changes_in(self._plans[step])  # Raises for a setting that a run must keep.
        logger.info("Running %s again.", steps_text(self.first + 1, last))

    def __enter__(self) -> "Retraining":
        self._files = self._exits.enter_context(_copy_of_files(self._folder))
        self._exits.enter_context(_without_notices())
        return self

    def __exit__(self, *error: object) -> None:
        self._exits.close()

    def until(self, step: int, callbacks: Sequence[Callback] = ()) -> "RebuiltRun":
        """Train up to `step`, unless a callback stops it earlier, and return the last trainer."""
        for (begin, end), plan in zip(
            itertools.pairwise([*self._plans, None]), self._plans.values(), strict=True
        ):
            # If --max-steps has cut the run short, it has also cut any training in `prepare`.
            recipe = self._folder.create_recipe(plan, self._run.last_step or None, self._files)
            rebuilt = RebuiltRun(recipe, self._state, ranks_at(self._run, (begin or 0) + 1))
            self._state = None
            rebuilt.run_until(step if end is None else end, callbacks)
            if rebuilt.trainer.global_step != end:
                break
            self._state = rebuilt.trainer.state_dict()
        return rebuilt


def saved_steps(folder: RunFolder) -> set[int]:
    """Return the steps of a run's checkpoints, damaged or not. A lone log has none."""
    store = None if folder.path.is_file() else find_store(open_storage(folder.checkpoints))
    return set(store.steps() if store else ())


def state_before(folder: RunFolder, step: int) -> dict[str, Any] | None:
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


def state_at(folder: RunFolder, step: int) -> dict[str, Any] | None:
    """Return the state in the checkpoint of `step`, or None if that is absent or damaged."""
    store = find_store(open_storage(folder.checkpoints))
    if store and step in store.steps():
        try:
            return first_whole(store, [step], SingleProcess()).read()
        except CheckpointError:
            logger.warning("The checkpoint of step %d can't be read.", step)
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
    return {"strategy": "auto", "gradient_accumulation_steps": accumulation}


class RebuiltRun(Callback):
    """A recipe's trainer, rebuilt in one process without logs or checkpoints, to replay steps.

    It starts from the checkpoint's `state`, or from step 0 for None. It is also the callback with
    which `run_until` stops training at a given step.
    """

    def __init__(self, recipe: Recipe[Any], state: dict[str, Any] | None, ranks: int) -> None:
        self._recipe, settings = recipe, recipe.settings
        fix_threads(settings)
        recipe.read_data()
        seed_generators(settings.seed)
        recipe.prepare()
        recipe.restore()
        pretrained = state is None or bool(state.get("frozen"))
        network = seeded_network(recipe, pretrained=pretrained)
        options = _options_in_one_process(recipe, ranks)
        self.trainer, self.data = assemble(recipe, network, **options), recipe.train_data()
        self._schedule = schedule_of(recipe, self.trainer, self.data)
        if state is not None:
            FrozenWeights(network, self.trainer.gather).put_back(state)
            self.trainer.load_state_dict(state)
        self._callbacks, self._eval_data = recipe.callbacks(), recipe.validation_data()
        self._until = 0

    def run_until(self, step: int, callbacks: Sequence[Callback] = ()) -> None:
        self._until = step
        self.trainer.train(
            None,
            self.data,
            eval_data=self._eval_data,
            eval_every_steps=self._recipe.eval_every_steps(self._schedule.steps_per_epoch),
            eval_every_epochs=self._recipe.eval_every_epochs(),
            callbacks=[self._schedule, *self._callbacks, *callbacks, self],
            max_steps=step + 1,  # A stop comes first, and is not followed by an evaluation.
            max_items=self._schedule.max_items,
            progress=False,
        )

    def on_train_begin(self, trainer: Trainer) -> None:
        if trainer.global_step >= self._until:
            trainer.stop()

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        if result.step == self._until:
            trainer.stop()
