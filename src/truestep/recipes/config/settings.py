"""The settings that every recipe has. A recipe's subclass adds keys and changes defaults."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

import truestep as ts
from truestep.recipes.config.code import is_code
from truestep.recipes.config.paths import expand, hub_name

NUMBER_LIMIT = 2**63
CODE_KEYS = ("model", "dataset")
"""The keys whose value may be `module:Name` or `file.py:Name`."""

Probability = Annotated[float, Field(ge=0, le=1)]
Epochs = Annotated[int, Field(gt=0, le=1_000_000)]
Size = Annotated[int, Field(gt=0, le=1 << 24)]
"""A number of samples or tasks."""
Width = Annotated[int, Field(gt=0, le=65_536)]
Workers = Annotated[int, Field(ge=0, le=1024)]
ScoreOn = Annotated[
    Literal["test", "val", "valid", "validation"],
    AfterValidator(lambda split: "test" if split == "test" else "val"),
]
Globs = Annotated[list[str], BeforeValidator(lambda one: [one] if isinstance(one, str) else one)]
StrategyName = Literal["auto", "plan", "data_parallel", "local_sgd", "sharded", "tensor_parallel"]
Clip = Annotated[
    dict[Literal["value", "norm", "tensor_norm"], PositiveFloat], Field(min_length=1, max_length=1)
]


def defaults_of(function: Callable[..., Any]) -> dict[str, Any]:
    """Return the default of each parameter of `function`, so that a key can share it."""
    return {name: p.default for name, p in inspect.signature(function).parameters.items()}


_STRATEGY_SECTIONS = {"data_parallel", "local_sgd", "sharded", "tensor_parallel", "plan"}
_TRAINER = defaults_of(ts.create_trainer)
_LOSS_SCALE = defaults_of(ts.DynamicLossScale)
_EMA = defaults_of(ts.EMA)
_DATA_PARALLEL = defaults_of(ts.DataParallel)
_LOCAL_SGD = defaults_of(ts.LocalSGD)
_SHARDED = defaults_of(ts.Sharded)
_CHECKPOINT = defaults_of(ts.Checkpoint)
_EARLY_STOPPING = defaults_of(ts.EarlyStopping)
_TRACKER = defaults_of(ts.MLflowLog)


class Section(BaseModel):
    """A group of settings: `section.key=value` on the command line, a nested mapping in YAML.

    Values are validated as strict JSON: `true` is no number and "1" neither, but a list fills a
    tuple and text fills a `Path`. A `Literal` may be given in any letter case. A validator
    (`mode="after"`) reports a bad combination by raising `ValueError`.
    """

    model_config = ConfigDict(
        strict=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        use_attribute_docstrings=True,  # which `--dry-run` shows
    )

    @field_validator("*")
    @classmethod
    def _is_usable(cls, value: Any) -> Any:
        """Refuse a path that can't be expanded, and a number too large for an int64."""
        for item in value if isinstance(value, list | tuple) else [value]:
            if isinstance(item, Path):
                expand(item)
            elif isinstance(item, int | float) and abs(item) >= NUMBER_LIMIT:
                raise ValueError(f"{str(item)[:40]} is too large. Numbers must be below 2**63.")
        return value


class LossScalePolicy(Section):
    """The arguments of `ts.DynamicLossScale`."""

    initial: PositiveFloat = _LOSS_SCALE["initial"]
    growth_factor: PositiveFloat = _LOSS_SCALE["growth_factor"]
    growth_interval: PositiveInt = _LOSS_SCALE["growth_interval"]
    backoff_factor: PositiveFloat = _LOSS_SCALE["backoff_factor"]
    backoff_after: PositiveInt = _LOSS_SCALE["backoff_after"]


class DataParallelSettings(Section):
    """The arguments of `ts.DataParallel`."""

    reduction: Literal["mean", "sum"] = _DATA_PARALLEL["reduction"]
    bucket_mb: Annotated[float, Field(gt=0, le=1e9)] = _DATA_PARALLEL["bucket_mb"]
    fuse: bool = _DATA_PARALLEL["fuse"]
    split_indices: list[NonNegativeInt] | None = _DATA_PARALLEL["split_indices"]
    communicators: Annotated[int, Field(gt=0, le=64)] = _DATA_PARALLEL["communicators"]
    gradient_as_bucket_view: bool = _DATA_PARALLEL["gradient_as_bucket_view"]
    wire_dtype: Literal["float16", "bfloat16"] | None = _DATA_PARALLEL["wire_dtype"]
    sync_batchnorm: bool = _DATA_PARALLEL["sync_batchnorm"]


class LocalSGDSettings(Section):
    """The arguments of `ts.LocalSGD`."""

    period: PositiveInt = 4
    start_step: NonNegativeInt = _LOCAL_SGD["start_step"]
    bucket_mb: Annotated[float, Field(gt=0, le=1e9)] | None = _LOCAL_SGD["bucket_mb"]
    fuse: bool = _LOCAL_SGD["fuse"]
    communicators: Annotated[int, Field(gt=0, le=64)] = _LOCAL_SGD["communicators"]


class ShardedSettings(Section):
    """The arguments of `ts.Sharded`."""

    block_parameters: PositiveInt = _SHARDED["block_parameters"]
    replicas: PositiveInt = _SHARDED["replicas"]


class TensorParallelSettings(Section):
    """The arguments of `ts.TensorParallel`."""

    size: PositiveInt = 2
    """The number of ranks over which each layer is split."""
    sharded: bool = False
    """Also shard the state over the data-parallel ranks, with the options of `sharded`."""


class PlanSettings(Section):
    """What `ts.plan_parallelism` is told about the machines."""

    memory_gb: Annotated[float, Field(gt=0, le=1e6)] | None = None
    """The memory of each rank, in GB. Unset: the memory of this machine's devices."""
    ranks_per_machine: PositiveInt | None = None
    """The number of ranks on each machine. Unset: taken from the launcher."""
    headroom: Annotated[float, Field(ge=0, lt=1)] | None = None
    """The share of memory that a plan leaves free. Unset: the planner's default."""


class CheckpointSettings(Section):
    """The arguments of `ts.Checkpoint`, and `use_best`."""

    every_steps: PositiveInt | None = _CHECKPOINT["every_steps"]
    every_epochs: PositiveInt | None = _CHECKPOINT["every_epochs"]
    every_minutes: PositiveFloat | None = int(_CHECKPOINT["every_minutes"])
    keep: PositiveInt | None = int(_CHECKPOINT["keep"])
    keep_every_steps: PositiveInt | None = _CHECKPOINT["keep_every_steps"]
    best: str | None = _CHECKPOINT["best"]
    best_mode: Literal["auto", "min", "max"] = _CHECKPOINT["best_mode"]
    keep_best: PositiveInt = int(_CHECKPOINT["keep_best"])
    trainable_only: bool = _CHECKPOINT["trainable_only"]
    save_on: Literal["main", "rank"] = _CHECKPOINT["save_on"]
    background: bool = _CHECKPOINT["background"]
    requeue: bool = _CHECKPOINT["requeue"]
    """Under SLURM, save and requeue the job when SIGUSR1 warns of its time limit."""
    use_best: bool = False
    """Score, predict and export with the best checkpoint instead of the last."""

    @model_validator(mode="after")
    def _best_is_named(self) -> Self:
        if self.use_best and self.best is None:
            raise ValueError("use_best needs checkpoint.best, the name of a validation score")
        return self


class EarlyStoppingSettings(Section):
    """The arguments of `ts.EarlyStopping`."""

    score: str = _EARLY_STOPPING["score"]
    patience: PositiveInt = _EARLY_STOPPING["patience"]
    mode: Literal["auto", "min", "max"] = _EARLY_STOPPING["mode"]
    min_delta: Annotated[float, Field(ge=0)] = _EARLY_STOPPING["min_delta"]


class TrackerSettings(Section):
    """The arguments that `ts.MLflowLog` and `ts.WandbLog` share."""

    name: str | None = None
    """The run's name in the tracker. Unset: the name of the run folder."""
    every_steps: PositiveInt = _TRACKER["every_steps"]


class MLflowSettings(TrackerSettings):
    """The arguments of `ts.MLflowLog`."""

    experiment: str = "truestep"
    tracking_uri: str | None = None


class WandbSettings(TrackerSettings):
    """The arguments of `ts.WandbLog`."""

    project: str = "truestep"


class TrainerSettings(Section):
    """The options of `ts.create_trainer` as plain values, which YAML can hold.

    The defaults are read from that function, and it checks how the options combine.
    """

    amp_level: Literal["O0", "O1", "O2", "O3", "auto"] = _TRAINER["amp_level"]
    """Mixed precision: O0 (fp32), O1 (by operation), O2 (all but norms), O3 (all), or auto."""
    amp_dtype: Literal["auto", "float16", "bfloat16"] = _TRAINER["amp_dtype"]
    """The half-precision type. auto is bfloat16 if the device supports it, else float16."""
    amp_casting: Literal["auto", "native", "rules"] = _TRAINER["amp_casting"]
    """How to cast: native (autocast), rules (in Python), or auto (native on CUDA)."""
    amp_white_list: list[str] | None = _TRAINER["amp_white_list"]
    """Modules and operations that are forced to half precision."""
    amp_black_list: list[str] | None = _TRAINER["amp_black_list"]
    """Modules and operations that are forced to fp32."""
    amp_cast_list: str | list[str] | None = _TRAINER["amp_cast_list"]
    """As in MindCV: the only modules in half precision at O1, or the modules in fp32 at O2."""
    keep_batchnorm_fp32: bool | None = _TRAINER["keep_batchnorm_fp32"]
    """Keep all normalisation layers in fp32. Unset: amp_level decides."""
    loss_scale_type: Literal["auto", "fixed", "dynamic"] = _TRAINER["loss_scale_type"]
    """The kind of loss scale: fixed, dynamic, or auto (dynamic under float16)."""
    loss_scale: float | LossScalePolicy | None = _TRAINER["loss_scale"]
    """The fixed or initial loss scale, or the arguments of `ts.DynamicLossScale`."""
    drop_overflow_update: bool = _TRAINER["drop_overflow_update"]
    """Skip a step whose loss or gradients are not finite. With false, it is an error."""
    clip_grad: bool | list[Clip] = _TRAINER["clip_grad"]
    """true clips the gradient norm. Or a list of value, norm and tensor_norm: `[{value: 0.1}]`."""
    clip_value: PositiveFloat | None = None
    """The largest gradient norm, for clip_grad=true. Unset: the trainer's default."""
    ema: bool = _TRAINER["ema"]
    """Keep an exponential moving average (EMA) of the weights, and score with it."""
    ema_decay: Probability = _TRAINER["ema_decay"]
    """The share of the moving average that each update keeps."""
    ema_ramp_updates: NonNegativeInt = _EMA["ramp_updates"]
    """The time constant, in updates, with which the decay rises to ema_decay. 0 is no ramp."""
    ema_start_updates: NonNegativeInt = _EMA["start_updates"]
    """The count of updates at which the ramp of the decay starts."""
    gradient_accumulation_steps: Size = _TRAINER["gradient_accumulation_steps"]
    """The number of batches in a step, on each rank."""
    samples_per_step: Size | None = _TRAINER["samples_per_step"]
    """The samples in a step over all ranks. It holds when the ranks or batch_size change."""
    split_on_oom: bool | Literal["auto"] = _TRAINER["split_on_oom"]
    """Retry a step that runs out of memory in smaller batches. auto: if the result is the same."""
    activation_checkpointing: bool | list[str] = _TRAINER["activation_checkpointing"]
    """Recompute activations in backward: true for the repeated blocks, or module paths."""
    max_consecutive_skips: PositiveInt = _TRAINER["max_consecutive_skips"]
    """The number of skipped steps in a row that stops the run with an error."""
    skip_spikes: Annotated[float, Field(gt=1)] | None = _TRAINER["skip_spikes"]
    """Skip a step whose gradient norm is over this many times the recent typical norm."""
    strategy: StrategyName = _TRAINER["strategy"]
    """How ranks share the work: auto, plan, data_parallel, local_sgd, sharded, tensor_parallel."""
    data_parallel: DataParallelSettings = DataParallelSettings()
    """The arguments of `ts.DataParallel`."""
    local_sgd: LocalSGDSettings = LocalSGDSettings()
    """The arguments of `ts.LocalSGD`."""
    sharded: ShardedSettings = ShardedSettings()
    """The arguments of `ts.Sharded`."""
    tensor_parallel: TensorParallelSettings = TensorParallelSettings()
    """The number of ranks that split each layer (size), and whether to shard too (sharded)."""
    plan: PlanSettings = PlanSettings()
    """What strategy=plan is told: memory_gb of each rank, ranks_per_machine and headroom."""
    device: str = _TRAINER["device"]
    """The device to compute on: auto, cpu, cuda or cuda:N."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The seed of the initial weights, the order of the samples and all other randomness."""
    deterministic: bool = _TRAINER["deterministic"]
    """Use only deterministic kernels, which exact resume needs on a GPU."""
    reproducible: bool = _TRAINER["reproducible"]
    """Give the same bits on any number of ranks. It needs samples_per_step."""
    reproducible_threads: Annotated[int, Field(gt=0, le=1024)] = _TRAINER["reproducible_threads"]
    """The CPU threads of each rank under reproducible."""
    fingerprint_every: NonNegativeInt | None = _TRAINER["fingerprint_every"]
    """Log and compare checksums every this many steps. Unset: 100 under reproducible, else 0."""
    compile: bool = _TRAINER["compile"]
    """Run the network, the loss and, on CUDA, the update through `torch.compile`."""
    channels_last: bool | Literal["auto"] = _TRAINER["channels_last"]
    """Use the channels-last memory format for images. auto does so where that is faster."""
    sink: bool = _TRAINER["sink"]
    """On a GPU, replay the step as a CUDA graph."""
    keep_freed_memory: bool = _TRAINER["keep_freed_memory"]
    """On a CPU, keep the memory that a step frees for the next step, which saves page faults."""
    timeout_seconds: Annotated[float, Field(gt=0, le=1e9)] = _TRAINER["timeout_seconds"]
    """How long a rank waits for the others before it fails. Warnings of a stuck job come sooner."""
    peak_tflops: PositiveFloat | None = _TRAINER["peak_tflops"]
    """The peak TFLOP/s of one device, for MFU. Unset: that of a well-known GPU, else no MFU."""
    local_buffers: list[str] | None = _TRAINER["local_buffers"]
    """The buffers, by path or glob, that may differ between ranks and are not synchronised."""
    keep_eval: list[str] | None = _TRAINER["keep_eval"]
    """The paths of the modules that stay in eval mode while the rest trains."""
    allow_changed_data: bool = _TRAINER["allow_changed_data"]
    """Resume even if the recipe splits its data in another way than before."""

    def trainer_options(self) -> dict[str, Any]:
        """Return these settings as keyword arguments for `ts.create_trainer`.

        Sections become the trainer's objects, such as `ts.EMA`. Keys that are None are left out.
        """
        names = TrainerSettings.model_fields.keys() - _STRATEGY_SECTIONS
        options = {name: getattr(self, name) for name in sorted(names)}
        average = [options.pop(f"ema_{key}") for key in ("decay", "ramp_updates", "start_updates")]
        if self.ema:
            options["ema"] = ts.EMA(*average)
        if isinstance(self.loss_scale, LossScalePolicy):
            options["loss_scale"] = ts.DynamicLossScale(**dict(self.loss_scale))
        if isinstance(self.clip_grad, list):
            kinds = {"value": ts.ClipValue, "norm": ts.ClipNorm, "tensor_norm": ts.ClipTensorNorm}
            clips = [kinds[kind](limit) for clip in self.clip_grad for kind, limit in clip.items()]
            options["clip_grad"] = clips or False
        options["strategy"] = self._strategy()
        return {name: value for name, value in options.items() if value is not None}

    def _strategy(self) -> Any:
        sharded = ts.Sharded(**dict(self.sharded))
        if self.strategy == "local_sgd":
            return ts.LocalSGD(**dict(self.local_sgd))
        if self.strategy == "sharded":
            return sharded
        if self.strategy == "tensor_parallel":
            split = self.tensor_parallel
            return ts.TensorParallel(split.size, data=sharded if split.sharded else None)
        if self.strategy == "plan":  # The runner substitutes the planned strategy when it trains.
            return "auto"
        if self.data_parallel != DataParallelSettings():
            return ts.DataParallel(**dict(self.data_parallel))
        return self.strategy


class Settings(TrainerSettings):
    """The keys that every recipe has, as a frozen pydantic model.

    Subclass it to give a recipe more keys or other defaults, and name the subclass in the recipe's
    `settings_class`. Put a docstring below each field: `--dry-run` shows it. Besides the fields
    here, it has a key for each option of `ts.create_trainer` that a plain value can express.
    """

    reads_hub: ClassVar[bool] = False
    """Whether `data` may be a data set's name on the Hugging Face Hub. See `hub_name`."""

    data: Path | None = None
    """The folder or file that holds the data. `--data` sets this key."""
    ignore_files: Globs = Field(default_factory=list)
    """Files or folders in the data that built-in recipes leave out, by path, name or glob."""
    epochs: Epochs = 10
    """The number of passes over the training data."""
    batch_size: Size = 64
    """The number of samples in a batch, on each rank."""
    lr: PositiveFloat = 1e-3
    """The peak learning rate."""
    workers: Workers = 0
    """The number of dataloader workers on each rank."""
    eval_every_steps: PositiveInt | None = None
    """The number of steps between validations. Unset: validate after each epoch."""
    checkpoint: CheckpointSettings = CheckpointSettings()
    """When to save and what to keep: the arguments of `ts.Checkpoint`, and use_best."""
    early_stopping: EarlyStoppingSettings | None = None
    """The arguments of `ts.EarlyStopping`. Setting any of them turns early stopping on."""
    tensorboard: bool = False
    """Also write a TensorBoard log, to RUN/tensorboard."""
    mlflow: MLflowSettings | None = None
    """The arguments of `ts.MLflowLog`. Setting any of them turns the MLflow log on."""
    wandb: WandbSettings | None = None
    """The arguments of `ts.WandbLog`. Setting any of them turns the Weights & Biases log on."""

    @property
    def hub_name(self) -> str | None:
        """The data set on the Hub that `data` names as OWNER/NAME, or None if `data` is a path.

        It is None unless the class sets `reads_hub`. An existing folder OWNER makes `data` a path.
        """
        return hub_name(self.data) if self.reads_hub and self.data else None

    def with_absolute_paths(self) -> Self:
        """Return the settings with absolute paths, which work from any current folder.

        It covers `data`, and a `pretrained` path that exists. Extend it for a subclass's paths.
        """
        paths = {"data": expand(self.data).resolve()} if self.data and not self.hub_name else {}
        base = getattr(self, "pretrained", None)
        if isinstance(base, Path) and expand(base).exists():
            paths["pretrained"] = expand(base).resolve()
        return self.model_copy(update=paths)

    def named_code(self) -> list[str]:
        """Return the values that name Python code, which a recipe with these settings imports."""
        return [value for key, value in self if key in CODE_KEYS and is_code(value)]

    def idle_keys(self) -> dict[str, str]:
        """Return the keys that have no effect, given the other settings.

        Each key maps to the setting that it needs, such as "ema=true". A user who sets such a key
        gets a warning. Extend this method for the keys that a subclass adds.
        """
        idle: dict[str, str] = {}
        if not self.ema:
            averaging = ("ema_decay", "ema_ramp_updates", "ema_start_updates")
            idle |= dict.fromkeys(averaging, "ema=true")
        if self.strategy != "local_sgd":
            idle["local_sgd"] = "strategy=local_sgd"
        is_split = self.strategy == "tensor_parallel"
        if self.strategy != "sharded" and not (is_split and self.tensor_parallel.sharded):
            idle["sharded"] = "tensor_parallel.sharded=true" if is_split else "strategy=sharded"
        if self.strategy != "plan":
            idle["plan"] = "strategy=plan"
        if not is_split:
            idle["tensor_parallel"] = "strategy=tensor_parallel"
        if self.strategy not in ("auto", "data_parallel"):
            idle["data_parallel"] = "strategy=data_parallel"
        return idle
