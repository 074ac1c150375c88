"""A recipe's untrained network and first batch, without a run folder."""

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from truestep.recipes.common.files import RunFiles
from truestep.recipes.config.settings import Settings
from truestep.recipes.runner.assembly import chosen_device, seed_generators, seeded_network
from truestep.recipes.runner.plan import make_plan


@dataclass
class Trial:
    """A recipe's settings, initial network, loss and first batch, for `truestep doctor`."""

    settings: Settings
    network: nn.Module
    loss: Callable[..., Any] | None
    batch: Any


def trial(recipe: str, overrides: Sequence[str] = (), data: Path | None = None) -> Trial:
    """Build a recipe's network and read its first training batch, in a temporary folder."""
    plan = make_plan(recipe, overrides, data)
    with tempfile.TemporaryDirectory() as folder:
        task = plan.recipe_class(plan.settings, RunFiles(Path(folder)), max_steps=1)
        task.read_data()
        seed_generators(plan.settings.seed)
        task.prepare()
        task.restore()
        network = seeded_network(task, pretrained=True).to(chosen_device(plan.settings))
        return Trial(plan.settings, network, task.build_loss(), next(iter(task.train_data())))
