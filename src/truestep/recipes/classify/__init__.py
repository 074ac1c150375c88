"""Image classification with any timm or torchvision model."""

from truestep.recipes.classify.recipe import Classify
from truestep.recipes.classify.settings import ClassifySettings

__all__ = ["Classify", "ClassifySettings"]
