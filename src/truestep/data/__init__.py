"""The order, loading and delivery of batches."""

from truestep.data.transforms import Draws, ImageTransform, Transformed

__all__ = ["Draws", "ImageTransform", "Transformed"]
