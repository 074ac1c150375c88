"""Few-shot classification with LEO."""

from truestep.recipes.fewshot.recipe import FewShot

__all__ = ["FewShot"]
