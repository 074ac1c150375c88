"""The options of `create_trainer`, each with its type and its one default."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support.checks import check_count, check_flag, check_function, check_number
from truestep._support.selection import Entries
from truestep.errors import InputError
from truestep.model.recomputation import Recomputed
from truestep.optim.clipping import DEFAULT_CLIP_VALUE, Clip
from truestep.optim.ema import EMA
from truestep.optim.rates import RateSource
from truestep.parallel.choice import Strategy
from truestep.parallel.joining import TIMEOUT_SECONDS
from truestep.precision.loss_scale import DynamicLossScale


@dataclasses.dataclass(frozen=True, kw_only=True)
class Options:
    """The options as the user gave them. `create_trainer` says what each means.

    Plain values are checked here. The others are checked by the parts that they configure.
    """

    amp_level: str = "O0"
    amp_dtype: str | torch.dtype = "auto"
    amp_casting: str = "auto"
    amp_white_list: Entries = None
    amp_black_list: Entries = None
    amp_cast_list: Entries = None
    keep_batchnorm_fp32: bool | None = None
    loss_scale_type: str = "auto"
    loss_scale: float | DynamicLossScale | None = None
    drop_overflow_update: bool = True
    clip_grad: bool | Sequence[Clip] = False
    clip_value: float = DEFAULT_CLIP_VALUE
    ema: bool | EMA = False
    ema_decay: float = EMA.decay
    gradient_accumulation_steps: int = 1
    lr_schedule: RateSource | None = None
    lr_schedule_interval: str = "update"
    loss_weight: Callable[[Any], Tensor | float] | None = None
    max_consecutive_skips: int = 25
    skip_spikes: float | None = None
    data_is_sharded: bool = False
    strategy: str | Strategy = "auto"
    device: str | torch.device = "auto"
    seed: int | None = None
    deterministic: bool = False
    compile: bool = False
    channels_last: bool | str = "auto"
    sink: bool = False
    timeout_seconds: float = TIMEOUT_SECONDS
    keep_eval: Entries = None
    eval_step: Callable[[Any, Any], tuple[Any, Any]] | None = None
    samples_per_step: int | None = None
    split_on_oom: bool | str = "auto"
    activation_checkpointing: Recomputed = False
    init_weights: str | os.PathLike[str] | Callable[[Any], Any] | None = None
    state: Mapping[str, Any] | None = None
    local_buffers: str | Iterable[str] | None = None

    def __post_init__(self) -> None:
        flags = ("drop_overflow_update", "data_is_sharded", "deterministic", "compile", "sink")
        for name in flags:
            check_flag(name, getattr(self, name))
        counts = {"gradient_accumulation_steps": 1, "max_consecutive_skips": 1}
        counts |= {} if self.seed is None else {"seed": 0}
        counts |= {} if self.samples_per_step is None else {"samples_per_step": 1}
        for name, least in counts.items():
            # As a Python int: a NumPy one would hash to other seeds.
            object.__setattr__(self, name, check_count(name, getattr(self, name), least))
        if self.samples_per_step and self.gradient_accumulation_steps > 1:
            raise InputError(
                "samples_per_step contradicts gradient_accumulation_steps, which follows from it. "
                "Leave one of them out."
            )
        check_number("timeout_seconds", self.timeout_seconds, above=0)
        if self.skip_spikes is not None:
            check_number("skip_spikes", self.skip_spikes, above=1)
        for name in ("channels_last", "split_on_oom"):
            if (value := getattr(self, name)) != "auto" and not isinstance(value, bool):
                raise InputError(f"{name} must be True, False or 'auto', got {value!r}.")
        if self.loss_weight is not None:
            check_function("loss_weight", self.loss_weight, "the batch")
        if self.eval_step is not None:
            check_function("eval_step", self.eval_step, "(network, batch)")
