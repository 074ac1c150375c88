"""A recipe's parts, put together into a trainer."""

import random
from typing import Any

import numpy as np
import torch
from torch import nn

import truestep as ts
from truestep.recipes.common.base import Recipe
from truestep.recipes.config.settings import Settings


def seed_generators(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def seeded_network(recipe: Recipe[Any], *, pretrained: bool) -> nn.Module:
    seed_generators(recipe.settings.seed)
    return recipe.build_network(pretrained=pretrained)


def assemble(recipe: Recipe[Any], network: nn.Module, **options: Any) -> ts.Trainer:
    """`options` of `ts.create_trainer` win over the recipe's."""
    return ts.create_trainer(
        network,
        recipe.build_loss(),
        recipe.build_optimizer(network),
        recipe.build_metrics(),
        **(recipe.trainer_options() | options),
    )


def chosen_device(settings: Settings) -> torch.device:
    """The device that a trainer with these settings computes on."""
    network = nn.ParameterList([torch.zeros(1)])
    optimizer = torch.optim.SGD(network.parameters())
    return ts.create_trainer(network, None, optimizer, device=settings.device).device
