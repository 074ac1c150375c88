"""MindCV's YAML files, run as they are."""

from truestep.recipes.mindcv.keys import MindCVKeys
from truestep.recipes.mindcv.recipe import MindCV

__all__ = ["MindCV", "MindCVKeys"]
