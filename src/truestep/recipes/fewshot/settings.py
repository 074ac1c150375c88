"""The settings of the `fewshot` recipe, and the published ones."""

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
    """How the embedder is trained, when the data are images and `pretrained` is false."""

    epochs: Epochs = 16
    batch_size: Annotated[int, Field(ge=4)] = 64
    lr: PositiveFloat = 4e-3
    weight_decay: NonNegativeFloat = 0.05
    distortion: Annotated[float, Field(ge=0, le=0.5)] = 0.15


class FewShotSettings(PictureSettings):
    """The keys of `fewshot`: the tasks, the embedder and LEO."""

    ways: AtLeastTwo = 5
    """Classes in a task."""
    shots: PositiveInt = 1
    """Examples to learn from, for each class of a task."""
    queries: PositiveInt = 15
    """Examples to classify, for each class of a task."""
    tasks_per_epoch: Size = 6000
    """Training tasks that are drawn in an epoch."""
    val_tasks: AtLeastTwo = 600
    """Tasks in a validation."""
    test_tasks: AtLeastTwo = 2000
    """Tasks behind the final scores."""
    score_on: ScoreOn = "test"
    """The split of the final scores: test or val."""

    model: str = CONV4
    """The embedder: "conv4" or a timm model."""
    pretrained: bool | Path = False
    """Load the embedder instead of training it: timm's weights, an earlier run or a file."""
    image_size: Annotated[int, Field(ge=4, le=1024)] = 28
    """The side that pictures are scaled to."""
    rotations: bool = True
    """Each quarter turn of a training class of images is another class."""
    embedder: EmbedderSettings = EmbedderSettings()
    """How the embedder is trained."""

    latents: Width = 64
    """The size of a class's code."""
    latent_steps: InnerSteps = 5
    """Inner steps on the codes."""
    finetune_steps: InnerSteps = 5
    """Inner steps on the decoded weights."""
    latent_lr: PositiveFloat = 1.0
    """The first value of the codes' learned inner rate."""
    finetune_lr: PositiveFloat = 0.001
    """The first value of the weights' learned inner rate."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """On the embeddings."""
    kl_weight: NonNegativeFloat = 1e-3
    """Of the codes' distance from a unit Gaussian."""
    encoder_weight: NonNegativeFloat = 1.0
    """Of the distance between the encoder's code and the adapted one."""
    l2_weight: NonNegativeFloat = 1e-8
    """Of the layers' squared weights."""
    orthogonality_weight: NonNegativeFloat = 1.0
    """Of the overlap between the decoder's directions."""

    epochs: Epochs = 5
    batch_size: Size = 12
    """Tasks, on each rank."""
    lr: PositiveFloat = 3e-3
    schedule: Literal["cosine", "constant"] = "cosine"
    """cosine or constant."""
    clip_grad: bool | list[Clip] = Field(default=_CLIPS)

    @model_validator(mode="after")
    def _model_can_embed(self) -> Self:
        if self.model == CONV4 and self.pretrained is True:
            raise ValueError("conv4 has no published weights. Give pretrained=RUN, or a timm model")
        if self.model != CONV4 and library_of(self.model) != "timm":
            raise ValueError(f"model must be conv4 or one of timm's, but got {self.model!r}")
        return self

    def idle_keys(self) -> dict[str, str]:
        return super().idle_keys() | ({"embedder": "pretrained=false"} if self.pretrained else {})


# 100,000 steps of 12 tasks, and the checkpoint that validates best.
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
