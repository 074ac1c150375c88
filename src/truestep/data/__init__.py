"""The order, loading and delivery of batches."""

from truestep.data.mixture import Mixture
from truestep.data.transforms import Draws, ImageTransform, Transformed

__all__ = ["Draws", "ImageTransform", "Mixture", "Transformed"]
