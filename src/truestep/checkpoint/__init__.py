"""The checkpoint store and its format."""

from truestep.checkpoint.storage.base import InUse, Storage
from truestep.checkpoint.storage.mirror import Mirror
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.weights import (
    frozen_names,
    has_ema,
    is_checkpoint,
    newest_step,
    read_weights,
)

__all__ = [
    "InUse",
    "Mirror",
    "Storage",
    "frozen_names",
    "has_ema",
    "is_checkpoint",
    "newest_step",
    "open_storage",
    "read_weights",
]
