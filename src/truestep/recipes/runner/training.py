"""Training a recipe in a run folder, from its start or from where it stopped."""

from __future__ import annotations

import logging
import math
import platform
from contextlib import nullcontext
from typing import Any

import torch

import truestep as ts
from truestep.errors import InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles, is_main_process
from truestep.recipes.config.settings import TrainerSettings
from truestep.recipes.runner.assembly import assemble, seed_generators, seeded_network
from truestep.recipes.runner.plan import FORMAT_VERSION, Plan, make_plan
from truestep.recipes.runner.run_folder import RunFolder, changed_settings
from truestep.recipes.runner.trained import load_network, scoring_trainer

logger = logging.getLogger("truestep")


def finished_summary(plan: Plan, folder: RunFolder, max_steps: int | None) -> dict[str, Any] | None:
    """The run's summary, if this command leaves nothing to do. Writes nothing."""
    summary = folder.read_summary() if folder.has_started() else None
    if summary is None:
        return None
    changes = _changes(plan, folder)
    stays_stopped = summary["stopped"] and not any(k.startswith("early_stopping") for k in changes)
    if stays_stopped:
        logger.info("This run has already finished: it stopped early, at step %d.", summary["step"])
    elif summary["epoch"] >= plan.settings.epochs:
        logger.info(
            "This run has already finished, at epoch %d. Raise epochs to go on.", summary["epoch"]
        )
    elif max_steps is not None and summary["step"] >= max_steps:
        logger.info("This run has already done %d steps. Raise --max-steps.", summary["step"])
    else:
        return None
    if changes:
        logger.warning("Nothing is left to train, so not changed: %s.", ", ".join(changes.values()))
    return summary


def train(plan: Plan, folder: RunFolder, max_steps: int | None = None) -> dict[str, Any]:
    """Train, score, and return the summary. Under torchrun, call it on every rank."""
    settings, main = plan.settings, is_main_process()
    with folder.claimed() if main else nullcontext():
        started = main and folder.has_started()
        changes = _changes(plan, folder) if started else {}
        files = RunFiles(folder.files, settings.timeout_seconds)
        recipe = plan.recipe_class(settings, files, max_steps)
        recipe.read_data()
        if main and not started:
            folder.write_config(plan)
        seed_generators(settings.seed)
        recipe.prepare()
        recipe.restore()

        saving = settings.checkpoint.model_dump(exclude={"use_best"})
        checkpoint = ts.Checkpoint(folder.checkpoints, **saving)
        pretrained = checkpoint.latest_path is None or settings.checkpoint.trainable_only
        trainer = assemble(recipe, seeded_network(recipe, pretrained=pretrained))
        data = recipe.train_data()
        total_steps = trainer.count_steps(settings.epochs, data)
        if not total_steps:
            raise InputError("the data doesn't fill one step. Lower batch_size, or keep the last.")
        steps_per_epoch = math.ceil(total_steps / settings.epochs)
        trainer.set_lr_schedule(recipe.build_schedule(steps_per_epoch, total_steps))
        history = trainer.train(
            settings.epochs,
            data,
            eval_data=recipe.validation_data(),
            eval_every_steps=recipe.eval_every_steps(steps_per_epoch),
            callbacks=[
                _RecordChanges(plan, folder, changes),
                *_callbacks(recipe, folder),
                checkpoint,
            ],
            max_steps=max_steps,
        )

        summary = _summary(plan, trainer, history, max_steps)
        # Rank 0 decides for all: only it is sure to have seen its last write.
        if settings.checkpoint.use_best and trainer.gather(checkpoint.best_path is not None)[0]:
            trainer = scoring_trainer(recipe, load_network(recipe, folder, best=True))
            summary["weights"] = "best"
        summary["eval"] = recipe.score(trainer)
        if main:
            folder.write_summary(summary)
    return summary


def _changes(plan: Plan, folder: RunFolder) -> dict[str, str]:
    return changed_settings(make_plan(str(folder.config)), plan, folder.path)


class _RecordChanges(ts.Callback):
    """Records changed settings, but only once the checkpoint has accepted them."""

    def __init__(self, plan: Plan, folder: RunFolder, changes: dict[str, str]) -> None:
        self._plan, self._folder, self._changes = plan, folder, changes

    def on_train_begin(self, trainer: ts.Trainer) -> None:
        for key, change in self._changes.items():
            if key.split(".")[0] not in TrainerSettings.model_fields:  # the checkpoint logs those
                logger.info("Changed %s.", change)
        if self._changes:
            self._folder.write_config(self._plan)


def _callbacks(recipe: Recipe[Any], folder: RunFolder) -> list[ts.Callback]:
    settings = recipe.settings
    callbacks = [*recipe.callbacks(), ts.JsonLinesLog(folder.metrics), ts.ProgressBar()]
    if settings.tensorboard:
        callbacks.append(ts.TensorBoardLog(folder.tensorboard))
    if settings.early_stopping:
        callbacks.append(ts.EarlyStopping(**dict(settings.early_stopping)))
    return callbacks


def _summary(
    plan: Plan, trainer: ts.Trainer, history: list[dict[str, Any]], max_steps: int | None
) -> dict[str, Any]:
    cut_short = max_steps is not None and trainer.global_step >= max_steps
    return {
        "format_version": FORMAT_VERSION,
        "recipe": plan.name,
        "epoch": trainer.epoch,
        "step": trainer.global_step,
        "stopped": trainer.epoch < plan.settings.epochs and not cut_short,
        "weights": "last",
        "eval": {},
        "history": history,
        "device": str(trainer.device),
        "world_size": trainer.world_size,
        "versions": {
            "truestep": ts.__version__,
            "torch": str(torch.__version__),
            "python": platform.python_version(),
        },
    }
