"""The settings of the `fewshot` recipe, and the presets with their published values."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.classify.models import library_of
from truestep.recipes.common.reader import PictureSettings
from truestep.recipes.config.settings import Clip, Epochs, ScoreOn, Section, Size, Width
from truestep.recipes.fewshot.embedder import CONV4

AtLeastTwo = Annotated[int, Field(ge=2, le=1 << 24)]
InnerSteps = Annotated[int, Field(ge=0, le=10_000)]
_CLIPS: list[Clip] = [{"value": 0.1}, {"norm": 0.1}]


class EmbedderSettings(Section):
    """The settings for training the embedder, used for images when `pretrained` is false."""

    epochs: Epochs = 16
    """The number of passes over the training images."""
    batch_size: Annotated[int, Field(ge=4)] = 64
    """The number of images in a batch."""
    lr: PositiveFloat = 4e-3
    """The highest learning rate."""
    weight_decay: NonNegativeFloat = 0.05
    """The weight decay of the optimizer."""
    distortion: Annotated[float, Field(ge=0, le=0.5)] = 0.15
    """The strength of the random affine augmentation: the most that a matrix entry changes."""


class FewShotSettings(PictureSettings):
    """The settings of the recipe `fewshot`, for its tasks, its embedder and LEO."""

    ways: AtLeastTwo = 5
    """The number of classes in a task."""
    shots: PositiveInt = 1
    """The number of labelled (support) examples of each class in a task."""
    queries: PositiveInt = 15
    """The number of examples to classify for each class in a task."""
    tasks_per_epoch: Size = 6000
    """The number of training tasks drawn in an epoch."""
    val_tasks: AtLeastTwo = 600
    """The number of tasks in each validation."""
    test_tasks: AtLeastTwo = 2000
    """The number of tasks for the final scores."""
    score_on: ScoreOn = "test"
    """The split for the final scores: test or val."""
    train_on_scored: bool = False
    """Accept data in which val or test has classes with the names of training classes."""

    model: str = CONV4
    """The embedder: "conv4" or a timm model."""
    pretrained: bool | Path = False
    """Load the embedder instead of training it: timm's weights, an earlier run or a file."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 28
    """The height and width, in pixels, to which images are scaled."""
    rotations: bool = True
    """Rotate each training class by 90, 180 and 270 degrees to make three more classes."""
    embedder: EmbedderSettings = EmbedderSettings()
    """The embedder's training: epochs, batch_size, lr, weight_decay and distortion."""

    latents: Width = 64
    """The size of each class's latent code."""
    latent_steps: InnerSteps = 5
    """The number of inner-loop steps on the latent codes."""
    finetune_steps: InnerSteps = 5
    """The number of inner-loop steps on the decoded classifier weights."""
    latent_lr: PositiveFloat = 1.0
    """The initial value of the learned inner-loop rate for the latent codes."""
    finetune_lr: PositiveFloat = 0.001
    """The initial value of the learned inner-loop rate for the classifier weights."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The dropout rate on the embeddings."""
    kl_weight: NonNegativeFloat = 1e-3
    """The loss weight of the latent codes' KL divergence from a unit Gaussian."""
    encoder_weight: NonNegativeFloat = 1.0
    """The loss weight of the squared distance between the initial and the adapted code."""
    l2_weight: NonNegativeFloat = 1e-8
    """The loss weight of the L2 penalty on LEO's linear layers."""
    orthogonality_weight: NonNegativeFloat = 1.0
    """The loss weight of the penalty on correlated columns of the decoder's weight."""

    epochs: Epochs = 5
    batch_size: Size = 12
    """The number of tasks in a batch, on each rank."""
    lr: PositiveFloat = 3e-3
    schedule: Literal["cosine", "wsd", "constant"] = "cosine"
    """The learning-rate schedule: cosine, wsd (hold, then cool down) or constant."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.2
    """The last share of the run, in which schedule=wsd lowers the learning rate to 0."""
    clip_grad: bool | list[Clip] = Field(default=_CLIPS)

    @model_validator(mode="after")
    def _model_can_embed(self) -> Self:
        if self.model == CONV4 and self.pretrained is True:
            raise ValueError("conv4 has no published weights. Give pretrained=RUN, or a timm model")
        if self.model != CONV4 and library_of(self.model) != "timm":
            raise ValueError(f"model must be conv4 or one of timm's, but got {self.model!r}")
        return self

    def idle_keys(self) -> dict[str, str]:
        idle = super().idle_keys()
        if self.pretrained:
            idle["embedder"] = "pretrained=false"
        if self.schedule != "wsd":
            idle["cooldown"] = "schedule=wsd"
        return idle


# The paper trains for 100,000 steps of 12 tasks, and scores the checkpoint that validates best.
_PUBLISHED: dict[str, Any] = {
    "epochs": 100,
    "tasks_per_epoch": 12_000,
    "test_tasks": 10_000,
    "schedule": "constant",
    "clip_grad": [{"value": 0.1}, {"tensor_norm": 0.1}],
    "checkpoint": {"best": "accuracy", "use_best": True},
}
_PENALTIES = ("kl_weight", "encoder_weight", "l2_weight", "orthogonality_weight")

PRESETS: dict[str, dict[str, Any]] = {
    name: _PUBLISHED | dict(zip(("shots", "lr", "dropout", *_PENALTIES), values, strict=True))
    for name, values in {
        "leo": (1, 1e-4, 0.5, 1e-3, 1e-9, 1e-8, 1e-3),
        "miniimagenet-1shot": (1, 2.74e-4, 0.308, 0.756, 5.76e-6, 3.62e-10, 0.188),
        "miniimagenet-5shot": (5, 4.10e-4, 0.300, 0.466, 2.66e-7, 8.54e-9, 1.52e-3),
    }.items()
}
