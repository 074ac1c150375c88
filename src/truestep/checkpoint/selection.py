"""Finding a step's checkpoint, and loading its weights, with a check of any frozen weights."""

import contextlib
from pathlib import Path

from torch import nn

from truestep._support import shards
from truestep._support.loading import load_state_dict
from truestep.checkpoint.finding import find_store
from truestep.checkpoint.format import Damaged, read_manifest
from truestep.checkpoint.frozen import require_same_base
from truestep.checkpoint.resume import reading
from truestep.checkpoint.storage.opening import Location, open_storage
from truestep.checkpoint.store import Store
from truestep.checkpoint.weights import Options, read_state, weights_in
from truestep.errors import CheckpointError

_MOST_LISTED = 40


def checkpoint_at(path: Location, step: int, *, storage_options: Options = None) -> Path | str:
    """Return the path or URL of the checkpoint of one step.

    Args:
        path: The path or fsspec URL of a folder of checkpoints, or of a run folder.
        step: The number of steps that were done when the checkpoint was saved.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.

    Raises:
        CheckpointError: If that step has no checkpoint. The message lists the steps that have one.
    """
    folder = open_storage(path, storage_options)
    with reading(folder):
        store = find_store(folder) or Store(folder)
        steps = store.steps()
    if step in steps:
        return store.folder(step).location
    nearest = sorted(sorted(steps, key=lambda saved: abs(saved - step))[:_MOST_LISTED])
    more = f", and {len(steps) - len(nearest)} more" if len(steps) > len(nearest) else ""
    held = f"It has steps {', '.join(map(str, nearest))}{more}." if steps else "It has none yet."
    raise CheckpointError(f"{folder} has no checkpoint of step {step}. {held}")


def is_trainable_only(path: Location, *, storage_options: Options = None) -> bool:
    """Return whether a checkpoint was saved with `trainable_only=True`. No tensor is read.

    Args:
        path: The path or fsspec URL of a checkpoint, or of a folder whose newest one is meant. The
            result is False if there is no checkpoint.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.
    """
    folder = open_storage(path, storage_options)
    with reading(folder):
        store = find_store(folder)
        for each in map(store.folder, store.steps()) if store else [folder]:
            with contextlib.suppress(Damaged):
                return bool(read_manifest(each)["trainable_only"])
    return False


class SavedWeights:
    """The weights in a checkpoint, ready to be loaded into the network that was trained.

    Args:
        path: The path or fsspec URL of a checkpoint, of a folder of them, or of a run folder. From
            a folder, the newest intact checkpoint is read.
        ema: Whether to take the EMA of the weights. None takes it if the checkpoint has one.
        best: Read the folder's checkpoint with the best score, rather than its newest.
        storage_options: Options for the URL's file system, such as its endpoint or credentials.

    Attributes:
        needs_base: Whether the checkpoint lacks frozen weights, which the network must then hold.
    """

    def __init__(
        self,
        path: Location,
        *,
        ema: bool | None = None,
        best: bool = False,
        storage_options: Options = None,
    ) -> None:
        folder = open_storage(path, storage_options)
        state = read_state(folder, best)
        self._weights = weights_in(state, folder, state["ema"] is not None if ema is None else ema)
        self._digests = state.get("frozen", {})
        self.needs_base = bool(self._digests)

    def load_into(self, network: nn.Module) -> None:
        """Load the weights, as `load_state_dict` does, and leave the frozen weights as they are.

        Args:
            network: A network that is built like the trained one.

        Raises:
            CheckpointError: If a frozen weight differs from the one that the run was trained with.
        """
        live = network.state_dict()
        require_same_base(live, self._digests)
        weights = {key: shards.whole(value) for key, value in self._weights.items()}
        load_state_dict(network, {key: live[key] for key in self._digests} | weights)
