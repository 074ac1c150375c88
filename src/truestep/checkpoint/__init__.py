"""The checkpoint store and its format."""

from truestep.checkpoint.weights import has_ema, is_checkpoint, is_trainable_only, read_weights

__all__ = ["has_ema", "is_checkpoint", "is_trainable_only", "read_weights"]
