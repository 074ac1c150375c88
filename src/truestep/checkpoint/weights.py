"""Reading a network's weights from a checkpoint, without a trainer."""

import contextlib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from truestep._support import shards
from truestep.checkpoint.finding import find_store, is_one_checkpoint
from truestep.checkpoint.format import Damaged, Reader, read_manifest
from truestep.checkpoint.resume import SingleProcess, first_whole, reading
from truestep.checkpoint.storage.base import Storage
from truestep.checkpoint.storage.opening import Location, open_storage
from truestep.errors import CheckpointError

Options = Mapping[str, Any] | None


def holds_checkpoint(folder: Storage) -> bool:
    with reading(folder):
        return is_one_checkpoint(folder) or find_store(folder) is not None


def read_state(folder: Storage, best: bool = False) -> dict[str, Any]:
    """Return the trainer's state in a checkpoint, or in a folder's newest or best intact one."""
    with reading(folder):
        store = find_store(folder)
        if store is None:
            if not is_one_checkpoint(folder):
                raise CheckpointError(f"{folder} is not a checkpoint, and holds none.")
            reader = Reader(folder)
            reader.verify()
            return reader.read()
        reader = first_whole(store, store.steps(), SingleProcess())
        if best:
            if not reader.manifest["best"]:
                raise CheckpointError(
                    f"{folder} has no best checkpoint: none was ranked by a score."
                )
            steps = [entry["step"] for entry in reader.manifest["best"]["ranking"]]
            if steps[0] != reader.manifest["step"]:
                reader = first_whole(store, steps, SingleProcess())
        return reader.read()


def weights_in(state: Mapping[str, Any], folder: Storage, ema: bool) -> dict[str, Any]:
    """Return the network's `state_dict` for evaluation from a checkpoint's state.

    A schedule-free optimizer's evaluation weights replace the training weights, and with `ema` the
    moving average replaces both. Sharded tensors are returned as `SavedShards`, which read only on
    use. `folder` is for the error message.
    """
    if ema and state["ema"] is None:
        raise CheckpointError(f"{folder} holds no EMA: the run had ema=False.")
    weights = state["network"] | state.get("evaluation_weights", {})
    return weights | (state["ema"] if ema else {})


def is_checkpoint(path: Location, *, storage_options: Options = None) -> bool:
    """Return whether `path` is a checkpoint, a folder of them, or a run folder that has one.

    Args:
        path: A path, or an fsspec URL.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    return holds_checkpoint(open_storage(path, storage_options))


def newest_step(path: Location, *, storage_options: Options = None) -> int | None:
    """Return the step of the newest intact checkpoint in a folder, or None if there is none.

    Args:
        path: The path or fsspec URL of a folder of checkpoints, or of a run folder.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    folder = open_storage(path, storage_options)
    with reading(folder):
        if store := find_store(folder):
            for step in store.steps():
                with contextlib.suppress(Damaged):
                    Reader(store.folder(step)).verify()
                    return step
    return None


def has_ema(path: Location, *, storage_options: Options = None) -> bool:
    """Return whether a checkpoint holds an EMA of the weights.

    Args:
        path: The path or fsspec URL of a checkpoint, or of a folder whose newest intact one is
            meant.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    folder = open_storage(path, storage_options)
    with reading(folder):
        store = find_store(folder)
        if store is None:
            return bool(read_manifest(folder)["ema"])
        return bool(first_whole(store, store.steps(), SingleProcess()).manifest["ema"])


def frozen_names(path: Location, *, storage_options: Options = None) -> list[str]:
    """Return the `state_dict` keys that a checkpoint with `trainable_only=True` has left out.

    Args:
        path: The path or fsspec URL of a checkpoint, or of a folder whose newest intact one is
            meant.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    return list(read_state(open_storage(path, storage_options)).get("frozen", ()))


def read_weights(
    path: Location, *, ema: bool = False, best: bool = False, storage_options: Options = None
) -> dict[str, Tensor]:
    """Return the network's `state_dict` from a checkpoint, with whole tensors on the CPU.

    A checkpoint saved with `trainable_only=True` lacks the frozen weights.

    Args:
        path: The path or fsspec URL of a checkpoint, of a folder of them, or of a run folder. From
            a folder, the newest intact checkpoint is read.
        ema: Return the EMA of the weights.
        best: Read the folder's checkpoint with the best score, rather than its newest.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    folder = open_storage(path, storage_options)
    weights = weights_in(read_state(folder, best), folder, ema)
    return {key: shards.whole(value) for key, value in weights.items()}
