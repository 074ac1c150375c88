"""The keys of `classify`, and the published settings as presets."""

import os
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.classify.models import is_published, model_input
from truestep.recipes.common.class_weights import ClassWeights
from truestep.recipes.common.reader import PictureSettings
from truestep.recipes.config.code import is_code
from truestep.recipes.config.settings import Probability, ScoreOn, Workers

Side = Annotated[int, Field(ge=4, le=4096)]
OptimizerName = Literal[
    "adamw",
    "adam",
    "sgd",
    "momentum",
    "nesterov",
    "lion",
    "rmsprop",
    "adagrad",
    "lamb",
    "nadam",
    "adan",
]
Interpolation = Literal["bilinear", "bicubic", "nearest", "lanczos"]
_SGD = ("sgd", "momentum", "nesterov")


def _default_workers() -> int:
    """Loader processes for each accelerator. Without one, they would take the training's cores."""
    devices = torch.accelerator.device_count()
    return min(8, (os.cpu_count() or 1) // devices) if devices else 0


class ClassifySettings(PictureSettings):
    """The keys of `classify`: the model, the data, augmentation, the loss and the optimizer."""

    workers: Workers = Field(default_factory=_default_workers)

    model: str = "resnet18"
    """A name of timm's or torchvision's, hf-hub:OWNER/NAME, cnn, or file.py:Class."""
    model_args: dict[str, Any] = Field(default_factory=dict)
    """Further arguments of the model."""
    pretrained: bool | Path = False
    """true for the published weights, or a weight file or a run."""
    freeze_backbone: bool = False
    """Train only the last layer."""
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The width of the head, where it exceeds the number of classes in the data."""

    dataset: str | None = None
    """`file.py:Name`, called with (data, split) for a data set of (picture, class number)."""
    labels: str | None = None
    """The CSV or TSV file of labels within the data, where there is a choice."""
    label_column: str | list[str] | None = None
    """Its column of labels, or its columns of 0 and 1. Unset: found by the headings."""
    multi_label: bool | None = None
    """Whether a picture can have several labels. Unset: as in the table."""
    label_separator: Annotated[str, Field(min_length=1)] | None = None
    """What stands between the labels in a cell. Unset: found from the cells."""
    train_split: str | None = None
    """The data's folder of training pictures, where its name doesn't tell."""
    val_split: str | Literal[False] | None = None
    """The subfolder of validation pictures. Unset: found by its name. false: hold some out."""
    score_on: ScoreOn = "val"
    """The split of the final scores: val, or test if the data has one with labels."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    """The share that validates, in data without a validation split."""
    check_images: bool = True
    """Check every picture before training."""
    drop_last: bool = False
    """Leave out an epoch's last batch if it is not full."""

    image_size: Side | None = None
    """The side of the network's input. Unset: the model's own."""
    mean: list[float] | None = None
    """Of each channel, with pixels from 0 to 1. Unset: the model's own."""
    std: list[PositiveFloat] | None = None
    """Likewise."""
    channels: Literal[1, 3] = 3
    """3 for colour, 1 for grey."""
    interpolation: Interpolation = "bilinear"
    """bilinear, bicubic, nearest or lanczos."""
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """Validation resizes to image_size / crop_pct. Unset: 0.875 for `crop=resized`, else 1."""
    squash: bool = False
    """Resize both sides for validation, instead of the shorter one."""

    crop: Literal["resized", "pad"] = "resized"
    """resized takes a random part of the picture. pad shifts the whole."""
    scale: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.0)
    """The least and greatest share of the area that crop=resized takes."""
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    """Its least and greatest aspect ratio."""
    pad: Annotated[int, Field(ge=0, le=1024)] = 4
    """The most pixels that crop=pad shifts by."""
    crop_size: Side | None = None
    """The size at which `crop=pad` works, before it resizes to `image_size`."""
    hflip: Probability = 0.5
    """The chance of mirroring left and right."""
    vflip: Probability = 0
    """The chance of mirroring top and bottom."""
    color_jitter: Probability = 0
    """How far brightness, contrast and saturation vary."""
    auto_augment: str | None = None
    """A policy of timm's, such as rand-m9-mstd0.5."""
    erase: Probability = 0
    """The chance of random erasing."""
    mixup: NonNegativeFloat = 0
    """Mixup's alpha. 0 is off."""
    cutmix: NonNegativeFloat = 0
    """CutMix's alpha. 0 is off."""
    mix_prob: Probability = 1
    """The chance that a batch is mixed."""

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """The share of each target that is spread over the classes."""
    smooth_over: Literal["all", "others"] = "all"
    """all classes, or only the others, as in MindSpore's model zoo."""
    aux_factor: NonNegativeFloat = 0
    """The weight of an auxiliary head's loss."""
    class_weights: ClassWeights = "equal"
    """equal, balanced (inverse to a class's share), inverse_log, or a number for each class."""

    optimizer: OptimizerName = "adamw"
    """adamw, adam, sgd, momentum, nesterov, lion, rmsprop, adagrad, lamb, nadam or adan."""
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    """Of sgd and rmsprop."""
    nesterov: bool = False
    """Nesterov's momentum, for sgd."""
    weight_decay: NonNegativeFloat = 1e-4
    """Of all parameters but those of no_decay."""
    no_decay: list[str] = Field(default=["biases", "norms", "declared"])
    """biases, norms, those that the model declared, or patterns of names."""
    layer_decay: Annotated[float, Field(gt=0, le=10)] | None = None
    """The factor by which the rate falls from each layer to the one before."""

    schedule: Literal["cosine", "step", "poly", "constant"] = "cosine"
    """cosine, step, poly or constant."""
    warmup_epochs: Annotated[float, Field(ge=0, le=1_000_000)] = 0.5
    """The rate rises in a line for so long."""
    warmup_overlaps: bool = False
    """Start the cosine at step 0, under the warm-up, as the presets do. Otherwise it follows."""
    min_lr: NonNegativeFloat = 0
    """Where the cosine ends."""
    lr_epoch_stair: bool = False
    """Change the rate only once an epoch."""
    milestones: list[PositiveInt] = Field(default=[30, 60, 90, 120])
    """The epochs at which schedule=step lowers the rate."""
    decay_rate: Annotated[float, Field(gt=0, le=1000)] = 0.1
    """The factor at each milestone."""
    power: PositiveFloat = 2
    """Of schedule=poly."""
    warmup_start_lr: NonNegativeFloat = 0
    """The first rate of schedule=poly."""

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        for name in ("mean", "std"):
            values = getattr(self, name)
            if values is not None and len(values) != self.channels:
                raise ValueError(
                    f"{name} is {values}, but needs one value for each of channels={self.channels}."
                )
        for name in ("scale", "ratio"):
            least, most = getattr(self, name)
            if least > most:
                raise ValueError(f"{name} is [{least}, {most}]. Put the smaller value first.")
        if (
            self.optimizer in _SGD
            and (self.nesterov or self.optimizer == "nesterov")
            and not self.momentum
        ):
            raise ValueError("nesterov=true needs a momentum above 0.")
        if self.dataset is not None and not is_code(self.dataset):
            raise ValueError(
                f"dataset is {self.dataset!r}, but names code: file.py:Name or module:Name. "
                "For a folder, use --data."
            )
        return self

    def idle_keys(self) -> dict[str, str]:
        needs = (
            (("scale", "ratio"), self.crop == "resized", "crop=resized"),
            (("pad", "crop_size"), self.crop == "pad", "crop=pad"),
            (("mix_prob",), bool(self.mixup or self.cutmix), "mixup or cutmix"),
            (("momentum",), self.optimizer in (*_SGD, "rmsprop", "thor"), "optimizer=sgd"),
            (("nesterov",), self.optimizer in _SGD, "optimizer=sgd"),
            (("min_lr", "lr_epoch_stair"), self.schedule == "cosine", "schedule=cosine"),
            (("milestones", "decay_rate"), self.schedule == "step", "schedule=step"),
            (("power", "warmup_start_lr"), self.schedule == "poly", "schedule=poly"),
        )
        idle = {key: need for keys, met, need in needs if not met for key in keys}
        return super().idle_keys() | idle


S = TypeVar("S", bound=ClassifySettings)


def with_model_input(settings: S) -> S:
    """The settings, with the model's own picture size and statistics where none were given."""
    unset = [name for name in ("image_size", "mean", "std") if getattr(settings, name) is None]
    if not unset:
        return settings
    size, mean, std, _ = model_input(settings.model)
    if settings.channels == 1:
        mean, std = (round(fmean(mean), 4),), (round(fmean(std), 4),)
    own = {"image_size": size, "mean": list(mean), "std": list(std)}
    return settings.model_copy(update={name: own[name] for name in unset})


def with_published_framing(settings: S) -> S:
    """The settings, with the crop and the interpolation that pretrained weights were scored with.

    Weights from a file count as the published ones if the model's name has their tag.
    """
    is_tagged = "." in settings.model or is_published(settings.model)
    if not (settings.pretrained is True or (settings.pretrained and is_tagged)):
        return settings
    wanted = {"interpolation", *(["crop_pct", "squash"] if settings.crop == "resized" else [])}
    own = model_input(settings.model).framing
    unset = wanted.intersection(own) - settings.model_fields_set
    if own.get("interpolation") not in get_args(Interpolation):
        unset.discard("interpolation")
    return settings.model_copy(update={key: own[key] for key in unset})


_IMAGENET: dict[str, Any] = {
    "image_size": 224,
    "mean": [0.485, 0.456, 0.406],
    "std": [0.229, 0.224, 0.225],
    "scale": [0.08, 1.0],
    "squash": True,
    "optimizer": "sgd",
    "weight_decay": 1e-4,
    "no_decay": ["biases", "norms"],
    "label_smoothing": 0.1,
    "smooth_over": "others",
    "amp_level": "auto",
    "loss_scale_type": "fixed",
    "loss_scale": 1024,
    "warmup_overlaps": True,
}
_POLY = {"schedule": "poly", "lr": 0.1, "warmup_start_lr": 0.01, "warmup_epochs": 5}

PRESETS: dict[str, dict[str, Any]] = {
    "resnext50": {
        **_IMAGENET,
        "model": "resnext50_32x4d",
        "epochs": 150,
        "batch_size": 128,
        "lr": 0.4,
        "warmup_epochs": 1,
        "lr_epoch_stair": True,
        "color_jitter": 0.4,
    },
    "vgg16": {
        **_IMAGENET,
        "model": "vgg16",
        "epochs": 90,
        "lr": 0.04,
        "warmup_epochs": 0,
        "lr_epoch_stair": True,
    },
    "vgg16-cifar10": {
        **_POLY,
        "model": "vgg16_bn",
        "epochs": 70,
        "image_size": 224,
        "crop": "pad",
        "crop_size": 32,
        "optimizer": "sgd",
        "weight_decay": 5e-4,
        "no_decay": ["biases", "norms"],
        "label_smoothing": 0,
    },
    "dpn92": {
        **_IMAGENET,
        **_POLY,
        "model": "dpn92",
        "epochs": 180,
        "batch_size": 32,
        "no_decay": [],
        "label_smoothing": 0,
        "color_jitter": 0.4,
    },
    "resnet50": {
        **_IMAGENET,
        "model": "resnet50",
        "epochs": 90,
        "batch_size": 256,
        "lr": 0.8,
        "warmup_epochs": 5,
        "squash": False,
    },
}
