"""Finding the checkpoint that a path names, without changing anything there."""

import re
from collections.abc import Mapping
from typing import Any

from truestep.checkpoint.format import Damaged, Reader, rank_part, read_manifest
from truestep.checkpoint.resume import (
    RankGroup,
    held_steps,
    newest_common,
    on_every_rank,
    reading,
    verified,
)
from truestep.checkpoint.storage.base import MANIFEST, Storage
from truestep.checkpoint.storage.opening import open_storage
from truestep.checkpoint.store import Store
from truestep.errors import CheckpointError

_IN_RANK_0 = re.compile(rf"(?<=/){rank_part(0)}(?=(/step-\d+)?/?$)")


def find_store(folder: Storage, rank: int = 0) -> Store | None:
    """Return the folder of checkpoints in or below `folder`, or None if there is no checkpoint.

    It searches `folder` and then `folder/checkpoints`. In each it also tries the subfolders that
    `save_on="rank"` makes: that of `rank`, and then rank 0's.
    """
    for place in (folder, folder / "checkpoints"):
        for each in (place, *(place / rank_part(r) for r in dict.fromkeys((rank, 0)))):
            if (store := Store(each)).steps():
                return store
    return None


def is_one_checkpoint(folder: Storage) -> bool:
    """Return whether `folder` is a step's folder, as opposed to a folder of checkpoints."""
    try:
        return MANIFEST in folder.names() and bool(read_manifest(folder))
    except Damaged:  # A user's file may have the same name.
        return "state.safetensors" in folder.names()


def refuse_step_folder(folder: Storage, is_branch: bool) -> None:
    """Raise if `folder`, which the user gave for saving into, is itself a single checkpoint.

    A folder without checkpoints that is named `step-NUMBER` is refused too, since it is probably a
    pruned checkpoint. `is_branch` (the run starts from another run's checkpoint) allows that name.
    """
    with reading(folder):
        is_named_so = not is_branch and re.search(r"(^|/)step-\d{8,}/?$", str(folder))
        if is_one_checkpoint(folder) or (is_named_so and not Store(folder).steps()):
            raise CheckpointError(
                f"{folder} is one step's checkpoint, and Checkpoint needs a folder to save into. "
                "Give the folder above it to resume that run, or go on from this step with "
                f"Checkpoint(new_folder, start_from={str(folder)!r})."
            )


def refuse_other_save_on(folder: Storage, per_rank: bool) -> None:
    """Raise if `folder` holds checkpoints in the layout that this run doesn't use.

    With `per_rank` (`save_on="rank"`) checkpoints are in a subfolder for each rank, and otherwise
    directly in `folder`. The run would miss those in the other layout, and start from step 0.
    """
    with reading(folder):
        if Store(folder if per_rank else folder / rank_part(0)).steps():
            other = "main" if per_rank else "rank"
            raise CheckpointError(f"{folder} was written with save_on={other!r}. Keep that.")


def find_checkpoint(folder: Storage, options: Mapping[str, Any] | None, ranks: RankGroup) -> Reader:
    """Return a verified reader of the checkpoint `folder`, or of the newest intact one in it.

    Every rank must call it. If the checkpoint was saved with `save_on="rank"`, each rank reads its
    copy.

    Args:
        options: The storage options with which `folder` was opened.
    """
    found: list[Storage] = []
    readers: list[Reader] = []

    def locate() -> tuple[str, bool]:
        with reading(folder):
            store = None if is_one_checkpoint(folder) else find_store(folder, ranks.rank)
            place = store.storage if store else folder
            location = _IN_RANK_0.sub(rank_part(ranks.rank), str(place))
            own_copy = [] if location == str(place) else [open_storage(location, options)]
            for copy in (*own_copy, place):
                if (is_step := is_one_checkpoint(copy)) or Store(copy).steps():
                    found.append(copy)
                    return str(copy), is_step
        raise CheckpointError(f"{folder} is not a checkpoint, and holds none.")

    places = on_every_rank(ranks.gather, locate)
    separate, is_step = len(set(places)) > 1, places[0][1]
    if is_step:
        on_every_rank(ranks.gather, lambda: readers.append(verified(found[0], ranks, separate)))
        return readers[0]
    store = Store(found[0])
    return newest_common(store, held_steps(store, ranks, separate), ranks, separate)
