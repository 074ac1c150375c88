"""From options to the parts of a trainer. Every check comes before the network is touched."""

from typing import Any

from torch import nn

from truestep.devices import resolve_device
from truestep.errors import InputError
from truestep.metrics import resolve_metrics
from truestep.model.buffers import Buffers
from truestep.model.memory_format import MemoryFormat
from truestep.model.modes import Modes
from truestep.model.network import NetworkWithLoss, SavedWeights
from truestep.model.objective import Objective
from truestep.optim.clipping import resolve_clips
from truestep.optim.ema import MovingAverage, resolve_ema
from truestep.optim.masters import Masters
from truestep.optim.rates import LearningRates
from truestep.optim.update import Update, resolve_optimizers
from truestep.options import Options
from truestep.parallel.agreement import require_same_setup
from truestep.parallel.choice import build_engine, check_strategy, choose_strategy
from truestep.parallel.ranks import Ranks
from truestep.parallel.sharded import Sharded
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import LossScale, resolve_loss_scale
from truestep.step.counters import StepCounters
from truestep.step.runner import StepRunner
from truestep.step.step import Step
from truestep.training.evaluation import Evaluator
from truestep.training.settings import Settings
from truestep.training.trainer import Trainer

_SETTINGS_AS_GIVEN = (
    *("drop_overflow_update", "gradient_accumulation_steps", "max_consecutive_skips"),
    *("data_is_sharded", "seed", "deterministic", "compile", "channels_last", "sink"),
)


def assemble(
    network: nn.Module, loss: Any, optimizer: Any, metrics: Any, options: Options
) -> Trainer:
    _check_modules(network, loss)
    owners = [network, loss] if isinstance(loss, nn.Module) else [network]
    optimizers = resolve_optimizers(optimizer, owners)
    scored = resolve_metrics(metrics, loss)
    device = resolve_device(options.device)
    precision = Precision(
        network,
        device,
        level=options.amp_level,
        dtype=options.amp_dtype,
        white_list=options.amp_white_list,
        black_list=options.amp_black_list,
        cast_list=options.amp_cast_list,
        keep_batchnorm_fp32=options.keep_batchnorm_fp32,
    )
    scaling = resolve_loss_scale(
        options.loss_scale_type, options.loss_scale, options.drop_overflow_update, precision.dtype
    )
    clips = resolve_clips(options.clip_grad, options.clip_value)
    averaging = resolve_ema(options.ema, options.ema_decay)
    rates = LearningRates(
        optimizers, options.lr_schedule, options.lr_schedule_interval, device.location
    )
    objective = Objective(network, loss, options.loss_weight)
    strategy = check_strategy(options.strategy)
    settings = Settings(
        precision.settings()
        | {name: getattr(options, name) for name in _SETTINGS_AS_GIVEN}
        | {"loss_scale": scaling, "clip_grad": clips, "ema": averaging, "device": device.type}
        | {"lr_schedule": rates.kind, "lr_schedule_interval": options.lr_schedule_interval.lower()}
        | {"strategy": strategy or "auto"}
    )

    device.activate(deterministic=options.deterministic)
    ranks = Ranks(device, options.timeout_seconds)
    require_same_setup(ranks, settings.plain(), network, optimizers)
    if ranks.size == 1:
        strategy = None
    elif strategy is None:
        strategy = choose_strategy(ranks, network, optimizers, averaging is not None)
    settings.values |= {"strategy": strategy or "one process", "world_size": ranks.size}

    memory_format = MemoryFormat(
        network,
        options.channels_last,
        device,
        precision.dtype,
        can_retry=not isinstance(strategy, Sharded),
    )
    model = NetworkWithLoss(
        network, objective, precision.forward, memory_format, compiled=options.compile
    )
    masters = Masters(optimizers, model)
    engine = build_engine(strategy, ranks, model, masters)
    step = Step(
        model=model,
        precision=precision,
        engine=engine,
        buffers=Buffers(model),
        scale=LossScale(scaling, device.location),
        clips=clips,
        masters=masters,
        update=Update(optimizers, device, engine.sum_observations),
        rates=rates,
        average=MovingAverage(averaging, network, masters.of, device),
    )
    counters = StepCounters(dynamic_scale=step.scale.policy is not None, logs=ranks.rank == 0)
    modes = Modes(model)
    # In the order in which they are restored.
    stateful_parts = [
        *(memory_format, SavedWeights(model), masters, step.update, step.average),
        *(rates, step.scale, counters, step),
    ]
    runner, evaluator = StepRunner(step, counters, options), Evaluator(step, modes, scored)
    return Trainer(runner, evaluator, modes, stateful_parts, options, settings)


def _check_modules(network: Any, loss: Any) -> None:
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
