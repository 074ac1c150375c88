"""The settings of the `segment` recipe, and the preset with published values."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.common.class_weights import ClassWeights
from truestep.recipes.common.shards.settings import ShardSettings
from truestep.recipes.config.code import is_code
from truestep.recipes.config.settings import Epochs, Probability, ScoreOn
from truestep.recipes.segment.masks import IGNORED

Byte = Annotated[int, Field(ge=0, le=255)]
MaskValue = (
    Annotated[int, Field(ge=0, le=65535)]
    | Annotated[str, Field(pattern=r"^#[0-9a-fA-F]{6}$")]
    | tuple[Byte, Byte, Byte]
)
Side = Annotated[int, Field(gt=0, le=8192)]


class SegmentSettings(ShardSettings):
    """The settings of `segment`: the network, the classes, the crops and the optimizer."""

    model: str = "resnet18.a1_in1k"
    """PSPNet's backbone, a timm model that can be dilated. `file.py:Class` replaces PSPNet."""
    model_args: dict[str, Any] = Field(default_factory=dict)
    """Extra keyword arguments for the model's constructor."""
    pretrained: bool | Path = True
    """true loads timm's weights into the backbone. A run or its export loads the whole network."""
    stages: Literal[2, 3, 4] = 3
    """How many of the backbone's stages are used."""
    output_stride: Literal[8, 16, 32] = 8
    """The factor by which the backbone's last feature map is smaller than the input."""
    head_width: Annotated[int, Field(ge=2, le=65536)] = 64
    """The number of channels in each pyramid level and in the head."""
    dropout: Probability = 0.1
    """The dropout rate before each head's last layer."""
    aux_factor: NonNegativeFloat = 0.4
    """The weight of the auxiliary head's loss. 0 leaves the head out."""
    num_classes: Annotated[int, Field(ge=2, le=IGNORED)] | None = None
    """The number of classes, for data without classes.txt. Unset: the largest label plus 1."""
    mask_column: str | None = None
    """The column of masks in Parquet or tar shards, such as mask.png. Unset: by its name."""
    mask_values: list[MaskValue] | None = None
    """Each class's value in the masks, in order: a number, '#rrggbb' or [r, g, b]."""
    ignore_values: list[MaskValue] = Field(default_factory=list)
    """Mask values that the loss and scores ignore, as they do 255 unless it is a class."""
    splits_from: Path | None = None
    """In the data, the folder with train.txt and val.txt, or a table with a column named split."""
    class_weights: ClassWeights = "inverse_log"
    """Class weights in the loss: equal, balanced (inverse frequency), inverse_log, or a list."""

    shorter_side: Side | None = 180
    """Images are scaled so that their shorter side has this many pixels. null: no scaling."""
    image_size: Side | tuple[Side, Side] = 144
    """The size of the training crop in pixels: one side, or (height, width)."""
    scales: list[Annotated[float, Field(gt=0, le=100)]] = Field(
        default=[0.875, 1.0, 1.125, 1.25], min_length=1
    )
    """Each training image is rescaled by one of these factors, chosen at random."""
    flip: bool = True
    """Flip half of the training images horizontally."""
    color_jitter: Probability = 0.4
    """The largest relative change of brightness, contrast and saturation in training."""

    epochs: Epochs = 10
    batch_size: Annotated[int, Field(ge=2)] = 4
    """Images in a batch on each rank. At least 2, for BatchNorm on the pyramid's 1x1 level."""
    optimizer: Literal["adamw", "sgd"] = "adamw"
    """The optimizer: adamw or sgd."""
    lr: PositiveFloat = 2e-3
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """The momentum of sgd, or AdamW's first beta."""
    weight_decay: NonNegativeFloat = 0.05
    """The weight decay of all parameters except biases and norms."""
    poly_power: PositiveFloat = 0.9
    """The exponent of the learning rate's polynomial decay."""
    warmup_steps: NonNegativeInt = 0
    """The length of the learning rate's linear warm-up, in steps."""
    warmup_overlaps: bool = False
    """Start the decay at step 0, instead of after the warm-up."""
    eval_every_steps: PositiveInt | None = 500
    score_on: ScoreOn = "test"
    """The split for the final scores: test (val if the data has no test split), or val."""

    def idle_keys(self) -> dict[str, str]:
        of_pspnet = (
            ("stages", "output_stride", "head_width", "dropout") if is_code(self.model) else ()
        )
        return super().idle_keys() | dict.fromkeys(of_pspnet, "a timm model")

    @model_validator(mode="after")
    def _user_network_needs_no_scaling(self) -> Self:
        if is_code(self.model) and self.shorter_side is not None:
            raise ValueError(
                "a network of your own sees pictures at their size. Leave shorter_side out."
            )
        return self

    def trainer_options(self) -> dict[str, Any]:
        """Return the trainer's options, with pooling in fp32 (as in PaddleSeg) by default."""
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
