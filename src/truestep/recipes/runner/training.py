"""Training a recipe in a run folder, from its start or from where it stopped."""

from __future__ import annotations

import gc
import logging
import platform
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

import truestep as ts
from truestep.checkpoint import is_checkpoint, is_trainable_only, newest_step
from truestep.migrations.run_folders import FORMAT_VERSION
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import is_main_process
from truestep.recipes.common.findings import Findings
from truestep.recipes.common.schedule import schedule_of
from truestep.recipes.config.settings import TrainerSettings
from truestep.recipes.runner.assembly import (
    assemble,
    build_checkpoint,
    build_trackers,
    check_followed_scores,
    fix_threads,
    seed_generators,
    seeded_network,
)
from truestep.recipes.runner.branches import Parent, recorded_parent
from truestep.recipes.runner.earlier_configs import keep_earlier_config
from truestep.recipes.runner.parallelism import follow_plan
from truestep.recipes.runner.plan import Plan
from truestep.recipes.runner.run_folder import RunFolder
from truestep.recipes.runner.sources import keep_sources
from truestep.recipes.runner.trained import load_network, scoring_trainer, stopping_at_conflicts

logger = logging.getLogger("truestep")


def finished_summary(plan: Plan, folder: RunFolder, max_steps: int | None) -> dict[str, Any] | None:
    """Return the run's summary if this command leaves nothing to train, and otherwise None.

    It writes nothing. If the run's data, base model or code has moved, it returns None too, so that
    `train` checks the new places and records them.
    """
    summary = folder.read_summary() if folder.has_started() else None
    if summary is None:
        return None
    changes = folder.changes_in(plan)
    if changes and folder.are_moves(changes, plan):
        return None
    stays_stopped = summary["stopped"] and not any(k.startswith("early_stopping") for k in changes)
    has_budget = "max_items" in summary
    if stays_stopped:
        notice = f"This run has already finished: it stopped early, at step {summary['step']}."
    elif "max_items" in changes or (has_budget and "epochs" in changes):
        return None  # Only the data can tell how far the run now goes.
    elif has_budget and summary["items"] >= summary["max_items"]:
        notice = (
            f"This run has already finished, after {summary['items']:,.0f} items. Raise max_items "
            "to go on."
        )
    elif not has_budget and summary["epoch"] >= plan.settings.epochs:
        notice = (
            f"This run has already finished, at epoch {summary['epoch']}. Raise epochs to go on."
        )
    elif max_steps is not None and summary["step"] >= max_steps:
        notice = f"This run has already done {summary['step']} steps. Raise --max-steps."
    else:
        return None
    if (saved := newest_step(folder.checkpoints) or 0) < summary["step"]:
        logger.warning(
            "The checkpoint of step %d is lost or damaged, so the steps after %d are done again.",
            summary["step"],
            saved,
        )
        return None
    logger.info("%s", notice)
    if changes:
        logger.warning("Nothing is left to train, so not changed: %s.", ", ".join(changes.values()))
    return summary


def train(
    plan: Plan,
    folder: RunFolder,
    max_steps: int | None = None,
    last: Sequence[ts.Callback] = (),
    parent: Parent | None = None,
    conclude: Callable[[dict[str, Any]], object] = lambda summary: None,
) -> dict[str, Any]:
    """Train or resume the run, score it, and return its summary. Call it on every rank.

    `plan` has the recipe's name and settings. The callbacks in `last` run after the recipe's
    callbacks, the logs and the checkpoint. With a `parent`, the run has no checkpoint yet, and
    starts from one of that other run's. `conclude` is called with the summary while the folder is
    still locked, so that what it writes there can't replace the files of a later start.
    """
    settings, main = plan.settings, is_main_process()
    with folder.claimed() if main else nullcontext():
        if parent is None and folder.parent.exists() and not is_checkpoint(folder.checkpoints):
            parent = recorded_parent(folder)
        started = main and folder.has_started()
        earlier = parent.folder if parent else folder
        changes: dict[str, str] = {}
        if started or (main and parent):
            changes = (folder if started else earlier).changes_in(plan)
            earlier.show_notices(plan)
        files = folder.run_files(settings.timeout_seconds)
        files.run_folder = folder.path
        if parent:
            if main:
                parent.record_in(folder)
            if main and not started:
                folder.write_config(plan, parent.folder)
            parent.hand_down(files)
        recipe = earlier.create_recipe(plan, max_steps, files)
        fix_threads(settings)
        with stopping_at_conflicts(files, earlier, plan):
            recipe.read_data()
        if main and not folder.has_started():
            folder.write_config(plan)
        if main and not started:
            folder.store()
        seed_generators(settings.seed)
        keep_sources(plan, recipe.files)
        recipe.prepare()
        recipe.restore()
        check_followed_scores(recipe)

        trainer, scores_best = _fit(recipe, plan, folder, parent, changes, max_steps, last)
        summary = _summary(plan, recipe, trainer, max_steps)
        if scores_best:
            del trainer
            gc.collect()  # The device may have no room for a second network beside the first.
            trainer = scoring_trainer(recipe, load_network(recipe, folder, best=True))
            summary["weights"] = "best"
        summary["eval"] = recipe.score(trainer)
        found = Findings(step=summary["step"], sections=list(recipe.findings(trainer)))
        if main:
            if found.sections:
                folder.write_findings(found)
            folder.write_summary(summary)
            folder.store()
        conclude(summary)
    return summary


def _fit(
    recipe: Recipe[Any],
    plan: Plan,
    folder: RunFolder,
    parent: Parent | None,
    changes: dict[str, str],
    max_steps: int | None,
    last: Sequence[ts.Callback],
) -> tuple[ts.Trainer, bool]:
    """Build the recipe's network, trainer and callbacks, and train.

    Returns the trainer, and whether the final scores should come from the best checkpoint and not
    from the trainer's weights. That needs `checkpoint.use_best`, and a best checkpoint.
    """
    settings = plan.settings
    start_from = parent.checkpoint if parent else None
    checkpoint = build_checkpoint(
        settings, folder.checkpoints, start_from=start_from, before_commit=folder.store
    )
    saved = start_from or (checkpoint.latest_path and folder.checkpoints)
    pretrained = saved is None or is_trainable_only(saved)
    network = seeded_network(recipe, pretrained=pretrained)
    trainer = assemble(recipe, network, **follow_plan(recipe, network))
    data = recipe.train_data()
    schedule = schedule_of(recipe, trainer, data)
    trainer.train(
        schedule.epochs,
        data,
        eval_data=recipe.validation_data(),
        eval_every_steps=recipe.eval_every_steps(schedule.steps_per_epoch),
        eval_every_epochs=recipe.eval_every_epochs(),
        callbacks=[
            _RecordChanges(plan, folder, changes),
            schedule,
            *_callbacks(recipe, folder),
            checkpoint,
            *last,
        ],
        max_steps=max_steps,
        max_items=schedule.max_items,
    )
    recipe.schedule_position = float  # The schedule would keep the trainer in memory.
    # Rank 0 decides for all: only it is sure to have seen its last write.
    use_best = settings.checkpoint.use_best
    return trainer, use_best and trainer.gather(checkpoint.best_path is not None)[0]


class _RecordChanges(ts.Callback):
    """A callback that logs a resume's changed settings, and writes them to `config.yaml`.

    It also deletes `summary.json`, which marks a run as finished. It acts when training begins, so
    that settings which the checkpoint refuses are not stored.
    """

    def __init__(self, plan: Plan, folder: RunFolder, changes: dict[str, str]) -> None:
        self._plan, self._folder, self._changes = plan, folder, changes

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        for key, change in self._changes.items():
            if key.split(".")[0] not in TrainerSettings.model_fields:  # The checkpoint logs these.
                logger.info("Changed %s.", change)
        if is_main_process():
            self._folder.summary.unlink(missing_ok=True)  # It would say that the run has ended.
            keep_earlier_config(self._folder, self._plan, trainer.global_step)
            if self._changes or not self._folder.has_heading_of(self._plan):
                self._folder.write_config(self._plan)
            self._folder.store()


def _callbacks(recipe: Recipe[Any], folder: RunFolder) -> list[ts.Callback]:
    settings = recipe.settings
    callbacks = [*recipe.callbacks(), ts.JsonLinesLog(folder.metrics), ts.ProgressBar()]
    if settings.tensorboard:
        callbacks.append(ts.TensorBoardLog(folder.tensorboard))
    callbacks += build_trackers(settings, folder.path.name)
    if settings.early_stopping:
        callbacks.append(ts.EarlyStopping(**dict(settings.early_stopping)))
    return callbacks


def _summary(
    plan: Plan, recipe: Recipe[Any], trainer: ts.Trainer, max_steps: int | None
) -> dict[str, Any]:
    cut_short = max_steps is not None and trainer.global_step >= max_steps
    is_unfinished, items = trainer.epoch < plan.settings.epochs, {}
    if budget := recipe.budget():
        is_unfinished = trainer.items_seen < budget[0]
        items = {"items": trainer.items_seen, "max_items": budget[0]}
    return {
        "format_version": FORMAT_VERSION,
        "recipe": plan.name,
        "epoch": trainer.epoch,
        "step": trainer.global_step,
        **items,
        "stopped": is_unfinished and not cut_short,
        "weights": "last",
        "eval": {},
        "history": trainer.history,
        "device": str(trainer.device),
        "world_size": trainer.world_size,
        "versions": {
            "truestep": ts.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    }
