"""Running MindCV's YAML files unchanged."""

from truestep.recipes.mindcv.keys import MindCVKeys
from truestep.recipes.mindcv.recipe import MindCV

__all__ = ["MindCV", "MindCVKeys"]
