"""Semantic segmentation with PSPNet."""

from truestep.recipes.segment.recipe import Segment

__all__ = ["Segment"]
