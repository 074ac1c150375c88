"""The checkpoint store and its format."""

from truestep.checkpoint.weights import has_ema, is_checkpoint, read_weights

__all__ = ["has_ema", "is_checkpoint", "read_weights"]
