"""`create_trainer`, the one call that makes a trainer."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.selection import Entries
from truestep.model.objectives.custom import Objective, WholeStep
from truestep.model.recomputation import Recomputed
from truestep.optim.clipping import Clip
from truestep.optim.ema import EMA
from truestep.optim.rates import RateSource
from truestep.options import Options
from truestep.parallel.choice import Strategy
from truestep.precision.loss_scale import DynamicLossScale
from truestep.training.assembly import assemble
from truestep.training.phases import Phase
from truestep.training.trainer import Trainer


def create_trainer(
    network: nn.Module,
    loss: Callable[..., Any] | Objective | WholeStep | Mapping[str, Phase] | None,
    optimizer: Optimizer | Sequence[Optimizer] | None,
    metrics: Iterable[str] | Mapping[str, Any] | None = None,
    *,
    amp_level: str = Options.amp_level,
    amp_dtype: str | torch.dtype = Options.amp_dtype,
    amp_casting: str = Options.amp_casting,
    amp_white_list: Entries = Options.amp_white_list,
    amp_black_list: Entries = Options.amp_black_list,
    amp_cast_list: Entries = Options.amp_cast_list,
    keep_batchnorm_fp32: bool | None = Options.keep_batchnorm_fp32,
    loss_scale_type: str = Options.loss_scale_type,
    loss_scale: float | DynamicLossScale | None = Options.loss_scale,
    drop_overflow_update: bool = Options.drop_overflow_update,
    clip_grad: bool | Sequence[Clip] = Options.clip_grad,
    clip_value: float = Options.clip_value,
    ema: bool | EMA = Options.ema,
    ema_decay: float = Options.ema_decay,
    gradient_accumulation_steps: int = Options.gradient_accumulation_steps,
    lr_schedule: RateSource | None = Options.lr_schedule,
    lr_schedule_interval: str = Options.lr_schedule_interval,
    loss_weight: Callable[[Any], Tensor | float] | None = Options.loss_weight,
    max_consecutive_skips: int = Options.max_consecutive_skips,
    skip_spikes: float | None = Options.skip_spikes,
    data_is_sharded: bool = Options.data_is_sharded,
    strategy: str | Strategy = Options.strategy,
    device: str | torch.device = Options.device,
    seed: int | None = Options.seed,
    deterministic: bool = Options.deterministic,
    compile: bool = Options.compile,
    channels_last: bool | str = Options.channels_last,
    sink: bool = Options.sink,
    timeout_seconds: float = Options.timeout_seconds,
    keep_eval: Entries = Options.keep_eval,
    eval_step: Callable[[Any, Any], tuple[Any, Any]] | None = Options.eval_step,
    samples_per_step: int | None = Options.samples_per_step,
    split_on_oom: bool | str = Options.split_on_oom,
    activation_checkpointing: Recomputed = Options.activation_checkpointing,
    init_weights: str | os.PathLike[str] | Callable[[Any], Any] | None = Options.init_weights,
    state: Mapping[str, Any] | None = Options.state,
    local_buffers: str | Iterable[str] | None = Options.local_buffers,
) -> Trainer:
    """A trainer whose one step does all that the options ask for, in any combination.

    Args:
        network: Any module. It stays yours, and is moved to the device.
        loss: `loss(output, target)`, or None for a network that returns its own loss. For any
            other job an `Objective`, a `WholeStep`, or a dict of name to `Phase`.
        optimizer: Any optimizer over the network's parameters, or several over disjoint ones.
            None with phases, which have their own.
        metrics: Names, or a dict of name to a function of (output, target) that gives one value
            for each sample, or to an object with `update`, `compute` and `reset`.
        amp_level: "O0" is fp32. "O1" chooses by operation, as autocast does. "O2" is half but for
            norms and the loss, "O3" half but for the loss. "auto" is the fastest safe choice.
        amp_dtype: "float16", "bfloat16", or "auto": bfloat16 where the device has it.
        amp_casting: "native" is autocast, with casts at modules' edges. "rules" casts each
            operation in Python, alike on every device. "auto" is native on CUDA.
        amp_white_list, amp_black_list: Module classes, paths, globs and operation names that are
            forced to half, or to fp32.
        amp_cast_list, keep_batchnorm_fp32: As in MindCV and MindSpore.
        loss_scale_type: "fixed", "dynamic", or "auto": dynamic under float16.
        loss_scale: The fixed or first scale, or a `DynamicLossScale`.
        drop_overflow_update: False makes a step that is not finite an error, not a skip.
        clip_grad, clip_value: True clips the global norm to `clip_value`. Or a sequence of
            `ClipValue`, `ClipNorm` and `ClipTensorNorm`, applied in order.
        ema, ema_decay: Whether to keep an average of the weights, or an `EMA`.
        gradient_accumulation_steps: Batches in a step, on each rank.
        lr_schedule: The first group's rate: a sequence, a function of the update number, or a
            scheduler of PyTorch's or timm's. Other groups keep their ratios to it. Or a list of
            schedulers, one for each optimizer.
        lr_schedule_interval: "update", or "epoch" for a schedule that counts epochs.
        loss_weight: `f(batch)`: how many items the batch's mean loss covers. Unset, that is
            read from the loss.
        max_consecutive_skips: After this many skips in a row that could not lower the scale,
            training ends with a `NonFiniteError`.
        skip_spikes: Skip a step whose gradient norm is over this many times the recent typical
            one. A lasting rise is accepted after three skips.
        data_is_sharded: Whether each rank's data is already its own share.
        strategy: "auto", `DataParallel(...)`, `LocalSGD(period)`, `Sharded()` or
            `TensorParallel(size)`.
        device: "auto" is this rank's CUDA GPU if there is one, and otherwise the CPU. Any other
            accelerator that PyTorch reports is accepted by name.
        seed: Fixes the order of samples, and all randomness during training. Unset, it is the
            checkpoint's, or else the number that was given to `torch.manual_seed`, or else 0.
        deterministic: Use only deterministic kernels, which exact resume needs on a GPU.
        compile: Run the network and the loss through `torch.compile`.
        channels_last: Whether images go in channels-last. "auto" does so where it pays.
        sink: On a GPU, capture the step as a CUDA graph and replay it.
        timeout_seconds: How long a rank waits for the others before the job ends.
        keep_eval: The modules, or their classes or paths, that stay in eval mode in training.
            Unset, those that are in eval mode inside a training network.
        eval_step: `f(network, batch)`: the `(output, target)` that the metrics get.
        samples_per_step: The samples of a step over all ranks, whatever their number and the
            loader's batch size. Accumulation follows from it.
        split_on_oom: In one process, run a step that runs out of memory again in smaller batches.
            "auto" does so only where the step stays the same, and True also under BatchNorm.
        activation_checkpointing: The modules to run again in the backward pass, in place of keeping
            their activations: True for the network's repeated blocks, or classes and paths.
        init_weights: For a network on the `meta` device: a path that `load_weights` reads, or a
            function that initialises a module. No rank then holds the whole network.
        state: By name, what training changes beside that which is found in the network and the
            loss. It is saved, resumed and undone with the step. None leaves a found name out.
        local_buffers: The buffers, by path or glob, that each rank keeps for itself.

    Raises:
        ValueError, TypeError: For a bad option, or two that contradict each other.
    """
    options = Options(
        amp_level=amp_level,
        amp_dtype=amp_dtype,
        amp_casting=amp_casting,
        amp_white_list=amp_white_list,
        amp_black_list=amp_black_list,
        amp_cast_list=amp_cast_list,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
        loss_scale_type=loss_scale_type,
        loss_scale=loss_scale,
        drop_overflow_update=drop_overflow_update,
        clip_grad=clip_grad,
        clip_value=clip_value,
        ema=ema,
        ema_decay=ema_decay,
        gradient_accumulation_steps=gradient_accumulation_steps,
        lr_schedule=lr_schedule,
        lr_schedule_interval=lr_schedule_interval,
        loss_weight=loss_weight,
        max_consecutive_skips=max_consecutive_skips,
        skip_spikes=skip_spikes,
        data_is_sharded=data_is_sharded,
        strategy=strategy,
        device=device,
        seed=seed,
        deterministic=deterministic,
        compile=compile,
        channels_last=channels_last,
        sink=sink,
        timeout_seconds=timeout_seconds,
        keep_eval=keep_eval,
        eval_step=eval_step,
        samples_per_step=samples_per_step,
        split_on_oom=split_on_oom,
        activation_checkpointing=activation_checkpointing,
        init_weights=init_weights,
        state=state,
        local_buffers=local_buffers,
    )
    return assemble(network, loss, optimizer, metrics, options)
