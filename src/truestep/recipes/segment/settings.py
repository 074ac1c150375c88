"""The settings of the `segment` recipe, and the published ones."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from truestep.recipes.config.settings import Probability, Settings
from truestep.recipes.segment.layouts import IGNORED


class SegmentSettings(Settings):
    """The keys of `segment`: the network, the crops and the optimizer."""

    model: str = "resnet18.a1_in1k"
    """A timm network that can be dilated."""
    pretrained: bool | Path = True
    """timm's weights for the backbone, or an earlier run or its export for the whole network."""
    stages: Literal[2, 3, 4] = 3
    output_stride: Literal[8, 16, 32] = 8
    head_width: Annotated[int, Field(ge=2)] = 64
    dropout: Probability = 0.1
    aux_factor: NonNegativeFloat = 0.4
    """The weight of the auxiliary head's loss. 0 leaves the head out."""
    num_classes: Annotated[int, Field(ge=2, le=IGNORED)] | None = None
    """For data without a classes.txt. Unset: one more than the largest label."""
    class_weights: Literal["inverse_log", "equal"] | list[NonNegativeFloat] = "inverse_log"

    shorter_side: PositiveInt | None = 180
    """The size at which the network sees pictures. Unset: their own."""
    image_size: PositiveInt | tuple[PositiveInt, PositiveInt] = 144
    """The training crop: one side, or (height, width)."""
    scales: list[PositiveFloat] = Field(default=[0.875, 1.0, 1.125, 1.25], min_length=1)
    flip: bool = True
    color_jitter: Probability = 0.4

    epochs: PositiveInt = 10
    batch_size: Annotated[int, Field(ge=2)] = 4
    """At least 2, since the pyramid normalises a single value for each picture."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    lr: PositiveFloat = 2e-3
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    weight_decay: NonNegativeFloat = 0.05
    poly_power: PositiveFloat = 0.9
    warmup_steps: NonNegativeInt = 0
    eval_every_steps: PositiveInt | None = 500
    score_on: Literal["test", "val"] = "test"

    def trainer_options(self) -> dict[str, Any]:
        """Adds pooling to the black list, as PaddleSeg does, unless the white list has it."""
        options = super().trainer_options()
        listed = [*(self.amp_white_list or ()), *(self.amp_black_list or ())]
        if self.amp_level != "O0" and "pool2d" not in listed:
            options["amp_black_list"] = [*(self.amp_black_list or ()), "pool2d"]
        return options


PRESETS: dict[str, dict[str, Any]] = {
    # PaddleSeg's pspnet_resnet50_os8_cityscapes_1024x512_80k: 215 epochs on four ranks.
    "cityscapes": {
        "model": "resnet50d",
        "stages": 4,
        "head_width": 512,
        "class_weights": "equal",
        "shorter_side": None,
        "image_size": [512, 1024],
        "scales": [0.5, 0.75, 1, 1.25, 1.5, 1.75, 2],
        "epochs": 215,
        "batch_size": 2,
        "optimizer": "sgd",
        "lr": 0.01,
        "weight_decay": 4e-5,
        "workers": 4,
        "eval_every_steps": 8000,
        "data_parallel": {"sync_batchnorm": True},
    }
}
