"""`Trainer`, the object through which users train, evaluate and save a network."""

import contextlib
import logging
import math
import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.checks import check_count, check_function
from truestep._support.stateful import Stateful
from truestep.checkpoint.finding import find_checkpoint
from truestep.checkpoint.frozen import FrozenWeights
from truestep.checkpoint.loading import load_on_every_rank
from truestep.checkpoint.storage.opening import open_storage
from truestep.devices.base import cpu_threads
from truestep.devices.peaks import known_tflops
from truestep.devices.randomness import GeneratorStates, Seeds, preserved
from truestep.errors import InputError
from truestep.model.objectives.base import describe
from truestep.model.objectives.figures import check_name
from truestep.optim.added import RestoredGroups
from truestep.optim.rates import RateSource, StepCount
from truestep.options import Options
from truestep.step.result import StepResult
from truestep.step.runner import StepRunner
from truestep.training.evaluation.evaluator import Evaluator
from truestep.training.explanation.examiner import explain_next_step
from truestep.training.explanation.findings import Explanation
from truestep.training.extent import Extent
from truestep.training.hooks import CallbackList, Hooks
from truestep.training.images import as_pixels
from truestep.training.loop import Limits, Loop
from truestep.training.loop_state import LoopState
from truestep.training.own_loop import GivenBatches, OwnLoop
from truestep.training.phases import CheckedPhase, set_schedules
from truestep.training.profiling.flops import FlopMeter
from truestep.training.profiling.recording import Recording
from truestep.training.progress import Progress
from truestep.training.run import Run
from truestep.training.settings import Settings
from truestep.training.sources import EvalSources, Sources, first_set
from truestep.training.state import TrainerState
from truestep.training.step_samples import StepSamples, named_samples
from truestep.training.watchdog.watchdog import Watchdog

logger = logging.getLogger("truestep")

DefaultBars = Callable[[bool | str, Sequence[Any]], Sequence[Any]]
"""Takes the `progress` and `callbacks` arguments of `train`, and returns the bars to add."""


class Trainer:
    """Trains and evaluates a network. Make one with `create_trainer`.

    Attributes:
        network: The network that was passed to `create_trainer`, not a copy or a wrapper.
        optimizers: The optimizers that were passed, as a list. With phases, in the phases' order.
        device: The device on which this rank computes.
        rank: The index of this process among all ranks, from 0.
        world_size: The number of ranks.
        data_rank: The index of this rank's share of the data. It equals `rank`, except under
            `TensorParallel`, where the ranks that split the same layers get the same share.
        data_ranks: The number of shares into which the data is divided.
        settings: A dict of the options as plain values, with each `"auto"` resolved that can be.
            Changing it has no effect.
        steps_per_epoch: The number of steps in an epoch of the current or last `train`, or `None`
            if that is unknown.
        total_steps: The step at which the current or last `train` ends, or `None` if that is
            unknown. Under `max_items`, training may end before that step.
        max_epochs: The `epochs` of the current or last `train`.
        max_items: The `max_items` of the current or last `train`.
        restored_from: The path or URL of the checkpoint that `restore` has loaded, or `None` if
            another state has been loaded since.
    """

    def __init__(
        self,
        runner: StepRunner,
        evaluator: Evaluator,
        phases: Sequence[CheckedPhase],
        stateful_parts: Sequence[Stateful],
        loop_state: LoopState,
        restored_groups: RestoredGroups,
        options: Options,
        settings: Settings,
        default_bars: DefaultBars,
    ) -> None:
        self._runner, self._evaluator, self._phases = runner, evaluator, phases
        self._options, self._settings, self._ranks = options, settings, runner.engine.ranks
        self._sources = Sources(options, runner.seed, self._ranks, runner.model.network)
        self._progress, self._callbacks = Progress(), CallbackList(self, self._ranks.size)
        self._loop_state = loop_state
        parts = [*stateful_parts, self._progress, self._sources.memory, self._callbacks]
        parts += [loop_state]
        resumable_seed = runner.seed if options.seed is None else None
        self._state = TrainerState(parts, settings, runner.engine, resumable_seed)
        self._restored_groups = restored_groups
        self._loop: Run | None = None
        self._count: StepCount | None = None
        self._given_batches = GivenBatches(self._ranks)
        self._watchdog = Watchdog(
            self._ranks, lambda: (runner.counters.steps, evaluator.steps_read)
        )
        self._default_bars, self._announces_resume = default_bars, False

        self.network: nn.Module = runner.model.network
        self.optimizers: list[Optimizer] = [each for phase in phases for each in phase.optimizers]
        self.device: torch.device = self._ranks.device.location
        self.rank, self.world_size = self._ranks.rank, self._ranks.size
        self.data_rank, self.data_ranks = self._ranks.data.rank, self._ranks.data.size
        self.settings = settings.plain()
        self.restored_from: Path | str | None = None
        self.steps_per_epoch: int | None = None
        self.total_steps: int | None = None
        self.max_epochs: int | None = None
        self.max_items: float | None = None

    @property
    def global_step(self) -> int:
        """The number of steps done, including skipped steps and those before a resume."""
        return self._runner.counters.steps

    @property
    def items_seen(self) -> float:
        """The number of items trained on, such as samples or tokens: the sum of `result.items`.

        It includes skipped steps, and those before a resume. Reading it waits for the device if a
        step's count was computed there.
        """
        return self._runner.counters.items

    @property
    def epoch(self) -> int:
        """The number of finished epochs, including those before a resume."""
        return self._progress.epoch

    @property
    def history(self) -> list[dict[str, Any]]:
        """A list with a summary of each finished epoch.

        A summary is a dict of `epoch` (from 1), `step` (the epoch's last), the mean `loss`, the
        number of `skipped` steps, `seconds`, and `data_seconds` (the time spent waiting for data).
        It also has `terms` if there are named losses or logged figures, and `eval` if there was an
        evaluation.
        """
        return list(self._progress.history)

    @property
    def scores(self) -> dict[str, Any] | None:
        """The scores of the last step's evaluation in `train` or `running`, or else `None`.

        A run that a limit has ended inside an epoch has its scores here, and not in `history`.
        """
        step, scores = self._progress.step_scores or (None, None)
        return scores if step == self.global_step else None

    @property
    def scores_are_provisional(self) -> bool:
        """Whether this evaluation runs only because a limit has ended `train`.

        Such scores don't count for a plateau schedule or for early stopping, and evict no best
        checkpoint. If the run goes on, they are dropped, and so is what they changed in a
        callback's `state_dict`. In `running`, scores are provisional if their step already had
        scores when the block began.
        """
        return self._loop is not None and self._loop.scores_are_provisional

    @property
    def callbacks(self) -> list[Any]:
        """The list of callbacks of the current or last `train`. It can be assigned."""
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
        eval_every_epochs: int = 1,
        callbacks: Sequence[Hooks["Trainer"]] = (),
        max_steps: int | None = None,
        max_items: float | None = None,
        progress: bool | str = "auto",
    ) -> list[dict[str, Any]]:
        """Train until `epochs`, `max_steps` or `max_items` is reached, whichever comes first.

        The limits count from the start of the run, so a resumed run is given the same values.

        Args:
            epochs: The total number of epochs, or `None` to stop only at another limit.
            data: A `DataLoader`, or any iterable of batches. An iterator serves for one epoch only.
            eval_data: Data to evaluate on after each epoch, and after the last step if a limit ends
                the run between evaluations. It may be a dict of named sets, and the scores are then
                a dict with the same names.
            eval_every_steps: Evaluate after every so many steps, instead of after each epoch.
            eval_every_epochs: Evaluate after every so many epochs.
            callbacks: The `Callback` objects to call, in order.
            max_steps: The total number of steps, skipped steps included.
            max_items: Ends training with the step in which `items_seen` reaches this number, such
                as a budget of tokens. It must be whole, and may be written as `1e9`.
            progress: `"auto"` adds a `ProgressBar` in a terminal or a notebook, and `True` adds it
                anywhere, unless `callbacks` has one. `False` adds none, and leaves out the notice
                that a run has resumed.

        Returns:
            `history`, the summary of each finished epoch.

        Raises:
            NonFiniteError: If too many steps in a row are skipped: see `max_consecutive_skips`.
        """
        limits = Limits(epochs, max_steps, eval_every_steps, max_items, eval_every_epochs)
        self._refuse_inside_a_run("train")
        follows_scores = any(step.rates.follows_scores for step in self._runner.steps)
        limits.check_data(data, eval_data, self.epoch, follows_scores=follows_scores)
        self._callbacks.replace(callbacks)
        self._show_progress(progress)
        source = self._sources.for_training("data", data)
        self._loop = loop = Loop(
            runner=self._runner,
            evaluator=self._evaluator,
            progress=self._progress,
            callbacks=self._callbacks,
            source=source,
            eval_sources=None if eval_data is None else self._eval_sources("eval_data", eval_data),
            limits=limits,
            restored_groups=self._restored_groups,
            keeps_freed_memory=self._options.keep_freed_memory,
        )
        try:
            with self._isolated(), self._watchdog.watching():
                self._ranks.require_same(
                    "call to train", vars(limits), "Give them the same limits."
                )
                self._measure_run(loop)
                loop.run()
                self._sources.memory.finish_with(source.ordered_by, source.identity)
        finally:
            self._loop = None
        return self.history

    @contextlib.contextmanager
    def running(
        self,
        callbacks: Sequence[Hooks["Trainer"]] = (),
        *,
        max_steps: int | None = None,
        max_items: float | None = None,
    ) -> Iterator["Trainer"]:
        """Return a context manager that gives a loop of your own the callbacks of `train`.

        Entering resumes, so the loop goes on from `global_step`. Each `step` inside runs the step's
        hooks, which log, save and act on signals, and each `eval` runs `on_eval_end`. Leaving ends
        the run. After a limit or `stop`, the next `step` leaves the block. There are no epochs.

        A checkpoint holds the global random generators and your `state` as they were when `step`
        returned, or at the last `eval` that is written below it. So advance a position in your data
        before the call that uses it, or derive it from `global_step`. The checkpoint also holds the
        effect of each `eval` up to the next `step`. If a resumed loop repeats such an `eval`, the
        scores are provisional, and so count once.

        Args:
            callbacks: The `Callback` objects to call, in order.
            max_steps: The total number of steps, as in `train`. A progress bar and
                `lr_schedule_interval="progress"` take the run's length from this or `max_items`.
            max_items: The total number of items, as in `train`.
        """
        if max_steps is not None or max_items is not None:
            max_items = Limits(None, max_steps, None, max_items).max_items
        self._refuse_inside_a_run("running")
        self._callbacks.replace(callbacks)
        self._announces_resume = True
        self.steps_per_epoch = self.max_epochs = None
        self.total_steps, self.max_items = max_steps, max_items
        self._loop = loop = OwnLoop(
            runner=self._runner,
            evaluator=self._evaluator,
            callbacks=self._callbacks,
            restored_groups=self._restored_groups,
            keeps_freed_memory=self._options.keep_freed_memory,
            progress=self._progress,
            state=self._loop_state,
            isolated=self._isolated,
            max_steps=max_steps,
            max_items=max_items,
        )
        try:
            with self._watchdog.watching(), loop.running():
                yield self
        finally:
            self._loop = None

    def step(self, *batches: Any) -> StepResult:
        """Run one training step, for a loop that you write yourself. Every rank must call it.

        To log, save and resume such a loop, put it inside `running`.

        Args:
            *batches: This rank's batches for the step. Their gradients are accumulated, and they
                are moved to the device for you. On several ranks, a rank may pass none.

        Returns:
            The step's loss, gradient norm and other figures.
        """
        if not batches and self.world_size == 1:
            raise InputError("step needs at least one batch.")
        self._refuse_inside_evaluating("step")
        self._restored_groups.keep()
        self._runner.average.begin_users_step()
        if own_loop := self._calling_loop():
            return own_loop.step(lambda: self._given_batches(batches), self.epoch)
        with self._isolated():
            weighed = self._runner.weigh(self._given_batches(batches))
            with self._runner.guard:
                return self._runner(weighed, self.epoch)

    def eval(
        self, data: Iterable[Any] | Mapping[str, Iterable[Any]], *, ema: bool | None = None
    ) -> dict[str, Any]:
        """Compute the loss and the metrics over `data`, in eval mode. Every rank must call it.

        Args:
            data: A `DataLoader` or any iterable of batches, or a dict of named sets.
            ema: Whether to evaluate the moving average of the weights. `None` does so if the
                trainer keeps one.

        Returns:
            A dict of scores over all ranks: `loss` (if the objective gives one in eval mode), each
            metric, and any named losses and logged figures. For named sets, a dict of such dicts.
        """
        own_loop = None if self._evaluator.weights.are_swapped_in else self._calling_loop()
        with self._isolated(), self._watchdog.watching():
            sources = self._eval_sources("data", data)
            if own_loop:
                own_loop.begin_eval()
            scores = self._evaluator.score_all(sources, ema)
        if own_loop:
            own_loop.report(scores, first_set(sources, scores))
        return scores

    def predict(self, *inputs: Any, ema: bool | None = None, **named_inputs: Any) -> Any:
        """Return the network's output for one batch of inputs, in eval mode and without gradients.

        The call draws from the global random generators, as a plain call of the network would.
        Inside `train` it draws the same numbers each time, so that generated samples from different
        epochs can be compared.

        Args:
            *inputs: The network's positional arguments. They are moved to the device for you.
            ema: Whether to use the moving average of the weights, as in `eval`.
            **named_inputs: The network's keyword arguments.
        """
        is_in_hook = self._loop and not self._calling_loop()
        with self._isolated() if is_in_hook else self._determinism():
            if is_in_hook:
                self._runner.seed.seeds("predict").apply(0, self._ranks.device)
            return self._evaluator.predict(inputs, named_inputs, ema)

    def predict_all(
        self,
        data: Iterable[Any],
        fn: Callable[[Any, Any], Any] | None = None,
        *,
        ema: bool | None = None,
    ) -> Any:
        """Return the outputs for all samples of `data`. Every rank must call it.

        Args:
            data: A `DataLoader`, or any iterable of batches.
            fn: A function `fn(network, batch)` whose results are collected, in place of the
                network's outputs.
            ema: Whether to use the moving average of the weights, as in `eval`.

        Returns:
            The outputs in the dataset's order, unshuffled, on the CPU of every rank. Tensors are
            concatenated and lists are chained. Anything else, such as a batch's loss, becomes
            `None`.
        """
        if fn is not None:
            check_function("fn", fn, "(network, batch)")
        source = self._sources.for_prediction(data)
        is_in_hook = self._loop and not self._calling_loop()
        drawn = self._runner.seed.value if is_in_hook else int(torch.randint(2**62, ()))
        with self._isolated(), self._watchdog.watching():
            shared = self._ranks.peers.share(drawn, 0)
            seeds = Seeds(shared, "predict", self._ranks.data.rank_in_seeds)
            return self._evaluator.predict_all(source, fn, ema, seeds)

    @contextlib.contextmanager
    def evaluating(self, ema: bool | None = None) -> Iterator[nn.Module]:
        """Return a context manager that yields the network as `eval` would run it.

        Inside the block the network is in eval mode, has the weights for evaluation, runs at the
        AMP level and computes no gradients. All of that is undone on exit, so use `full_state_dict`
        to keep the weights. Every rank must enter the block.

        Args:
            ema: Whether to use the moving average of the weights, as in `eval`.
        """
        runner = self._runner
        with (
            self._determinism(),
            self._evaluator.weights.swapped_in(ema),
            runner.engine.whole(),
            runner.model.called_by_user(),
        ):
            yield self.network

    def full_state_dict(self, *, ema: bool = False) -> dict[str, Any]:
        """Return a copy of the network's `state_dict` as ordinary CPU tensors, under any strategy.

        Every rank must call it. Rank 0 gets the weights, and the other ranks get an empty dict.

        Args:
            ema: Whether to return the moving average of the weights instead.
        """
        return self._evaluator.weights.whole_on_rank_0(ema=ema)

    def log(self, name: str, value: Tensor | float) -> None:
        """Send a number from a callback to the logs, the epoch's summary and the report.

        In `on_step_end` the number is added to the result's `terms`. In any other hook it is passed
        to each callback's `on_log`, and in `on_eval_end` it is also added to the scores. To log
        from the network or the loss, use `truestep.log`.

        Args:
            name: Any text other than `"loss"`.
            value: A number, or a tensor with one element.
        """
        check_name(name)
        if not hasattr(value, "__float__") or math.prod(getattr(value, "shape", ())) != 1:
            raise InputError(f"log({name!r}, ...) takes one number, got {describe(value)}.")
        self._active_loop("log").log(
            name, float(value.detach() if isinstance(value, Tensor) else value)
        )

    def log_image(self, name: str, image: Any) -> None:
        """Send an image from a callback to the logs and the report, through `on_image`.

        Args:
            name: Any text other than `"loss"`.
            image: A Pillow image, or a tensor or array of shape (H, W), (C, H, W) or (H, W, C) with
                1, 3 or 4 channels. A batch of such tensors becomes a grid. Values other than uint8
                are taken to run from 0 to 1, and a wider range is rescaled to fit.
        """
        check_name(name, "An image's")
        self._active_loop("log_image").callbacks.fire("on_image", name, as_pixels(image))

    def count_steps(self, epochs: int, data: Iterable[Any]) -> int:
        """Return the `global_step` at which `epochs` epochs of `data` end, as a schedule's length.

        Past steps count as they were taken, and future ones at the present number of samples a
        step. If a later resume finds earlier steps of another size, a schedule that was set after
        this call goes on from the same share of the data, and so still ends with the run.

        Args:
            epochs: The number of epochs.
            data: The training data. It must have a length.
        """
        source = self._sources.for_training("data", data)
        extent = Extent(source, self._progress, self._runner.counters, self._ranks)
        steps = extent.steps_until(check_count("epochs", epochs, least=0))
        if steps is None:
            raise InputError(
                "count_steps needs data with a length. Give the dataset or sampler a __len__, or "
                "build the schedule for max_steps."
            )
        if self._count is None or self._count.is_stale or self._count.epochs <= epochs:
            self._count = StepCount(epochs, steps, extent.steps_per_epoch() or 0)
        return steps

    def samples_of(self, step: int, data: Iterable[Any]) -> list[Any]:
        """Return the dataset indices of the samples that a step had or will have, over all ranks.

        No sample is loaded. If each rank has separate data, every rank must call it.

        Args:
            step: The step's number, from 1.
            data: The training data: a `DataLoader` over a map-style dataset. For a `Mixture`, each
                index is a pair of a source's name and an index into that source.
        """
        source = self._sources.for_training("data", data)
        keys = StepSamples(source, self._progress, self.global_step).keys(check_count("step", step))
        if source.spec.presharded_rank is None:
            return keys
        return [key for rank_keys in self._ranks.data.gather(keys) for key in rank_keys]

    def named_samples(self, step: int) -> list[tuple[Any, str | None]]:
        """Return the dataset index and the name (or `None`) of each sample of a step.

        This is for callbacks, and works only during a run. The list is empty for data without
        indices, under `running`, and if each rank has separate data.

        Args:
            step: The step's number, from 1.
        """
        source = self._active_loop("named_samples").source
        return named_samples(source, self._progress, self.global_step, check_count("step", step))

    def explain_next_step(self, data: Iterable[Any]) -> Explanation:
        """Find which samples and layers contribute most to the step that `train` would take next.

        This runs the step's forward and backward passes, then each sample alone, and changes no
        state. It works only in one process, and outside `train`.

        Args:
            data: The training data.

        Returns:
            An object with `samples` (each sample's `index`, `name`, `loss` and `grad_norm`, the
            likeliest cause first), `layers` (each layer's share of the squared gradient norm) and
            `not_finite` (where NaN or infinity first appears, or `None`).
        """
        self._refuse_inside_evaluating("explain_next_step")
        if self._loop is not None or self.world_size > 1:
            raise InputError("explain_next_step works in one process, and outside train.")
        source = self._sources.for_training("data", data)
        with self._isolated(), self._restored_groups.present():
            return explain_next_step(self._runner, source, self._progress)

    def set_lr_schedule(self, schedule: RateSource | None) -> None:
        """Replace the `lr_schedule` option, for example by a schedule built from `count_steps`.

        Args:
            schedule: Anything that `lr_schedule` accepts.
        """
        steps, counters = self._runner.steps, self._runner.counters
        counters.settle()
        updates = [counts.updates for counts in counters.of_phase.values()]
        rates = [step.rates for step in steps]
        kind = set_schedules(self._phases, rates, schedule, updates, self._count)
        for step in steps:
            step.reset()
        self.settings["lr_schedule"] = self._settings.values["lr_schedule"] = kind

    def stop(self) -> None:
        """End `train` or `running` after the current step, on all ranks. Any rank may call it."""
        if self._loop is not None:
            self._loop.stop = True

    def catch_signals(self) -> None:
        """Make SIGTERM, SIGUSR1 and a first Ctrl-C end the current run cleanly.

        After such a signal, all ranks stop at the next point at which the state can be saved, call
        `on_interrupt`, and exit with code 128 plus the signal's number. This is for callbacks, and
        works only inside `train` or `running`. `Checkpoint` calls it for you.
        """
        self._active_loop("catch_signals").signals.install()

    @property
    def clock(self) -> float:
        """Rank 0's `time.monotonic()` at the start of the last step, in seconds.

        It is the same on every rank, so callbacks can base a common decision on it. It is available
        only inside `train` or `running`.
        """
        return self._active_loop("clock").clock

    @property
    def caught_signal(self) -> int | None:
        """The number of the first signal that this rank has caught, or `None`.

        See `catch_signals`. It is available only inside `train` or `running`.
        """
        code = self._active_loop("caught_signal").signals.exit_code
        return code - 128 if code else None

    @property
    def own_loop(self) -> OwnLoop | None:
        """The active `running` block, or `None`. It tells a callback that saves when to do so.

        If `awaits_eval`, an evaluation may yet follow the current step. `call_when_scored(fn)`
        calls a function once none can follow, and `call_before_eval(fn)` calls it if one does. If
        `is_interrupted`, a signal will end the run as the loop next calls `step`.
        """
        return self._loop if isinstance(self._loop, OwnLoop) else None

    @property
    def peak_tflops(self) -> float | None:
        """The peak TFLOP/s of one device: the option `peak_tflops`, a known rate, or `None`."""
        return self._options.peak_tflops or known_tflops(self._ranks.device.name)

    def watch_flops(self) -> FlopMeter:
        """Return a meter whose `flops`, in `on_step_end`, are the step's over all ranks, or `None`.

        It counts the passes of the second step that it sees, and scales that count by the size of
        later batches. This is for callbacks, which call the meter's `close()` in `on_train_exit`.
        """
        return FlopMeter(self._active_loop("watch_flops").runner)

    def watch_parts(self, meter: FlopMeter) -> Recording:
        """Return the recording with which `Profile` times the parts of the run's steps.

        Args:
            meter: What `watch_flops` has returned.
        """
        return Recording(self._active_loop("watch_parts"), meter)

    def require_score(self, name: str, option: str = "score") -> None:
        """Raise `InputError` if no evaluation of the current `train` will have a score `name`.

        A callback calls this to report a misspelt name before training starts. Nothing is raised if
        an objective, a metric or a callback may add names that aren't known yet.

        Args:
            name: The score, as `"name"`, or `"set/name"` if there are named sets.
            option: What the error message calls the argument that the name came from.
        """
        loop = self._active_loop("require_score")
        if isinstance(loop, OwnLoop):
            loop.needs_scores = True
            return
        if (sources := loop.eval_sources) is None:
            raise InputError(f"{option}={name!r} needs eval_data.")
        if not self._callbacks.may_add_scores():
            self._evaluator.require_score(name, option, sources)

    def gather(self, value: Any) -> list[Any]:
        """Return a list of each rank's `value`, in rank order. Every rank must call it.

        Args:
            value: Any object that can be pickled.
        """
        return self._ranks.gather(value)

    def background_gather(self) -> contextlib.AbstractContextManager[Callable[[Any], list[Any]]]:
        """Return a context manager that yields a `gather` function for one background thread.

        That thread may call the function while training goes on. Every rank must enter and leave
        the block, on the training thread.
        """
        return self._ranks.separate_gather()

    def compare_ranks(self) -> None:
        """Raise `RankMismatchError` if the ranks differ in their weights, optimizer state or EMA.

        `Checkpoint` calls it before each save. Every rank must call it, and it does nothing if
        `fingerprint_every` is 0.
        """
        self._runner.fingerprints.compare_ranks()

    def ema_state_dict(self) -> dict[str, Tensor]:
        """Return a copy of the network's `state_dict`, with the moving average as its values."""
        return self._evaluator.weights.average_state_dict()

    def state_dict(self) -> dict[str, Any]:
        """Return all the state that affects a later step, from which a run can be resumed exactly.

        That includes the weights, the optimizers, the moving average, the loss scale, the schedule,
        the position in the data and the callbacks' states. As in PyTorch, the tensors are not
        copies.
        """
        self._refuse_inside_evaluating("state_dict")
        with self._restored_groups.present():
            return self._state.capture()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restore a saved state, so that training continues from it.

        An option that differs from the saved run's takes effect and is logged, or raises
        `CheckpointError` if the run can't continue with it.

        Args:
            state: What `state_dict` returned.
        """
        self._refuse_going_back("load_state_dict")
        with self._restored_groups.present():
            self._state.restore(state)
        self.restored_from = None
        self.settings["seed"] = self._runner.seed.value
        if self._count is not None:
            self._count.is_stale = True
        if isinstance(self._loop, Loop):
            self._measure_run(self._loop)
        if self._loop is not None:
            self._callbacks.load_pending_states()
            # Where the log shows notices, `Checkpoint` has said so there.
            if self._announces_resume and self.rank == 0 and not logger.isEnabledFor(logging.INFO):
                print(f"Resuming from step {self.global_step}.", file=sys.stderr, flush=True)

    def restore(
        self, path: str | os.PathLike[str], *, storage_options: Mapping[str, Any] | None = None
    ) -> None:
        """Load the whole state of a checkpoint, as a resume does. Every rank must call it.

        Nothing at `path` is changed. To train on from an earlier checkpoint and save the result,
        use `Checkpoint(new_folder, start_from=path)` instead. It can't be called in the middle of
        `train` or `running`.

        Args:
            path: The path or fsspec URL of a checkpoint, such as `Checkpoint.best_path`. From a
                folder of checkpoints or a run folder, the newest intact checkpoint is loaded.
            storage_options: Options for the URL's file system, such as its endpoint.
        """
        self._refuse_inside_evaluating("restore")
        self._refuse_going_back("restore")
        if not isinstance(path, str | os.PathLike):
            raise InputError(
                f"restore needs a checkpoint's path, got {path!r}. Checkpoint.best_path is None "
                "until a checkpoint has been ranked by the score that `best` names."
            )

        def load(state: dict[str, Any]) -> None:
            FrozenWeights(self.network, self.gather).put_back(state)
            self.load_state_dict(state)

        reader = find_checkpoint(open_storage(path, storage_options), storage_options, self)
        load_on_every_rank(reader, self, load)
        self.restored_from = reader.folder.location

    def _show_progress(self, progress: bool | str) -> None:
        """Add the default progress bar to the callbacks, if `progress` asks for one.

        It goes first, so that it is erased before other callbacks print.
        """
        if not isinstance(progress, bool) and progress != "auto":
            raise InputError(f"progress must be 'auto', True or False, got {progress!r}.")
        self._announces_resume = bool(progress)
        if progress:
            self._callbacks.callbacks[:0] = self._default_bars(progress, self.callbacks)
            self._callbacks.load_pending_states()

    def _measure_run(self, loop: Loop) -> None:
        """Set `max_epochs`, `max_items`, `steps_per_epoch` and `total_steps` for this `train`."""
        self.max_epochs, self.max_items = loop.limits.epochs, loop.limits.max_items
        self.steps_per_epoch = loop.extent.steps_per_epoch()
        self.total_steps = loop.extent.total_steps(self.max_epochs, loop.limits.max_steps)

    def _refuse_going_back(self, name: str) -> None:
        """Raise in the middle of a run, whose data, logs and checkpoints only go forward."""
        if self._loop is not None and self._loop.is_under_way:
            raise InputError(
                f"trainer.{name} can't be called in the middle of train or running. Call "
                f"trainer.stop() or leave the block, and {name} afterwards. To train on from a "
                "checkpoint, start again with Checkpoint(new_folder, start_from=path)."
            )

    def _active_loop(self, name: str) -> Run:
        if self._loop is None:
            raise InputError(
                f"trainer.{name} is for callbacks, and works only inside train or running."
            )
        return self._loop

    def _calling_loop(self) -> OwnLoop | None:
        """Return the active `running` block if the user's loop is executing, and otherwise None.

        So the result is None under `train`, and inside a callback's hook.
        """
        loop = self.own_loop
        return loop if loop and loop.is_in_users_loop else None

    def _refuse_inside_a_run(self, name: str) -> None:
        self._refuse_inside_evaluating(name)
        if self._loop is not None:
            raise InputError(f"trainer.{name} can't be called inside train or running.")

    def _refuse_inside_evaluating(self, name: str) -> None:
        if self._evaluator.weights.are_swapped_in:
            raise InputError(f"trainer.{name} can't be called inside trainer.evaluating().")

    def _eval_sources(self, option: str, data: Any) -> EvalSources:
        whole_steps = self._evaluator.couples_samples
        return self._sources.for_evaluation(option, data, whole_steps=whole_steps)

    def _determinism(self) -> contextlib.AbstractContextManager[Any]:
        """Return a context that applies the options `deterministic` and `reproducible_threads`."""
        options, contexts = self._options, contextlib.ExitStack()
        if options.deterministic:
            contexts.enter_context(self._ranks.device.deterministic())
        if options.reproducible:
            contexts.enter_context(cpu_threads(options.reproducible_threads))
        return contexts

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[GeneratorStates]:
        """Apply `deterministic`, and restore the caller's random generators on exit."""
        with preserved(self._ranks.device) as states, self._determinism():
            yield states
