"""Using a run's weights: scoring and predicting."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

import truestep as ts
from truestep.checkpoint import SavedWeights, checkpoint_at, is_checkpoint
from truestep.errors import CheckpointError, InputError
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.predictions import HoldsChat, Prediction
from truestep.recipes.config.code import is_code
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
        changes = self.folder.changes_in(plan, plan.recipe_class.data_keys if data else ())
        if not (is_checkpoint(self.folder.checkpoints) or self.folder.read_summary()):
            raise InputError(
                f"the run in {self.folder.location} has no checkpoint yet. Wait for its first, or, "
                f"if it has stopped, go on with: truestep resume {self.folder.location}"
            )
        self.recipe = self.folder.create_recipe(plan)
        self.recipe.scores_other_data = "data" in changes
        self.recipe.restore()
        if best is None and step is None:
            summary = self.folder.read_summary()
            best = summary["weights"] == "best" if summary else plan.settings.checkpoint.use_best
        self.network = load_network(self.recipe, self.folder, ema=ema, best=bool(best), step=step)

    def score(self) -> dict[str, Any]:
        self._read_data()
        return self.recipe.score(scoring_trainer(self.recipe, self.network))

    def _read_data(self) -> None:
        """Read the data. Files that contradict its reading stop this, unless it is the run's."""
        files, conflicts = self.recipe.files, list[tuple[str, str]]()
        files.conflicts = conflicts if self.recipe.scores_other_data else None
        try:
            self.recipe.read_data()
        except InputError:
            if not conflicts or files.has_own_data:
                raise
        if conflicts and not files.has_own_data:
            raise InputError(" ".join(conflicts[0]))
        for fault, _ in conflicts:
            logger.warning("%s The run's data is read as it was in training.", fault)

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
