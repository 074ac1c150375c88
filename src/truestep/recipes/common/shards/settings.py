"""The settings of a recipe that reads shards."""

from typing import ClassVar, Literal

from pydantic import PositiveInt

from truestep.recipes.common.reader import PictureSettings


class ShardSettings(PictureSettings):
    """The settings that choose the splits, and the column of pictures in shards."""

    reads_hub: ClassVar[bool] = True

    image_column: str | None = None
    """The column of pictures in Parquet or tar shards, such as image or jpg. Unset: by its name."""
    split_column: str | PositiveInt | Literal[False] | None = None
    """The column of splits in a table or in shards. Unset: by its heading. false: read none."""
    train_split: str | None = None
    """The shards' split to train on. Unset: found by its name."""
    val_split: str | Literal[False] | None = None
    """The shards' split to validate on. Unset: found by its name. false: hold some out."""
