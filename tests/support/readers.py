"""The recipes' readers, with default settings and no run folder."""

from pathlib import Path

from truestep.recipes.common.files import RunFiles
from truestep.recipes.common.holdout import Holdout
from truestep.recipes.common.reader import PictureReader, PictureSettings
from truestep.recipes.fewshot import sources
from truestep.recipes.runner.plan import make_plan

NO_FILES = RunFiles(Path(__file__).parent / "no such run")


def opened(name, data, *overrides):
    """A recipe that has read its data."""
    plan = make_plan(name, overrides, data)
    recipe = plan.recipe_class(plan.settings, NO_FILES)
    recipe.read_data()
    return recipe


def read_layout(root, *overrides):
    return opened("segment", root, "pretrained=false", "batch_size=2", *overrides).layout


def read_fewshot(root, image_size):
    reader = PictureReader(PictureSettings(), NO_FILES)
    return sources.read_splits(root, image_size, reader, Holdout())
