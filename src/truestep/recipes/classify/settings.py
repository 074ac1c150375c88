"""The keys of `classify`, and the published settings as presets."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

import torch
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from truestep.recipes.config.settings import Probability, Settings

Side = Annotated[int, Field(ge=4, le=4096)]


def _default_workers() -> int:
    """Loader processes for each accelerator. Without one, they would take the training's cores."""
    devices = torch.accelerator.device_count()
    return min(8, (os.cpu_count() or 1) // devices) if devices else 0


class ClassifySettings(Settings):
    """The keys of `classify`: the model, the data, augmentation, the loss and the optimizer."""

    workers: NonNegativeInt = Field(default_factory=_default_workers)

    model: str = "resnet18"
    model_args: dict[str, Any] = Field(default_factory=dict)
    pretrained: bool | Path = False
    num_classes: Annotated[int, Field(ge=2, le=1_000_000)] | None = None
    """The width of the head, where it exceeds the number of classes in the data."""

    train_split: str | None = None
    val_split: str | None = None
    """Subfolders of the data, where they don't have the usual names."""
    holdout: Annotated[float, Field(gt=0, lt=1)] = 0.1
    check_images: bool = True
    drop_last: bool = False

    image_size: Side | None = None
    mean: list[float] | None = None
    std: list[PositiveFloat] | None = None
    """These three default to the model's own. Pixels run from 0 to 1."""
    channels: Literal[1, 3] = 3
    interpolation: Literal["bilinear", "bicubic", "nearest", "lanczos"] = "bilinear"
    crop_pct: Annotated[float, Field(ge=0.1, le=10)] | None = None
    """Validation resizes to image_size / crop_pct. Unset: 0.875 for `crop=resized`, else 1."""
    squash: bool = False
    """Resize both sides for validation, instead of the shorter one."""

    crop: Literal["resized", "pad"] = "resized"
    scale: tuple[PositiveFloat, PositiveFloat] = (0.5, 1.0)
    ratio: tuple[PositiveFloat, PositiveFloat] = (3 / 4, 4 / 3)
    pad: Annotated[int, Field(ge=0, le=1024)] = 4
    crop_size: Side | None = None
    """The size at which `crop=pad` works, before it resizes to `image_size`."""
    hflip: Probability = 0.5
    vflip: Probability = 0
    color_jitter: Probability = 0
    auto_augment: str | None = None
    erase: Probability = 0
    mixup: NonNegativeFloat = 0
    cutmix: NonNegativeFloat = 0
    mix_prob: Probability = 1

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.1
    smooth_over: Literal["all", "others"] = "all"
    aux_factor: NonNegativeFloat = 0

    optimizer: Literal["adamw", "adam", "sgd"] = "adamw"
    momentum: Annotated[float, Field(ge=0, lt=1)] = 0.9
    nesterov: bool = False
    weight_decay: NonNegativeFloat = 1e-4
    no_decay: list[str] = Field(default=["biases", "norms", "declared"])
    layer_decay: PositiveFloat | None = None

    schedule: Literal["cosine", "step", "poly", "constant"] = "cosine"
    warmup_epochs: NonNegativeFloat = 0.5
    min_lr: NonNegativeFloat = 0
    lr_epoch_stair: bool = False
    milestones: list[PositiveInt] = Field(default=[30, 60, 90, 120])
    decay_rate: PositiveFloat = 0.1
    power: PositiveFloat = 2
    warmup_start_lr: NonNegativeFloat = 0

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
        if self.optimizer == "sgd" and self.nesterov and not self.momentum:
            raise ValueError("nesterov=true needs a momentum above 0.")
        return self

    def idle_keys(self) -> dict[str, str]:
        needs = (
            (("scale", "ratio"), self.crop == "resized", "crop=resized"),
            (("pad", "crop_size"), self.crop == "pad", "crop=pad"),
            (("mix_prob",), bool(self.mixup or self.cutmix), "mixup or cutmix"),
            (("momentum", "nesterov"), self.optimizer not in ("adam", "adamw"), "optimizer=sgd"),
            (("min_lr", "lr_epoch_stair"), self.schedule == "cosine", "schedule=cosine"),
            (("milestones", "decay_rate"), self.schedule == "step", "schedule=step"),
            (("power", "warmup_start_lr"), self.schedule == "poly", "schedule=poly"),
        )
        idle = {key: need for keys, met, need in needs if not met for key in keys}
        return super().idle_keys() | idle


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
