"""The checkpoint store and its format."""

from truestep.checkpoint.weights import frozen_names, has_ema, is_checkpoint, read_weights

__all__ = ["frozen_names", "has_ema", "is_checkpoint", "read_weights"]
