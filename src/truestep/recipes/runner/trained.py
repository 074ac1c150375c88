"""Using a run's weights: scoring, predicting and exporting."""

from __future__ import annotations

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import nn

import truestep as ts
from truestep.checkpoint import has_ema, read_weights
from truestep.errors import CheckpointError, InputError
from truestep.interop import SAME_STEM_POOL
from truestep.recipes.common.base import Recipe
from truestep.recipes.common.files import RunFiles, write_whole
from truestep.recipes.common.pretrained import STEM_POOL
from truestep.recipes.common.text import read_lines
from truestep.recipes.runner.assembly import assemble, seeded_network
from truestep.recipes.runner.plan import make_plan
from truestep.recipes.runner.run_folder import RunFolder, changed_settings

logger = logging.getLogger("truestep")


class TrainedRun:
    """A run folder, opened for reading. It may still be training.

    `ema` and `best` choose the weights. Unset, they are those that the run was scored with.
    """

    def __init__(
        self,
        path: Path,
        overrides: Sequence[str] = (),
        data: Path | None = None,
        *,
        ema: bool | None = None,
        best: bool | None = None,
    ) -> None:
        self.folder = RunFolder(path)
        if not self.folder.has_started():
            raise InputError(
                f"{path} is not a run folder: it has no config.yaml of truestep's. "
                "Give the folder that `truestep train` printed."
            )
        config = str(self.folder.config)
        plan = make_plan(config, overrides, data)
        changes = changed_settings(make_plan(config), plan, path)
        self.recipe = plan.recipe_class(plan.settings, RunFiles(self.folder.files))
        self.recipe.scores_other_data = "data" in changes
        self.recipe.restore()
        if best is None:
            summary = self.folder.read_summary()
            best = summary["weights"] == "best" if summary else plan.settings.checkpoint.use_best
        self.network = load_network(self.recipe, self.folder, ema=ema, best=best)

    def score(self) -> dict[str, Any]:
        self.recipe.read_data()
        return self.recipe.score(scoring_trainer(self.recipe, self.network))

    def predict(self, inputs: Sequence[str], out: Path | None = None) -> Iterator[str]:
        trainer = scoring_trainer(self.recipe, self.network)
        return self.recipe.predict(trainer, inputs, out or self.folder.path / "predictions")

    def export(self, path: Path) -> None:
        """Write the network's plain `state_dict`, as safetensors or with `torch.save`."""
        # Copies, because safetensors takes neither tied nor channels-last tensors.
        weights = {
            name: tensor.clone(memory_format=torch.contiguous_format)
            for name, tensor in self.network.state_dict().items()
        }
        suffix = path.suffix.lower()
        if suffix not in (".safetensors", ".pt", ".pth"):
            raise InputError(f"{path}: the name must end in .safetensors, .pt or .pth.")
        padded = self.recipe.files.has(STEM_POOL)
        if padded:
            pool = read_lines(self.recipe.files.path(STEM_POOL))[0]
            logger.warning("Wherever these weights are used, the stem's pool must be %s.", pool)
        path.parent.mkdir(parents=True, exist_ok=True)

        def write(partial: Path) -> None:
            partial.touch()  # raises OSError for a folder that can't be written; savers don't
            if suffix == ".safetensors":
                save_file(weights, partial, SAME_STEM_POOL if padded else None)
            else:
                torch.save(weights, partial)

        write_whole(path, write)


def load_network(
    recipe: Recipe[Any], folder: RunFolder, *, best: bool, ema: bool | None = None
) -> nn.Module:
    saving = recipe.settings.checkpoint
    if ema is None:
        ema = has_ema(folder.checkpoints)
    weights = read_weights(folder.checkpoints, ema=ema, best=best)
    network = seeded_network(recipe, pretrained=saving.trainable_only)
    try:
        network.load_state_dict(
            network.state_dict() | weights if saving.trainable_only else weights
        )
    except RuntimeError as error:
        raise CheckpointError(
            f"the checkpoints in {folder.path} don't fit the network of its config.yaml. "
            f"Was that file edited? {str(error)[:400]}"
        ) from error
    return network


def scoring_trainer(recipe: Recipe[Any], network: nn.Module) -> ts.Trainer:
    """A trainer that evaluates `network` as it is, in the run's precision."""
    return assemble(recipe, network, ema=False, strategy="auto", sink=False)
