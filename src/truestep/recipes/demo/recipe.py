"""The `demo` recipe: `classify`, with a small CNN and data that ships with the package."""

from pathlib import Path
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat

from truestep.recipes.classify import Classify, ClassifySettings
from truestep.recipes.classify.packed import read_idx
from truestep.recipes.classify.pictures import PictureArray, Splits
from truestep.recipes.classify.settings import Side
from truestep.recipes.common.text import read_names
from truestep.recipes.config.given import Given
from truestep.recipes.config.settings import Clip, Epochs, Probability, Settings, Workers

SHIPPED = Path(__file__).parent / "fashion_mnist"


class DemoSettings(ClassifySettings):
    """The settings of `classify`, with defaults for small greyscale images on a CPU."""

    epochs: Epochs = 8
    lr: PositiveFloat = 3e-3
    workers: Workers = 0
    clip_grad: bool | list[Clip] = True
    ema: bool = True
    ema_decay: Probability = 0.99
    ema_ramp_updates: NonNegativeInt = 100

    model: str = "cnn"
    image_size: Side | None = 28
    channels: Literal[1, 3] = 1
    crop: Literal["resized", "pad"] = "pad"
    pad: int = Field(default=0, ge=0, le=1024)
    weight_decay: NonNegativeFloat = 0.05


class Demo(Classify[DemoSettings]):
    """A small CNN on 6,000 Fashion-MNIST pictures that ship with truestep."""

    settings_class = DemoSettings
    presets = {}  # noqa: RUF012

    @classmethod
    def resolve(cls, given: Given) -> Settings:
        """Validate the user's keys, and return them as settings with the defaults filled in.

        Unless `epochs` or `warmup_epochs` is given, `warmup_overlaps` defaults to True, so that the
        cosine decay starts at step 0. The demo's documented results use that schedule.
        """
        if not given.values.keys() & {"epochs", "warmup_epochs"}:
            given = Given({"warmup_overlaps": True}) | given
        return super().resolve(given)

    @property
    def has_data(self) -> bool:
        return True

    def data_path(self) -> Path:
        return super().data_path() if self.settings.data else SHIPPED

    def read_splits(self) -> Splits:
        splits = super().read_splits()
        # The full Fashion-MNIST files have no class names, and are named like MNIST's. Recognise
        # them by their first labels, which are the labels of the shipped subset.
        shipped = read_idx(SHIPPED / "train-labels-idx1-ubyte.gz", 1).long()
        if isinstance(splits.train, PictureArray) and splits.train.labels[: len(shipped)].equal(
            shipped
        ):
            splits.classes = read_names(SHIPPED / "classes.txt")
        return splits
