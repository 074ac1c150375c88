"""Recipes that have read their data, without training."""

from pathlib import Path

from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.inventory import Inventory
from truestep.recipes.common.reader import PictureReader, PictureSettings
from truestep.recipes.fewshot import sources
from truestep.recipes.runner.plan import make_plan

NO_FILES = RunFiles(Path(__file__).parent / "no such run")


def unread(name, *overrides, data=None, files=NO_FILES):
    plan = make_plan(name, overrides, data)
    return plan.recipe_class(plan.settings, files)


def opened(name, data, *overrides):
    """A recipe that has read its data."""
    recipe = unread(name, *overrides, data=data)
    recipe.read_data()
    return recipe


def started(name, data, folder, *overrides):
    """A recipe as a start of its run leaves it, with the run's files in `folder`."""
    recipe = unread(name, *overrides, data=data, files=RunFiles(folder))
    recipe.read_data()
    recipe.prepare()
    recipe.restore()
    return recipe


def read_layout(root, *overrides):
    return opened("segment", root, "pretrained=false", "batch_size=2", *overrides).dataset


def read_fewshot(root, image_size):
    reader = PictureReader(PictureSettings(), NO_FILES)
    return sources.read_splits(Inventory(root), image_size, reader, Holdout())
