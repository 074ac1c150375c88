"""The interface that each format of shards provides."""

from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from truestep.recipes.common.members import Location


class Columns(NamedTuple):
    """The names of a shard's columns.

    Attributes:
        pictures: The columns that can hold encoded pictures.
        values: The columns of numbers or text, or of lists of those.
        class_names: The name of each class index, for the columns that are a `ClassLabel`.
    """

    pictures: list[str]
    values: list[str]
    class_names: dict[str, list[str]]


class Shard(Protocol):
    """One file of rows. `path` is its name in messages, and `file` is where it lies."""

    path: Path
    file: Path

    def columns(self) -> Columns:
        """Return the columns, for which only a small part of the file is read."""

    def values(self, column: str) -> list[Any]:
        """Return each row's value in `column`, or None for a row that has none."""

    def names(self, column: str) -> list[str | None]:
        """Return the path or key that each row's picture in `column` was stored with, if any."""

    def bytes_to_unpack(self, columns: Collection[str]) -> int:
        """Return about how much `pictures` has yet to write into the cache for these columns."""

    def pictures(
        self, column: str, besides: Collection[str], *, unpack: bool = True
    ) -> list[tuple[str, Location]]:
        """Return the path and the location of each row's picture in `column`.

        A row without a picture gets an empty file. `besides` are the data's other picture columns.
        With `unpack=False` nothing is unpacked, and every picture gets an empty file.
        """
