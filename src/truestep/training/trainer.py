"""The trainer: what users call."""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.checks import check_count, check_function
from truestep._support.stateful import Stateful
from truestep._support.tensors import to_device
from truestep.data.delivery import deliver
from truestep.data.source import BatchSource, StepBatches
from truestep.devices.randomness import Seeds, preserved
from truestep.errors import InputError
from truestep.model.objectives.base import describe
from truestep.model.objectives.figures import check_name
from truestep.optim.rates import RateSource
from truestep.options import Options
from truestep.parallel.agreement import require_same_among_peers
from truestep.step.result import StepResult
from truestep.step.runner import StepRunner
from truestep.training.evaluation.evaluator import Evaluator
from truestep.training.explanation.examiner import Examiner
from truestep.training.explanation.findings import Explanation
from truestep.training.hooks import CallbackList, Hooks
from truestep.training.images import as_pixels
from truestep.training.loop import Limits, Loop
from truestep.training.phases import CheckedPhase, set_schedules
from truestep.training.progress import Progress
from truestep.training.settings import Settings
from truestep.training.sources import EvalSources, Sources, count_steps, total_steps
from truestep.training.state import TrainerState
from truestep.training.step_samples import StepSamples


class Trainer:
    """Trains and evaluates a network. `create_trainer` makes one.

    Attributes:
        network: The user's own network.
        optimizers: The user's own optimizers, as a list.
        device: Where this rank computes.
        rank, world_size: This process's number, and how many there are.
        data_rank, data_ranks: The same of the shares of the data, where ranks that split layers
            between them count as one.
        settings: The resolved options, as plain values. Changing them has no effect.
        steps_per_epoch, total_steps: Of the current or last `train`, or None where unknown.
    """

    def __init__(
        self,
        runner: StepRunner,
        evaluator: Evaluator,
        phases: Sequence[CheckedPhase],
        stateful_parts: Sequence[Stateful],
        options: Options,
        settings: Settings,
    ) -> None:
        self._runner, self._evaluator, self._phases = runner, evaluator, phases
        self._options, self._settings, self._ranks = options, settings, runner.engine.ranks
        self._sources = Sources(options, runner.seed, self._ranks, runner.model.network)
        self._progress, self._callbacks = Progress(), CallbackList(self, self._ranks.size)
        parts = [*stateful_parts, self._progress, self._sources.memory, self._callbacks]
        open_seed = runner.seed if options.seed is None else None
        self._state = TrainerState(parts, settings, runner.engine, open_seed)
        self._loop: Loop | None = None
        self._has_own_steps = False

        self.network: nn.Module = runner.model.network
        self.optimizers: list[Optimizer] = [each for phase in phases for each in phase.optimizers]
        self.device: torch.device = self._ranks.device.location
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self.data_rank, self.data_ranks = self._ranks.data.rank, self._ranks.data.size
        self.settings = settings.plain()
        self.steps_per_epoch: int | None = None
        self.total_steps: int | None = None

    @property
    def global_step(self) -> int:
        """How many steps are done, skipped ones and those before a resume included."""
        return self._runner.counters.steps

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._progress.epoch

    @property
    def history(self) -> list[dict[str, Any]]:
        """A summary of each finished epoch."""
        return list(self._progress.history)

    @property
    def callbacks(self) -> list[Any]:
        """Those of the current or last `train`."""
        return self._callbacks.callbacks

    @callbacks.setter
    def callbacks(self, callbacks: list[Any]) -> None:
        self._callbacks.replace(callbacks)

    def train(
        self,
        epochs: int | None,
        data: Iterable[Any],
        *,
        eval_data: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        eval_every_steps: int | None = None,
        callbacks: Sequence[Hooks["Trainer"]] = (),
        max_steps: int | None = None,
    ) -> list[dict[str, Any]]:
        """Train until `epochs` or `max_steps` in all are done, and return `history`.

        `eval_data` is evaluated after each epoch, or else every `eval_every_steps` steps. For a
        dict of named sets, the scores are a dict with the same names.
        """
        limits = Limits(epochs, max_steps, eval_every_steps)
        self._require_own_weights("train")
        follows_scores = any(step.rates.follows_scores for step in self._runner.steps)
        if eval_data is None and (eval_every_steps or follows_scores):
            needs = "eval_every_steps" if eval_every_steps else "A ReduceLROnPlateau schedule"
            raise InputError(f"{needs} needs eval_data.")
        if isinstance(data, Iterator) and (epochs or 1) > self.epoch + 1:
            raise InputError(
                f"data is an iterator, which can be read only once, but epochs={epochs}. Pass a "
                "DataLoader, a list, or an object whose __iter__ starts afresh."
            )
        self._callbacks.replace(callbacks)
        source = self._sources.for_training("data", data)
        self._loop = Loop(
            runner=self._runner,
            evaluator=self._evaluator,
            progress=self._progress,
            callbacks=self._callbacks,
            source=source,
            eval_sources=None if eval_data is None else self._eval_sources("eval_data", eval_data),
            limits=limits,
        )
        try:
            with self._running(), self._ranks.sharing_failures():
                self._ranks.require_same(
                    "call to train", vars(limits), "Give them the same limits."
                )
                self.steps_per_epoch = count_steps(source, 1, self._ranks)
                self.total_steps = total_steps(source, epochs, max_steps, self._ranks)
                self._loop.run()
                self._sources.memory.finish_with(source.ordered_by)
        finally:
            self._loop = None
        return self.history

    def step(self, *batches: Any) -> StepResult:
        """One step on this rank's batches, for a loop of your own. Every rank must call it."""
        if not batches and self.world_size == 1:
            raise InputError("step needs at least one batch.")
        self._require_own_weights("step")
        with self._running():
            data = StepBatches(list(batches), {}, last=False)
            if not self._has_own_steps:
                require_same_among_peers(self._ranks, data)
                self._has_own_steps = True
            if not self._ranks.device.is_host:
                data.batches = to_device(data.batches, self.device)
            weighed = self._runner.weigh(data)
            with self._runner.guard:
                return self._runner(weighed, self.epoch)

    def eval(
        self, data: Iterable[Any] | Mapping[str, Iterable[Any]], *, ema: bool | None = None
    ) -> dict[str, Any]:
        """Loss and metrics. With EMA on, of the average unless `ema=False`."""
        with self._running():
            return self._evaluator.score_all(self._eval_sources("data", data), ema)

    def predict(self, *inputs: Any, ema: bool | None = None, **named_inputs: Any) -> Any:
        """The network's output in eval mode, with the same weights as `eval`.

        It draws from your generators, as a plain call would. Inside `train` it draws the same
        numbers each time, so that samples from different epochs can be compared.
        """
        with self._running() if self._loop else self._flags():
            if self._loop:
                self._runner.seed.seeds("predict").apply(0, self._ranks.device)
            return self._evaluator.predict(inputs, named_inputs, ema)

    def predict_all(
        self,
        data: Iterable[Any],
        fn: Callable[[Any, Any], Any] | None = None,
        *,
        ema: bool | None = None,
    ) -> Any:
        """The outputs of the network, or of `fn(network, batch)`, for all samples of `data`.

        They come in the data's order, unshuffled, on the CPU of every rank. Tensors are
        concatenated and lists chained. Anything else, such as a batch's loss, becomes None.
        """
        if fn is not None:
            check_function("fn", fn, "(network, batch)")
        source = self._sources.for_prediction(data)
        drawn = self._runner.seed.value if self._loop else int(torch.randint(2**62, ()))
        with self._running():
            seeds = Seeds(self._ranks.peers.share(drawn, 0), "predict", self.data_rank)
            return self._evaluator.predict_all(source, fn, ema, seeds)

    @contextlib.contextmanager
    def evaluating(self, ema: bool | None = None) -> Iterator[nn.Module]:
        """Inside, the network is as `eval` sees it: its mode, its weights and its precision.

        Gradients are off, and all is put back afterwards. Every rank must enter it.
        """
        runner = self._runner
        with (
            self._flags(),
            self._evaluator.weights.lent(ema),
            runner.engine.whole(),
            runner.model.called_by_user(),
        ):
            yield self.network

    def full_state_dict(self, *, ema: bool = False) -> dict[str, Any]:
        """A copy of the network's weights, or of their average, as ordinary CPU tensors.

        Every rank must call it. Rank 0 gets the weights, and the others an empty dict.
        """
        return self._evaluator.weights.whole_on_rank_0(ema=ema)

    def log(self, name: str, value: Tensor | float) -> None:
        """From a callback: report a figure to the logs, the epoch's summary and the report.

        In `on_step_end` it joins the result's terms, and in `on_eval_end` the scores.
        """
        check_name(name)
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise InputError(f"log({name!r}, ...) takes one number, got {describe(value)}.")
        self._active_loop("log").log(
            name, float(value.detach() if isinstance(value, Tensor) else value)
        )

    def log_image(self, name: str, image: Any) -> None:
        """From a callback: send a picture to the logs and the report.

        It is a tensor or an array, (H, W), (C, H, W) or (H, W, C), a batch of them for a grid, or
        a Pillow image. Floats are on a scale of 0 to 1, or else stretched to fit it.
        """
        check_name(name, "A picture's")
        self._active_loop("log_image").callbacks.fire("on_image", name, as_pixels(image))

    def count_steps(self, epochs: int, data: Iterable[Any]) -> int:
        """How many steps that many epochs have, for building a schedule."""
        source = self._sources.for_training("data", data)
        steps = count_steps(source, check_count("epochs", epochs, least=0), self._ranks)
        if steps is None:
            raise InputError(
                "count_steps needs data with a length. Give the dataset or sampler a __len__, or "
                "build the schedule for max_steps."
            )
        return steps

    def samples_of(self, step: int, data: Iterable[Any]) -> list[Any]:
        """The indices in `data.dataset` that a step had or will have, over all ranks.

        Steps count from 1, and no sample is loaded. Where each rank has data of its own, every
        rank must call it.
        """
        source = self._sources.for_training("data", data)
        keys = self._step_samples(source).keys(check_count("step", step))
        if source.spec.own_share_of is None:
            return keys
        return [key for own in self._ranks.data.gather(keys) for key in own]

    def named_samples(self, step: int) -> list[tuple[Any, str | None]]:
        """For a callback: the index and the name of each sample of a step of this `train`.

        It is empty for data without indices, and where each rank has data of its own.
        """
        return self._named_samples(self._active_loop("named_samples").source, step)

    def explain_next_step(self, data: Iterable[Any]) -> Explanation:
        """Which samples and layers are behind the step that `train` would take next on `data`.

        It runs that step's passes and then each sample alone, and changes nothing.
        """
        self._require_own_weights("explain_next_step")
        if self._loop is not None or self.world_size > 1:
            raise InputError("explain_next_step works in one process, and outside train.")
        source, progress = self._sources.for_training("data", data), self._progress
        epoch, cursor = (
            (self.epoch + 1, {}) if progress.exhausted else (self.epoch, progress.cursor)
        )
        with self._running(), contextlib.closing(source):
            with contextlib.closing(deliver(source, epoch, cursor)) as steps:
                step = next(steps)
            if not step.batches:
                raise InputError(f"data gives no further step in epoch {epoch + 1}.")
            named = self._named_samples(source, self.global_step + 1)
            return Examiner(self._runner, source, step).explain(epoch, named)

    def set_lr_schedule(self, schedule: RateSource | None) -> None:
        """Replace `lr_schedule`, say with one that was built from `count_steps`."""
        steps, counters = self._runner.steps, self._runner.counters
        counters.settle()
        updates = [counts.updates for counts in counters.of_phase.values()]
        kind = set_schedules(self._phases, [step.rates for step in steps], schedule, updates)
        for step in steps:
            step.reset()
        self.settings["lr_schedule"] = self._settings.values["lr_schedule"] = kind

    def stop(self) -> None:
        """End training after this step, on all ranks."""
        if self._loop is not None:
            self._loop.stop = True

    def catch_signals(self) -> None:
        """For a callback: have SIGTERM, SIGUSR1 and a first Ctrl-C end this `train` in order.

        All ranks then stop at the next point at which the state can be saved, call
        `on_interrupt`, and exit with 128 plus the signal's number.
        """
        self._active_loop("catch_signals").signals.install()

    @property
    def clock(self) -> float:
        """Inside `train`: monotonic seconds as the last step began, the same on every rank."""
        return self._active_loop("clock").clock

    @property
    def caught_signal(self) -> int | None:
        """Inside `train`: the number of the first signal that this rank has caught, if any."""
        code = self._active_loop("caught_signal").signals.exit_code
        return code - 128 if code else None

    def require_score(self, name: str, option: str = "score") -> None:
        """For a callback: refuse a score, "name" or "set/name", that no evaluation will have.

        It raises nothing where an objective, a metric or a callback may bring names of its own.
        The error calls the name `option`.
        """
        sources = self._active_loop("require_score").eval_sources
        if sources is None:
            raise InputError(f"{option}={name!r} needs eval_data.")
        if not self._callbacks.may_add_scores():
            self._evaluator.require_score(name, option, sources)

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, in order. Every rank must call it."""
        return self._ranks.gather(value)

    def background_gather(self) -> contextlib.AbstractContextManager[Callable[[Any], list[Any]]]:
        """Gives a function like `gather` that one other thread may call while training goes on.

        Every rank must enter and leave it, on the training thread.
        """
        return self._ranks.separate_gather()

    def ema_state_dict(self) -> dict[str, Tensor]:
        """A copy of the average, under the network's own keys."""
        runner = self._runner
        if not runner.average.is_on:
            raise InputError("There is no average: the trainer was made with ema=False.")
        weights = runner.engine.agreed(self.network.state_dict() | runner.average.state_dict())
        return {
            k: v.clone(memory_format=torch.contiguous_format) if isinstance(v, Tensor) else v
            for k, v in weights.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """All that affects a later step. As in PyTorch, its tensors are the live ones."""
        self._require_own_weights("state_dict")
        return self._state.capture()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. A setting that has changed is applied and logged, or refused."""
        self._state.restore(state)
        self.settings["seed"] = self._runner.seed.value
        if self._loop is not None:
            self._callbacks.hand_out_states()

    def _active_loop(self, name: str) -> Loop:
        if self._loop is None:
            raise InputError(f"trainer.{name} is for callbacks, and works only inside train.")
        return self._loop

    def _step_samples(self, source: BatchSource) -> StepSamples:
        return StepSamples(source, self._progress, self.global_step)

    def _named_samples(self, source: BatchSource, step: int) -> list[tuple[Any, str | None]]:
        check_count("step", step)
        with contextlib.suppress(InputError):
            if source.spec.own_share_of is None:
                return self._step_samples(source).named(step)
        return []

    def _require_own_weights(self, name: str) -> None:
        if self._evaluator.weights.are_lent:
            raise InputError(f"trainer.{name} can't be called inside trainer.evaluating().")

    def _eval_sources(self, option: str, data: Any) -> EvalSources:
        whole_steps = self._evaluator.couples_samples
        return self._sources.for_evaluation(option, data, whole_steps=whole_steps)

    def _flags(self) -> contextlib.AbstractContextManager[Any]:
        device = self._ranks.device
        return device.deterministic() if self._options.deterministic else contextlib.nullcontext()

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Leave the caller's generators and flags as they were."""
        with preserved(self._ranks.device), self._flags():
            yield
