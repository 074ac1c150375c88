"""Building a trainer, its schedule and its callbacks from a recipe."""

import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

import truestep as ts
from truestep.errors import InputError, did_you_mean
from truestep.recipes.common.base import Recipe
from truestep.recipes.config.settings import Settings


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def fix_threads(settings: Settings) -> None:
    """In a reproducible run, give the recipe's own work the trainer's number of threads too.

    The launcher's number depends on the ranks, and may change the bits of the initial weights.
    """
    if settings.reproducible:
        torch.set_num_threads(settings.reproducible_threads)


def seeded_network(recipe: Recipe[Any], *, pretrained: bool) -> nn.Module:
    """Seed the global generators with the recipe's seed, and build its network."""
    seed_generators(recipe.settings.seed)
    try:
        return recipe.build_network(pretrained=pretrained)
    except RuntimeError as error:
        if "can't allocate memory" not in str(error):
            raise
        raise InputError("the network does not fit in memory. Lower its sizes.") from error


def assemble(recipe: Recipe[Any], network: nn.Module, **options: Any) -> ts.Trainer:
    """Create the recipe's trainer for `network`. `options` override the recipe's options."""
    return ts.create_trainer(
        network,
        recipe.build_loss(),
        recipe.build_optimizer(network),
        recipe.build_metrics(),
        **(recipe.trainer_options() | options),
    )


def chosen_device(settings: Settings) -> torch.device:
    """Return the device that a trainer with these settings would compute on."""
    network = nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(network.parameters())
    return ts.create_trainer(network, None, optimizer, device=settings.device).device


def build_checkpoint(settings: Settings, folder: Path | str, **options: Any) -> ts.Checkpoint:
    given = settings.checkpoint.model_dump(exclude={"use_best"}, exclude_unset=True)
    return ts.Checkpoint(folder, **given, **options)


def build_trackers(settings: Settings, run_name: str) -> list[ts.Callback]:
    kinds = {"mlflow": ts.MLflowLog, "wandb": ts.WandbLog}
    logged = settings.model_dump(mode="json", exclude=set(kinds), exclude_none=True)
    return [
        kind(**dict(section) | {"name": section.name or run_name}, settings=logged)
        for key, kind in kinds.items()
        if (section := getattr(settings, key))
    ]


def check_followed_scores(recipe: Recipe[Any]) -> None:
    """Raise if `checkpoint.best` or `early_stopping.score` names no score of the recipe."""
    settings, names = recipe.settings, recipe.score_names()
    followed = {
        "checkpoint.best": settings.checkpoint.best,
        "early_stopping.score": settings.early_stopping and settings.early_stopping.score,
    }
    for key, name in followed.items():
        if name and names is not None and name not in names:
            raise InputError(
                f"{key}={name} is not among the scores, which are {', '.join(names) or 'none'}."
                f"{did_you_mean(name, names, most=1)}"
            )
