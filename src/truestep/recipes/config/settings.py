"""The settings that every recipe has. A recipe's own class adds keys and changes defaults."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

import truestep as ts

Probability = Annotated[float, Field(ge=0, le=1)]
Clip = Annotated[
    dict[Literal["value", "norm", "tensor_norm"], PositiveFloat], Field(min_length=1, max_length=1)
]


class Section(BaseModel):
    """A group of settings: `section.key=value` on the command line, a nested mapping in YAML.

    Values are validated as strict JSON: `true` is no number and "1" neither, but a list fills a
    tuple and text fills a `Path`. A `Literal` may be given in any letter case. A validator
    (`mode="after"`) reports a bad combination by raising `ValueError`.
    """

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class LossScalePolicy(Section):
    """The arguments of `ts.DynamicLossScale`."""

    initial: PositiveFloat = 65536
    growth_factor: PositiveFloat = 2
    growth_interval: PositiveInt = 2000
    backoff_factor: PositiveFloat = 0.5
    backoff_after: PositiveInt = 1


class DataParallelSettings(Section):
    """The arguments of `ts.DataParallel`."""

    reduction: Literal["mean", "sum"] = "mean"
    bucket_mb: PositiveFloat = 25
    fuse: bool = True
    split_indices: list[NonNegativeInt] | None = None
    communicators: PositiveInt = 1
    gradient_as_bucket_view: bool = True
    wire_dtype: Literal["float16", "bfloat16"] | None = None
    sync_batchnorm: bool = False


class LocalSGDSettings(Section):
    """The arguments of `ts.LocalSGD`."""

    period: PositiveInt = 4
    start_step: NonNegativeInt = 0


class CheckpointSettings(Section):
    """The arguments of `ts.Checkpoint`, and `use_best`."""

    every_steps: PositiveInt | None = None
    every_epochs: PositiveInt | None = 1
    every_minutes: PositiveFloat | None = None
    keep: PositiveInt | None = 3
    best: str | None = None
    best_mode: Literal["auto", "min", "max"] = "auto"
    keep_best: PositiveInt = 1
    trainable_only: bool = False
    background: bool = True
    use_best: bool = False
    """Score, predict and export with the best checkpoint instead of the last."""

    @model_validator(mode="after")
    def _best_is_named(self) -> Self:
        if self.use_best and self.best is None:
            raise ValueError("use_best needs checkpoint.best, the name of a validation score")
        return self


class EarlyStoppingSettings(Section):
    """The arguments of `ts.EarlyStopping`."""

    score: str = "loss"
    patience: PositiveInt = 3
    mode: Literal["auto", "min", "max"] = "auto"
    min_delta: Annotated[float, Field(ge=0)] = 0


class TrainerSettings(Section):
    """The options of `ts.create_trainer` as plain values. It checks their combinations."""

    amp_level: Literal["O0", "O1", "O2", "O3", "auto"] = "O0"
    amp_dtype: Literal["auto", "float16", "bfloat16"] = "auto"
    amp_white_list: list[str] | None = None
    amp_black_list: list[str] | None = None
    amp_cast_list: str | list[str] | None = None
    keep_batchnorm_fp32: bool | None = None
    loss_scale_type: Literal["auto", "fixed", "dynamic"] = "auto"
    loss_scale: float | LossScalePolicy | None = None
    drop_overflow_update: bool = True
    clip_grad: bool | list[Clip] = False
    """Or clips applied in order: `[{value: 0.1}, {norm: 1}, {tensor_norm: 1}]`."""
    clip_value: PositiveFloat | None = None
    ema: bool = False
    ema_decay: Probability = 0.9999
    ema_ramp_updates: NonNegativeInt = 2000
    ema_start_updates: NonNegativeInt = 0
    gradient_accumulation_steps: PositiveInt = 1
    max_consecutive_skips: PositiveInt = 25
    strategy: Literal["auto", "data_parallel", "local_sgd", "sharded"] = "auto"
    data_parallel: DataParallelSettings = DataParallelSettings()
    local_sgd: LocalSGDSettings = LocalSGDSettings()
    device: str = "auto"
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    deterministic: bool = False
    compile: bool = False
    channels_last: bool | Literal["auto"] = "auto"
    sink: bool = False
    timeout_seconds: PositiveFloat = 600

    def trainer_options(self) -> dict[str, Any]:
        """Keyword arguments for `ts.create_trainer`."""
        options = {name: getattr(self, name) for name in TrainerSettings.model_fields}
        average = [options.pop(f"ema_{key}") for key in ("decay", "ramp_updates", "start_updates")]
        if self.ema:
            options["ema"] = ts.EMA(*average)
        if isinstance(self.loss_scale, LossScalePolicy):
            options["loss_scale"] = ts.DynamicLossScale(**dict(self.loss_scale))
        if isinstance(self.clip_grad, list):
            kinds = {"value": ts.ClipValue, "norm": ts.ClipNorm, "tensor_norm": ts.ClipTensorNorm}
            clips = [kinds[kind](limit) for clip in self.clip_grad for kind, limit in clip.items()]
            options["clip_grad"] = clips or False
        data_parallel, local_sgd = options.pop("data_parallel"), options.pop("local_sgd")
        if self.strategy == "local_sgd":
            options["strategy"] = ts.LocalSGD(**dict(local_sgd))
        elif self.strategy != "sharded" and data_parallel != DataParallelSettings():
            options["strategy"] = ts.DataParallel(**dict(data_parallel))
        return {name: value for name, value in options.items() if value is not None}


class Settings(TrainerSettings):
    """The keys of every recipe."""

    data: Path | None = None
    epochs: PositiveInt = 10
    batch_size: PositiveInt = 64
    """On each rank."""
    lr: PositiveFloat = 1e-3
    workers: NonNegativeInt = 0
    """Loader processes on each rank."""
    eval_every_steps: PositiveInt | None = None
    checkpoint: CheckpointSettings = CheckpointSettings()
    early_stopping: EarlyStoppingSettings | None = None
    tensorboard: bool = False

    def idle_keys(self) -> dict[str, str]:
        """Keys that have no effect beside the others, each with what it would need.

        The user is warned of those that they set. A recipe adds its own.
        """
        idle: dict[str, str] = {}
        if not self.ema:
            averaging = ("ema_decay", "ema_ramp_updates", "ema_start_updates")
            idle |= dict.fromkeys(averaging, "ema=true")
        if self.strategy != "local_sgd":
            idle["local_sgd"] = "strategy=local_sgd"
        if self.strategy in ("local_sgd", "sharded"):
            idle["data_parallel"] = "strategy=data_parallel"
        return idle
