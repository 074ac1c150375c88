"""Using a run's weights: scoring and predicting."""

from __future__ import annotations

import json
import logging
import math
import shlex
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import truestep as ts
from truestep.checkpoint import SavedWeights, checkpoint_at, is_checkpoint
from truestep.errors import CheckpointError, InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import Conflict, RunFiles
from truestep.recipes.common.holdout import FILE_NAME
from truestep.recipes.common.predictions import HoldsChat, Prediction
from truestep.recipes.config.code import is_code
from truestep.recipes.config.settings import CODE_KEYS
from truestep.recipes.config.yaml_file import read_overrides, read_yaml
from truestep.recipes.runner.assembly import assemble, seeded_network
from truestep.recipes.runner.mirrored import open_run
from truestep.recipes.runner.plan import Plan, make_plan, recipe_name
from truestep.recipes.runner.run_folder import RunFolder

logger = logging.getLogger("truestep")


class TrainedRun:
    """A run's recipe and trained network, loaded to score, predict or export.

    The run may still be training. Nothing in its folder is changed.

    Args:
        path: The run folder, as a path or a URL.
        overrides: `key=value` changes to the run's settings.
        data: Data to score in place of the run's.
        ema: Whether to load the averaged weights. None: if the run has them.
        best: Whether to load the best checkpoint or the last. None: as the run was scored.
        step: The step of the checkpoint to load, in place of the best or the last.
        trust_code: Whether Python code that the run's settings name may be imported.
    """

    def __init__(
        self,
        path: Path,
        overrides: Sequence[str] = (),
        data: Path | None = None,
        *,
        ema: bool | None = None,
        best: bool | None = None,
        step: int | None = None,
        trust_code: bool = False,
    ) -> None:
        if step is not None and best is not None:
            raise InputError(f"give either --step or {'--best' if best else '--last'}, not both.")
        self.folder, plan = open_with_plan(path, overrides, data, trust_code)
        changes = self.folder.changes_in(plan)
        if not (is_checkpoint(self.folder.checkpoints) or self.folder.read_summary()):
            raise InputError(
                f"the run in {self.folder.location} has no checkpoint yet. Wait for its first, or, "
                f"if it has stopped, go on with: truestep resume {self.folder.location}"
            )
        self._plan, self.recipe = plan, self.folder.create_recipe(plan)
        self.recipe.scores_other_data = "data" in changes
        self.recipe.restore()
        if best is None and step is None:
            summary = self.folder.read_summary()
            best = summary["weights"] == "best" if summary else plan.settings.checkpoint.use_best
        self.network = load_network(self.recipe, self.folder, ema=ema, best=bool(best), step=step)

    def score(self) -> dict[str, Any]:
        with stopping_at_conflicts(self.recipe.files, self.folder, self._plan):
            self.recipe.read_data()
        return self.recipe.score(scoring_trainer(self.recipe, self.network))

    def predict(
        self, inputs: Sequence[str], out: Path | None = None, top_k: int | None = None
    ) -> Iterator[Prediction]:
        if top_k and not self.recipe.ranks_classes:
            raise InputError("--top-k is for recipes that name a class for each input.")
        self.recipe.top_k = top_k
        trainer = scoring_trainer(self.recipe, self.network)
        beside = self.folder.path if self.folder.path == self.folder.location else Path()
        for found in self.recipe.predict(trainer, inputs, out or beside / "predictions"):
            yield Prediction(found, {"output": found}) if isinstance(found, str) else found

    def replier(self) -> Callable[[Sequence[str], Callable[[str], None]], Prediction]:
        """Return the recipe's `HoldsChat.reply`, as a function of the turns and of `show`."""
        assert isinstance(self.recipe, HoldsChat)
        return partial(self.recipe.reply, scoring_trainer(self.recipe, self.network))


@contextmanager
def stopping_at_conflicts(files: RunFiles, folder: RunFolder, plan: Plan) -> Iterator[None]:
    """Around the reading of a started run's data, raise what would stop a new run.

    The data that the run began with is exempt, wherever it lies, so that the run goes on as it was.
    """
    migration = folder.migration(plan)
    files.conflicts = conflicts = list[Conflict]()
    if unset := [key for key in migration.guessed if key not in plan.given_keys]:
        keys = " ".join(shlex.quote(f"{key}={migration.guessed[key]}") for key in unset)
        cause = f"{plan.settings.data} has tables, which this run reads as an older release did."
        repair = f"It is not the run's data. To read it as a new run does, add {keys}"
        conflicts.append(Conflict(cause, repair, is_fault=False))
    try:
        yield
    except InputError:
        faults = [conflict for conflict in conflicts if conflict.is_fault]
        if files.has_own_data or not faults:
            raise
        raise faults[0].error() from None
    is_own: bool | None = files.has_own_data
    if conflicts and migration.loss_tolerance:
        is_own = _gives_recorded_scores(folder, plan, migration.loss_tolerance)
        if is_own is None and not files.has_own_data and files.has(FILE_NAME):
            is_own = False  # It lacks the names of the held-out items.
    for conflict in conflicts:
        if is_own is False:
            raise conflict.error()
        if conflict.is_fault:
            logger.warning("%s The run goes on with the reading it began with.", conflict.cause)
        elif is_own is None:
            logger.warning("%s Nothing is left to check that it is the run's data.", conflict.cause)


def _gives_recorded_scores(folder: RunFolder, plan: Plan, tolerance: float) -> bool | None:
    """Return whether a checkpoint has the scores that the run has recorded, on the data of `plan`.

    This tells the data of a run that has no signatures, once the original is gone. The result is
    None if no checkpoint has recorded scores.
    """
    summary, step, recorded = folder.read_summary(), None, {}
    if summary:
        recorded = summary["eval"]
    elif folder.metrics.exists():
        for line in folder.metrics.read_bytes().splitlines():
            with suppress(ValueError, KeyError, CheckpointError):
                if (row := json.loads(line))["event"] == "eval":
                    checkpoint_at(folder.checkpoints, row["step"])
                    step, recorded = row["step"], row["eval"]
    if not (recorded := {name: v for name, v in recorded.items() if isinstance(v, float)}):
        return None
    logger.info("Scoring a checkpoint, to tell whether %s is the run's data.", plan.settings.data)
    is_trusted = folder.changes_in(plan).keys().isdisjoint(("recipe", *CODE_KEYS))
    try:
        run = TrainedRun(folder.path, data=plan.settings.data, step=step, trust_code=is_trusted)
    except (InputError, CheckpointError):  # Its code or its base model may have moved too.
        return None
    recipe = run.recipe
    recipe.scores_other_data = False
    recipe.read_data()
    trainer = scoring_trainer(recipe, run.network)
    scores = recipe.score(trainer) if summary else trainer.eval(recipe.validation_data())
    return all(  # Rounding can change a decision, so scores that count decisions get more room.
        math.isclose(scores[name], value, rel_tol=tolerance)
        if name == "loss"
        else math.isclose(scores[name], value, rel_tol=10 * tolerance, abs_tol=10 * tolerance)
        for name, value in recorded.items()
        if name in scores
    )


def open_with_plan(
    path: Path, overrides: Sequence[str], data: Path | None, trust_code: bool
) -> tuple[RunFolder, Plan]:
    """Open a run that has started, and return its folder and its settings with `overrides`.

    Raises an `InputError` if the settings name Python code and `trust_code` is False.
    """
    folder = open_started(path)
    plan = read_plan(folder, overrides, data, trust_code)
    folder.show_notices(plan)
    return folder, plan


def open_started(path: Path) -> RunFolder:
    """Return the folder of a run that has started, or raise an `InputError` for any other path."""
    folder = open_run(path)
    if not folder.has_started():
        raise InputError(
            f"{folder.location} is not a run folder: it has no config.yaml of truestep's. "
            "Give the folder that `truestep train` printed."
        )
    return folder


def read_plan(
    folder: RunFolder, overrides: Sequence[str], data: Path | None, trust_code: bool
) -> Plan:
    """Return a run's settings with `overrides`. Code that they name needs `trust_code`."""
    name = recipe_name(read_yaml(folder.config) | read_overrides(overrides))
    _check_trusted([name] if is_code(name) else [], folder.location, trust_code)
    plan = make_plan(str(folder.config), overrides, data)
    _check_trusted(plan.settings.named_code(), folder.location, trust_code)
    return plan


def _check_trusted(references: list[str], run: Path | str, trusted: bool) -> None:
    if references and not trusted:
        raise InputError(
            f"{run} names Python code, which would be run: {', '.join(references)}. "
            "If you trust it, add --trust-code."
        )
    for reference in references:
        logger.info("Importing %s, which the run names.", reference)


def load_network(
    recipe: Recipe[Any],
    folder: RunFolder,
    *,
    best: bool,
    ema: bool | None = None,
    step: int | None = None,
) -> nn.Module:
    """Build the recipe's network, and load the run's best, last or `step`'s checkpoint into it.

    With `ema=None` the averaged weights are loaded if the run has them.
    """
    saved = folder.checkpoints if step is None else checkpoint_at(folder.checkpoints, step)
    weights = SavedWeights(saved, ema=ema, best=best)
    recipe.is_for_saved_weights = True
    network = seeded_network(recipe, pretrained=weights.needs_base)
    try:
        weights.load_into(network)
    except CheckpointError as error:
        raise CheckpointError(
            f"{folder.location}: {error} If they have moved, give the run's key their new path."
        ) from None
    except RuntimeError as error:
        raise CheckpointError(
            f"the checkpoints in {folder.location} don't fit the network of its config.yaml. "
            f"Was that file edited? {str(error)[:400]}"
        ) from error
    return network


def scoring_trainer(recipe: Recipe[Any], network: nn.Module) -> ts.Trainer:
    """Return a trainer that evaluates the weights in `network`, in the run's precision."""
    return assemble(recipe, network, ema=False, strategy="auto", sink=False)
