"""A network's weights from a checkpoint, without a trainer."""

import os
from pathlib import Path
from typing import Any

from torch import Tensor

from truestep.checkpoint.format import MANIFEST, Reader, SavedShards, read_manifest, verify
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError


def _find_store(path: Path) -> Store | None:
    places = (path, path / "checkpoints")
    stores = (Store(folder) for place in places for folder in (place, place / "rank-00000"))
    return next((store for store in stores if store.steps()), None)


def is_checkpoint(path: str | os.PathLike[str]) -> bool:
    """Whether this is a checkpoint, a folder of them, or a run folder that has one."""
    return (Path(path) / MANIFEST).is_file() or _find_store(Path(path)) is not None


def _read(path: Path, best: bool) -> dict[str, Any]:
    store = _find_store(path)
    if store is None:
        if not (path / MANIFEST).is_file():
            raise CheckpointError(f"{path} is not a checkpoint, and holds none.")
        verify(path)
        return Reader(path).read()
    step, manifest = store.newest_good(store.steps())
    if best:
        if not manifest["best"]:
            raise CheckpointError(f"{path} has no best checkpoint: none was ranked by a score.")
        step, _ = store.newest_good(entry["step"] for entry in manifest["best"]["ranking"])
    return Reader(store.path(step)).read()


def has_ema(path: str | os.PathLike[str]) -> bool:
    store = _find_store(Path(path))
    manifest = store.newest_good(store.steps())[1] if store else read_manifest(Path(path))
    return bool(manifest["ema"])


def frozen_names(path: str | os.PathLike[str]) -> list[str]:
    """The keys that a checkpoint saved with `trainable_only=True` has left out."""
    return list(_read(Path(path), best=False).get("frozen", ()))


def read_weights(
    path: str | os.PathLike[str], *, ema: bool = False, best: bool = False
) -> dict[str, Tensor]:
    """The network's `state_dict` in a checkpoint, or in the newest or best good one of a folder.

    A checkpoint saved with `trainable_only=True` lacks the frozen weights.
    """
    state = _read(Path(path), best)
    if ema and state["ema"] is None:
        raise CheckpointError(f"{path} holds no EMA: the run had ema=False.")
    weights = state["network"] | state.get("evaluation_weights", {})
    weights |= state["ema"] if ema else {}
    return {k: v.full_tensor() if isinstance(v, SavedShards) else v for k, v in weights.items()}
