"""Builds the components of a trainer from its options.

A phase is one objective with its optimizers. A GAN's step has two phases, and most have one.
"""

import dataclasses
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.selection import paths_in
from truestep._support.stateful import Nested, Stateful
from truestep.counting.counting import Counting
from truestep.devices import resolve_device
from truestep.devices.randomness import RunSeed, seed_of_script
from truestep.errors import InputError
from truestep.metrics import resolve_metrics
from truestep.model.memory_format import MemoryFormat
from truestep.model.modes import Modes
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.choice import counting_of
from truestep.model.objectives.custom import WholeStep
from truestep.model.recomputation import Recomputation, recomputed_modules
from truestep.model.saved_weights import SavedWeights
from truestep.optim.added import ParameterGroups, RestoredGroups
from truestep.optim.clipping import Clip, resolve_clips
from truestep.optim.compiled import CompiledUpdate
from truestep.optim.ema import MovingAverage, resolve_ema
from truestep.optim.masters import Masters
from truestep.optim.modes import OptimizerModes
from truestep.optim.rates import LearningRates
from truestep.optim.unset_state import require_known_start
from truestep.optim.update import Update, held_parameters
from truestep.options import Options
from truestep.parallel.agreement import require_same_setup
from truestep.parallel.choice import check_strategy, choose_strategy
from truestep.parallel.engine import Engine
from truestep.parallel.ranks import Ranks
from truestep.parallel.reproducible import ReproducibleEngine
from truestep.parallel.strategy_setup import StrategySetup
from truestep.precision.levels import Precision
from truestep.precision.loss_scale import DynamicLossScale, LossScale, resolve_loss_scale
from truestep.state.buffers import Buffers, buffers_at, select_buffers
from truestep.state.saved import SavedUserState, check_declared
from truestep.state.user_state import UserState
from truestep.step.counters import StepCounters
from truestep.step.guard import StepGuard
from truestep.step.half_check import HalfCheck
from truestep.step.names import NameAgreement
from truestep.step.passes import BatchPasses, Passes
from truestep.step.read_passes import ReadPasses
from truestep.step.runner import RunnablePhase, StepRunner
from truestep.step.spikes import SpikeFilter
from truestep.step.splitting import BatchSplit
from truestep.step.step import Step
from truestep.step.trials import Trials
from truestep.step.whole_step import ReproducibleWholeStepPasses, WholeStepPasses
from truestep.training.evaluation.evaluator import Evaluator
from truestep.training.evaluation.passes import EvaluationPasses
from truestep.training.evaluation.scores import Scores
from truestep.training.evaluation.weights import EvaluationWeights
from truestep.training.initial_weights import InitialWeights
from truestep.training.loop_state import LoopState
from truestep.training.phases import CheckedPhase, resolve_phases, set_schedules
from truestep.training.reproducibility import Platform, require_reproducible
from truestep.training.settings import Settings
from truestep.training.trainer import DefaultBars, Trainer

# Every other option is recorded in `trainer.settings`, and compared between ranks and on resume.
_NOT_IN_SETTINGS = {
    *("loss_scale_type", "clip_value", "ema_decay"),  # Part of the resolved scale, clips and EMA.
    *("loss_weight", "eval_step", "keep_eval", "init_weights", "state", "local_buffers"),
    *("timeout_seconds", "peak_tflops", "allow_changed_data", "keep_freed_memory"),
}


def assemble(
    network: nn.Module,
    loss: Any,
    optimizer: Any,
    metrics: Any,
    options: Options,
    default_bars: DefaultBars,
) -> Trainer:
    """Build a `Trainer`. The options are checked before the network is moved or changed."""
    _check_network(network)
    phases, loss_module = resolve_phases(network, loss, optimizer)
    optimizers = [each for phase in phases for each in phase.optimizers]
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
        casting=options.amp_casting,
    )
    scaling = resolve_loss_scale(
        options.loss_scale_type, options.loss_scale, options.drop_overflow_update, precision.dtype
    )
    clips = resolve_clips(options.clip_grad, options.clip_value)
    averaging = resolve_ema(options.ema, options.ema_decay)
    interval = options.lr_schedule_interval
    rates = [LearningRates(phase.optimizers, interval, device.location) for phase in phases]
    schedule_kind = set_schedules(phases, rates, options.lr_schedule, [0] * len(phases))
    countings, eval_countings = _countings(phases, options)
    roots = [network] if loss_module is None else [network, loss_module]
    modes = Modes(roots, options.keep_eval, _parameters_of(optimizers))
    recomputed = recomputed_modules(network, options.activation_checkpointing)
    declared = check_declared(options.state)
    local_buffers = select_buffers(options.local_buffers, paths_in(*roots))
    seed = RunSeed(seed_of_script() if options.seed is None else options.seed)
    initial_weights = InitialWeights(options.init_weights, network, device, seed)
    for each_optimizer in optimizers if device.location.type != "meta" else ():
        require_known_start(each_optimizer)
    strategy = check_strategy(options.strategy)
    if options.reproducible:
        require_reproducible(options, strategy, roots, optimizers)
    settings = Settings(
        {name: value for name, value in vars(options).items() if name not in _NOT_IN_SETTINGS}
        | precision.settings()
        | {"loss_scale": scaling, "clip_grad": clips, "ema": averaging, "device": device.type}
        | {"lr_schedule": schedule_kind, "lr_schedule_interval": interval.lower()}
        | {"strategy": strategy or "auto", "activation_checkpointing": len(recomputed)}
        | ({"phases": {p.name: p.every for p in phases}} if phases[0].name else {})
    )

    device.activate(deterministic=options.deterministic)
    ranks = Ranks(device, options.timeout_seconds, options.reproducible)
    if options.seed is None:  # A script may seed each rank differently.
        seed.value = ranks.share(seed.value, 0)
    settings.values["seed"] = seed.value
    require_same_setup(ranks, settings.plain(), network, optimizers)
    platform = [Platform(ranks)] if options.reproducible else []
    if ranks.size == 1 or options.reproducible:
        strategy = None
    elif strategy is None:
        copies = (averaging is not None) + sum(phase.objective.weight_copies for phase in phases)
        strategy = choose_strategy(ranks, network, optimizers, copies)
    setup = StrategySetup(strategy, ranks, network)
    shown = "reproducible" if options.reproducible else strategy or "one process"
    settings.values |= {"strategy": shown, "world_size": ranks.size}
    settings.values["tensor_parallel_size"] = setup.split_size

    memory_format = MemoryFormat(
        network, options.channels_last, device, precision.dtype, can_retry=not setup.is_partitioned
    )
    modes.logs = memory_format.logs = ranks.rank == 0
    memory_format.tunes_evaluation = not options.reproducible
    model = NetworkWithLoss(
        network, loss_module, precision, memory_format, compiled=options.compile
    )
    masters = Masters(optimizers, model)
    engine = setup.build_engine(model, masters, local_buffers)
    initial_weights.write()
    scores = Scores(scored, phases[0].objective, network, ranks)
    parameters_by_phase = [_parameters_of(phase.optimizers) for phase in phases]
    state = UserState(_roots_of_state(model, phases), declared, optimizers, logs=ranks.rank == 0)
    state.leave_to_optimizers(p for group in parameters_by_phase for p in group if p.requires_grad)
    elsewhere = [*model.modules(), *model.parameters(), *optimizers]
    saved_state = SavedUserState(state, local_buffers, elsewhere, device.location, ranks.size)
    if options.reproducible:
        engine = ReproducibleEngine(ranks, model, precision, state, saved_state)
    trials = Trials(engine, state, is_training=True)
    scores_outputs = scores.needs_outputs and options.eval_step is None
    for phase in phases:
        phase.objective.prepare(network, trials.uncast, scores_outputs=scores_outputs)
    average = MovingAverage(
        averaging, network, masters.of, device, parameters_by_phase, buffers_at(local_buffers)
    )
    guard = StepGuard(ranks)
    shared = _SharedParts(
        engine,
        precision,
        guard,
        state,
        Buffers(model, state, local_buffers),
        Recomputation(recomputed, state, device, model.runnable),
        masters,
        average,
        scaling,
        clips,
        options.skip_spikes,
    )
    runnable = [
        RunnablePhase(
            phase.name,
            _build_step(shared, index, phase, countings[index], rates[index]),
            phase.every,
        )
        for index, phase in enumerate(phases)
    ]
    counters = StepCounters(
        [phase.name for phase in phases],
        dynamic_scale=isinstance(scaling, DynamicLossScale),
        logs=ranks.rank == 0,
    )
    optimizer_modes = OptimizerModes(optimizers, masters, network)
    half_check = HalfCheck(engine, trials)
    runner = StepRunner(
        runnable, trials, half_check, counters, modes, optimizer_modes, seed, options
    )
    eval_split = BatchSplit("evaluation", network, ranks, options)
    evaluator = Evaluator(
        EvaluationWeights(runner),
        EvaluationPasses(engine, state, eval_split),
        Trials(engine, state, is_training=False),
        [(p.name, p.objective, each) for p, each in zip(phases, eval_countings, strict=True)],
        scores,
        options.eval_step,
    )

    # In the order in which they are restored.
    stateful_parts = [guard, counters, precision, memory_format, SavedWeights(model)]
    stateful_parts += [runner.freezing]
    restored_groups = RestoredGroups()
    for each in runnable:
        groups = ParameterGroups(each.step.update.optimizers, model, restored_groups)
        stateful_parts += _in_phase(each, [groups])
    stateful_parts += [masters]
    stateful_parts += [part for phase in runnable for part in _stateful_parts(phase, counters)]
    for each, sink in zip(runnable, runner.sinks, strict=False):
        stateful_parts += _in_phase(each, [sink])
    stateful_parts += [average, optimizer_modes, half_check, runner.split, eval_split]
    stateful_parts += [saved_state, *platform]
    loop_state = LoopState(saved_state, device)
    return Trainer(
        runner,
        evaluator,
        phases,
        stateful_parts,
        loop_state,
        restored_groups,
        options,
        settings,
        default_bars,
    )


@dataclasses.dataclass
class _SharedParts:
    """The components of which a trainer has only one, however many objectives (phases) it has."""

    engine: Engine
    precision: Precision
    guard: StepGuard
    state: UserState
    buffers: Buffers
    recomputation: Recomputation
    masters: Masters
    average: MovingAverage
    scaling: float | DynamicLossScale
    clips: list[Clip]
    spike_factor: float | None


def _build_step(
    shared: _SharedParts, index: int, phase: CheckedPhase, counting: Counting, rates: LearningRates
) -> Step:
    """Build the `Step` that runs the passes and the update of one objective (a phase).

    Each phase gets a separate loss scale and spike filter. `index` is its position in the step.
    """
    engine = shared.engine.for_another_phase() if index else shared.engine
    device = engine.ranks.device
    scale = LossScale(shared.scaling, device.location)
    # Where ranks differ, their weights are averaged between the optimizers and the EMA.
    compiles = engine.model.compiles and device.compiles_updates and not engine.ranks_differ
    kind = CompiledUpdate if compiles else Update
    update = kind(phase.optimizers, device, engine.sum_observations)
    has_names = phase.objective.has_own_terms or counting.reads or shared.buffers.has_large
    has_names |= engine.ranks.is_reproducible  # A new name must count in the step that has it.
    passes = _passes_for(phase, counting, engine.ranks)(
        objective=phase.objective,
        counting=counting,
        precision=shared.precision,
        engine=engine,
        state=shared.state,
        buffers=shared.buffers,
        scale=scale,
        update=update,
        names=NameAgreement(engine.ranks, expected=has_names),
    )
    return Step(
        model=engine.model,
        engine=engine,
        state=shared.state,
        buffers=shared.buffers,
        recomputation=shared.recomputation,
        passes=passes,
        scale=scale,
        spikes=SpikeFilter(shared.spike_factor, engine),
        clips=shared.clips,
        masters=shared.masters,
        update=update,
        rates=rates,
        average=shared.average,
        guard=shared.guard,
        phase=index,
    )


def _passes_for(phase: CheckedPhase, counting: Counting, ranks: Ranks) -> type[Passes]:
    if isinstance(phase.objective, WholeStep):
        return ReproducibleWholeStepPasses if ranks.is_reproducible else WholeStepPasses
    return ReadPasses if counting.reads else BatchPasses


def _stateful_parts(phase: RunnablePhase, counters: StepCounters) -> list[Stateful]:
    """Return the components that a checkpoint saves separately for each objective (phase)."""
    step = phase.step
    parts = [step.update, step.rates, step.scale, step.spikes]
    parts += [step.passes, step.passes.objective.state, step]
    return _in_phase(phase, [counters.of_phase[phase.name], *parts] if phase.name else parts)


def _in_phase(phase: RunnablePhase, parts: list[Stateful]) -> list[Stateful]:
    """Wrap components so that they save under "phases/NAME/", apart from other objectives' state.

    With a single, unnamed objective they are returned unchanged.
    """
    return [Nested(f"phases/{phase.name}", part) for part in parts] if phase.name else parts


def _countings(
    phases: list[CheckedPhase], options: Options
) -> tuple[list[Counting], list[Counting]]:
    """Return the counters of a batch's items, such as tokens, for training and for evaluation.

    Each list has one `Counting` for each objective (phase). Evaluation has separate ones because
    its batches may be of another kind. `loss_weight` goes to the objectives that declare no count.
    """
    weighted_phases = [phase for phase in phases if phase.objective.count == "auto"] or phases
    training, evaluation = [], []
    for phase in phases:
        loss_weight, said = options.loss_weight if phase in weighted_phases else None, set[str]()
        training.append(counting_of(phase.objective, loss_weight, said))
        evaluation.append(counting_of(phase.objective, loss_weight, said))
    return training, evaluation


def _roots_of_state(model: NetworkWithLoss, phases: list[CheckedPhase]) -> list[tuple[str, Any]]:
    """Return the network, the loss module and the objectives' functions, each with a name.

    The trainer searches these for attributes that training changes, to save and restore them.
    """
    functions = [function for phase in phases for function in phase.objective.functions]
    return [
        ("network", model.network),
        ("loss", model.loss),
        *(("objective", f) for f in functions),
    ]


def _parameters_of(optimizers: list[Optimizer]) -> set[Tensor]:
    return {parameter for each in optimizers for parameter in held_parameters(each)}


def _check_network(network: Any) -> None:
    if not isinstance(network, nn.Module):
        raise TypeError(f"network must be a torch.nn.Module, got {network!r}.")
    if isinstance(network, nn.parallel.DistributedDataParallel | nn.DataParallel):
        raise InputError(
            f"network is wrapped in {type(network).__name__}. Pass the network itself: under "
            "torchrun the trainer distributes it."
        )
    if any(map(nn.parameter.is_lazy, network.parameters())):
        raise InputError("network has lazy layers without a size yet. Call it on one batch first.")
