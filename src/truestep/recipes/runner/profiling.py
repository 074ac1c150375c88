"""Profiling a few steps of a recipe, without a run folder."""

import shutil
from pathlib import Path
from typing import Any

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.common.schedule import schedule_of
from truestep.recipes.runner.assembly import assemble, fix_threads, seed_generators, seeded_network
from truestep.recipes.runner.parallelism import follow_plan
from truestep.recipes.runner.plan import Plan

WARM_UP = 5
"""The steps before the profiled ones, which compile, start workers and fill caches."""
_NEVER = 2**62


def profile_recipe(plan: Plan, folder: Path, scratch: Path, steps: int) -> tuple[Any, ts.Trainer]:
    """Train a new network, and write a `Profile` of `steps` steps to `folder`, on every rank.

    `scratch` is a path, the same for all ranks, for the files that a run would keep. It is deleted
    at the end. Returns the profile's figures and the trainer.
    """
    try:
        files = RunFiles(scratch, plan.settings.timeout_seconds)
        files.run_folder = folder
        unscored = {"score_before": False} if hasattr(plan.settings, "score_before") else {}
        recipe = plan.recipe_class(
            plan.settings.model_copy(update=unscored), files, WARM_UP + steps
        )
        fix_threads(plan.settings)
        recipe.read_data()
        seed_generators(plan.settings.seed)
        recipe.prepare()
        recipe.restore()
        return _train(recipe, folder, steps)
    finally:
        if is_main_process():
            shutil.rmtree(scratch, ignore_errors=True)


def _train(recipe: Recipe[Any], folder: Path, steps: int) -> tuple[Any, ts.Trainer]:
    network = seeded_network(recipe, pretrained=True)
    trainer = assemble(recipe, network, **follow_plan(recipe, network))
    data, eval_data = recipe.train_data(), recipe.validation_data()
    schedule = schedule_of(recipe, trainer, data)
    epochs = schedule.epochs
    total = schedule.steps_per_epoch if epochs is None else trainer.count_steps(epochs, data)
    if total < 2:
        raise InputError(
            "this run has only one step, which also does the set-up. Raise its length, as with "
            "epochs=10, to profile it."
        )
    last = min(WARM_UP + steps, total)
    profile = ts.Profile(folder, (max(last - steps, min(WARM_UP, last // 2)) + 1, last))
    log = ts.JsonLinesLog(recipe.files.folder / "metrics.jsonl")
    trainer.train(
        None,
        data,
        eval_data=eval_data,  # A schedule or a callback may require it.
        eval_every_steps=None if eval_data is None else _NEVER,
        callbacks=[schedule, *recipe.callbacks(), log, profile, _StopAfter(last)],
        max_steps=last + 1,  # A run that a limit ends would be evaluated.
        max_items=schedule.max_items,
        progress=False,
    )
    if profile.figures is None:
        raise InputError(
            f"training has ended after {trainer.global_step} steps, too few to profile."
        )
    return profile.figures, trainer


class _StopAfter(ts.Callback):
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step_settled(self, trainer: ts.Trainer) -> None:
        if trainer.global_step >= self._step:
            trainer.stop()
