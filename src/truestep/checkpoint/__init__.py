"""The checkpoint store and its format."""

from truestep._support.credentials import without_url_secrets
from truestep.checkpoint.selection import SavedWeights, checkpoint_at, is_trainable_only
from truestep.checkpoint.storage.base import InUse, Storage
from truestep.checkpoint.storage.disk import sync_to_disk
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
    "SavedWeights",
    "Storage",
    "checkpoint_at",
    "frozen_names",
    "has_ema",
    "is_checkpoint",
    "is_trainable_only",
    "newest_step",
    "open_storage",
    "read_weights",
    "sync_to_disk",
    "without_url_secrets",
]
