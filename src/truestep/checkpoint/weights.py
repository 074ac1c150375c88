"""A network's weights from a checkpoint, without a trainer."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truestep._support import shards
from truestep.checkpoint.format import MANIFEST, Damaged, Reader, read_manifest
from truestep.checkpoint.resume import Alone, first_whole, reading
from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.storage.opening import Location, open_storage
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError

Options = Mapping[str, Any] | None


def _find_store(folder: Storage) -> Store | None:
    places = (folder, folder / "checkpoints")
    stores = (Store(each) for place in places for each in (place, place / "rank-00000"))
    return next((store for store in stores if store.steps()), None)


def holds_checkpoint(folder: Storage) -> bool:
    with reading(folder):
        return MANIFEST in folder.names() or _find_store(folder) is not None


def read_state(folder: Storage, best: bool = False) -> dict[str, Any]:
    """The state in a checkpoint, or in the newest or best good one of a folder."""
    with reading(folder):
        store = _find_store(folder)
        if store is None:
            if MANIFEST not in folder.names():
                raise CheckpointError(f"{folder} is not a checkpoint, and holds none.")
            reader = Reader(folder)
            reader.verify()
            return reader.read()
        reader = first_whole(store, store.steps(), Alone())
        if best:
            if not reader.manifest["best"]:
                raise CheckpointError(
                    f"{folder} has no best checkpoint: none was ranked by a score."
                )
            steps = [entry["step"] for entry in reader.manifest["best"]["ranking"]]
            if steps[0] != reader.manifest["step"]:
                reader = first_whole(store, steps, Alone())
        return reader.read()


def weights_in(state: Mapping[str, Any], folder: Storage, ema: bool) -> dict[str, Any]:
    """Those that were saved in shards are `SavedShards`, which have read nothing yet."""
    if ema and state["ema"] is None:
        raise CheckpointError(f"{folder} holds no EMA: the run had ema=False.")
    weights = state["network"] | state.get("evaluation_weights", {})
    return weights | (state["ema"] if ema else {})


def is_checkpoint(path: Location, *, storage_options: Options = None) -> bool:
    """Whether this is a checkpoint, a folder of them, or a run folder that has one."""
    return holds_checkpoint(open_storage(path, storage_options))


def newest_step(path: Location, *, storage_options: Options = None) -> int | None:
    """The step of the newest whole checkpoint in a folder of them, or in a run folder."""
    folder = open_storage(path, storage_options)
    with reading(folder):
        if store := _find_store(folder):
            for step in store.steps():
                with contextlib.suppress(Damaged):
                    Reader(store.folder(step)).verify()
                    return step
    return None


def has_ema(path: Location, *, storage_options: Options = None) -> bool:
    folder = open_storage(path, storage_options)
    with reading(folder):
        store = _find_store(folder)
        if store is None:
            return bool(read_manifest(folder)["ema"])
        return bool(first_whole(store, store.steps(), Alone()).manifest["ema"])


def frozen_names(path: Location, *, storage_options: Options = None) -> list[str]:
    """The keys that a checkpoint saved with `trainable_only=True` has left out."""
    return list(read_state(open_storage(path, storage_options)).get("frozen", ()))


def read_weights(
    path: Location, *, ema: bool = False, best: bool = False, storage_options: Options = None
) -> dict[str, Tensor]:
    """The network's `state_dict` in a checkpoint, or in the newest or best good one of a folder.

    A checkpoint saved with `trainable_only=True` lacks the frozen weights.
    """
    folder = open_storage(path, storage_options)
    weights = weights_in(read_state(folder, best), folder, ema)
    return {key: shards.whole(value) for key, value in weights.items()}
