"""Image classification with the second-order optimizer THOR."""

from truestep.recipes.thor.recipe import Thor
from truestep.recipes.thor.settings import ThorSettings

__all__ = ["Thor", "ThorSettings"]
