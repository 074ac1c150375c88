"""`create_trainer`: from options to the parts of a step."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.checks import check_count, check_flag, check_number
from truestep.errors import InputError
from truestep.metrics import resolve_metrics
from truestep.model.buffers import Buffers
from truestep.model.memory_format import Layout, channels_last_pays
from truestep.model.network import Forward
from truestep.model.objective import Objective
from truestep.optim.clipping import DEFAULT_CLIP_VALUE, Clip, resolve_clips
from truestep.optim.ema import DEFAULT_DECAY, EMA, Average, resolve_ema
from truestep.optim.masters import Masters
from truestep.optim.rates import Rates, Schedule
from truestep.optim.update import Update, resolve_optimizers
from truestep.parallel.agreement import require_same_setup
from truestep.parallel.choice import Strategy, build_engine, check_strategy, choose_strategy
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded
from truestep.precision.levels import Precision
from truestep.precision.lists import Entries
from truestep.precision.loss_scale import DynamicLossScale, LossScale, resolve_loss_scale
from truestep.step.runner import Stepper
from truestep.step.sink import with_sink
from truestep.step.step import Step
from truestep.training.trainer import Trainer


def create_trainer(
    network: nn.Module,
    loss: Callable[..., Tensor] | None,
    optimizer: Optimizer | Sequence[Optimizer],
    metrics: Iterable[str] | Mapping[str, Any] | None = None,
    *,
    amp_level: str = "O0",
    amp_dtype: str | torch.dtype = "auto",
    amp_white_list: Entries = None,
    amp_black_list: Entries = None,
    amp_cast_list: Entries = None,
    keep_batchnorm_fp32: bool | None = None,
    loss_scale_type: str = "auto",
    loss_scale: float | DynamicLossScale | None = None,
    drop_overflow_update: bool = True,
    clip_grad: bool | Sequence[Clip] = False,
    clip_value: float = DEFAULT_CLIP_VALUE,
    ema: bool | EMA = False,
    ema_decay: float = DEFAULT_DECAY,
    gradient_accumulation_steps: int = 1,
    lr_schedule: Schedule | None = None,
    lr_schedule_interval: str = "update",
    loss_weight: Callable[[Any], Tensor | float] | None = None,
    max_consecutive_skips: int = 25,
    data_is_sharded: bool = False,
    strategy: str | Strategy = "auto",
    device: str | torch.device = "auto",
    seed: int = 0,
    deterministic: bool = False,
    compile: bool = False,
    channels_last: bool | str = "auto",
    sink: bool = False,
    timeout_seconds: float = 600,
) -> Trainer:
    """A trainer whose one step does all that the options ask for, in any combination.

    Args:
        network: Any module. It stays yours, and is moved to the device.
        loss: `loss(output, target)`, or None for a network that returns its own loss.
        optimizer: Any optimizer over the network's parameters, or several over disjoint ones.
        metrics: Names, or a dict of name to a function of (output, target) that gives one value
            for each sample, or to an object with `update`, `compute` and `reset`.
        amp_level: "O0" is fp32. "O1" chooses by operation, as autocast does. "O2" is half but for
            norms and the loss, "O3" half but for the loss. "auto" is the fastest safe choice.
        amp_dtype: "float16", "bfloat16", or "auto": bfloat16 where the device has it.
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
            PyTorch scheduler. Other groups keep their ratios to it.
        lr_schedule_interval: "update", or "epoch" for a schedule that counts epochs.
        loss_weight: `f(batch)`: how many items the batch's mean loss covers.
        max_consecutive_skips: After this many skips in a row that could not lower the scale,
            training ends with a `NonFiniteError`.
        data_is_sharded: Whether each rank's data is already its own share.
        strategy: "auto", `DataParallel(...)`, `LocalSGD(period)` or `Sharded()`.
        device: "auto" is this rank's GPU if there is one.
        seed: Fixes the order of samples, and all randomness during training.
        deterministic: Use only deterministic kernels, which exact resume needs on a GPU.
        compile: Run the network through `torch.compile`.
        channels_last: Whether images go in channels-last. "auto" does so where it pays.
        sink: On a GPU, capture the step as a CUDA graph and replay it.
        timeout_seconds: How long a rank waits for the others before the job ends.

    Raises:
        ValueError, TypeError: For a bad option, or two that contradict each other.
    """
    _check_modules(network, loss, loss_weight)
    if isinstance(loss, nn.Module) and loss is not network:
        optimizers = resolve_optimizers(optimizer, [network, loss])
    else:
        optimizers = resolve_optimizers(optimizer, [network])
    scored = resolve_metrics(metrics, loss)
    device = resolve_device(device)
    precision = Precision(
        network,
        device,
        level=amp_level,
        dtype=amp_dtype,
        white_list=amp_white_list,
        black_list=amp_black_list,
        cast_list=amp_cast_list,
        keep_batchnorm_fp32=keep_batchnorm_fp32,
    )
    scale = resolve_loss_scale(loss_scale_type, loss_scale, drop_overflow_update, precision.dtype)
    clips = resolve_clips(clip_grad, clip_value)
    averaging = resolve_ema(ema, ema_decay)
    rates = Rates(optimizers, lr_schedule, lr_schedule_interval, device)
    objective = Objective(network, loss, loss_weight)
    chosen = check_strategy(strategy)
    if channels_last != "auto" and not isinstance(channels_last, bool):
        raise InputError(f"channels_last must be True, False or 'auto', got {channels_last!r}.")
    settings = precision.settings() | {
        "loss_scale": scale if isinstance(scale, float) else repr(scale),
        "drop_overflow_update": check_flag("drop_overflow_update", drop_overflow_update),
        "clip_grad": [repr(clip) for clip in clips],
        "ema": averaging and repr(averaging),
        "gradient_accumulation_steps": check_count(
            "gradient_accumulation_steps", gradient_accumulation_steps
        ),
        "lr_schedule": rates.kind,
        "lr_schedule_interval": lr_schedule_interval.lower(),
        "max_consecutive_skips": check_count("max_consecutive_skips", max_consecutive_skips),
        "data_is_sharded": check_flag("data_is_sharded", data_is_sharded),
        "device": device.type,
        "seed": check_count("seed", seed, least=0),
        "deterministic": check_flag("deterministic", deterministic),
        "compile": check_flag("compile", compile),
        "channels_last": channels_last,
        "sink": check_flag("sink", sink),
    }
    if deterministic:
        # cuBLAS reads this once, when it is first used.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")

    if device.type == "cuda":
        torch.cuda.set_device(device)
    ranks = Ranks(device, check_number("timeout_seconds", timeout_seconds, above=0))
    require_same_setup(ranks, settings | {"strategy": repr(chosen or "auto")}, network, optimizers)
    if ranks.size > 1:
        chosen = chosen or choose_strategy(ranks, network, optimizers, averaging is not None)
    settings |= {
        "strategy": repr(chosen) if ranks.size > 1 else "one process",
        "world_size": ranks.size,
    }

    if channels_last == "auto":
        # A sharded pass that fails half-way can't be run again in the other layout.
        sharded = ranks.size > 1 and isinstance(chosen, Sharded)
        channels_last = not sharded and channels_last_pays(network, device, precision.dtype)
    forward = Forward(
        network, objective, precision, Layout(network, bool(channels_last)), compiled=compile
    )
    masters = Masters(optimizers)
    engine = build_engine(chosen, ranks, forward, masters)
    step = Step(
        forward=forward,
        engine=engine,
        buffers=Buffers(forward),
        scale=LossScale(scale, device),
        clips=clips,
        masters=masters,
        update=Update(optimizers, engine.sum_observations),
        rates=rates,
        average=Average(averaging, network, masters.of, device) if averaging else None,
    )
    doctor_options = {
        "amp_level": precision.level,
        "amp_dtype": amp_dtype,
        "amp_white_list": amp_white_list,
        "amp_black_list": amp_black_list,
        "amp_cast_list": amp_cast_list,
        "keep_batchnorm_fp32": keep_batchnorm_fp32,
    }
    stepper = Stepper(step, with_sink(step) if sink else step, settings, doctor_options)
    return Trainer(stepper, scored, settings)


def _check_modules(network: Any, loss: Any, loss_weight: Any) -> None:
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module, got {network!r}.")
    if isinstance(network, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(
            f"network is wrapped in {type(network).__name__}. Pass the network itself: under "
            "torchrun the trainer distributes it."
        )
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise InputError("network has lazy layers without a size yet. Call it on one batch first.")
    if isinstance(loss, type) or not (loss is None or callable(loss)):
        raise TypeError(
            f"loss must be a function or module of (output, target), or None, got {loss!r}."
        )
    if not (loss_weight is None or callable(loss_weight)):
        raise TypeError(f"loss_weight must be a function of the batch, got {loss_weight!r}.")


def resolve_device(device: Any) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    problem = f"device must be 'auto', 'cpu', 'cuda' or 'cuda:N', got {device!r}."
    try:
        resolved = torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(problem) from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise InputError(problem)
    index = int(os.environ.get("LOCAL_RANK", "0")) if resolved.index is None else resolved.index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"device={device!r} needs GPU number {index}, and PyTorch finds "
            f"{torch.cuda.device_count()}. Start fewer ranks, or pass device='cpu'."
        )
    return torch.device("cuda", index)
