"""Reading a checkpoint's state on every rank, to load it into a trainer."""

from collections.abc import Callable
from typing import Any

from truestep._support.loading import without_garbage_collection
from truestep.checkpoint.format import Reader
from truestep.checkpoint.resume import RankGroup, on_every_rank, reading
from truestep.errors import CheckpointError


def load_on_every_rank(
    reader: Reader, ranks: RankGroup, load: Callable[[dict[str, Any]], None]
) -> None:
    """Call `load` with this rank's state. If any rank fails, all raise an error with the path."""

    def attempt() -> None:
        try:
            with reading(reader.folder), without_garbage_collection():
                load(reader.read(ranks.rank))
        except CheckpointError as error:
            raise CheckpointError(f"{reader.folder}: {error}") from None

    on_every_rank(ranks.gather, attempt)
