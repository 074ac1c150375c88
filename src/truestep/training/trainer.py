"""The trainer: what users call."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.checks import check_count
from truestep._support.tensors import to_device
from truestep.data.delivery import open_feed, weighed_window
from truestep.data.source import Deal, Feed, Window
from truestep.devices.randomness import Seeds, preserved
from truestep.errors import InputError
from truestep.optim.rates import Rates, Schedule
from truestep.step.result import StepResult
from truestep.step.runner import Stepper
from truestep.training.evaluation import Evaluator, enter_training_mode
from truestep.training.hooks import Callback
from truestep.training.loop import Loop
from truestep.training.state import State


class Trainer:
    """Trains and evaluates a network. `create_trainer` makes one.

    Attributes:
        network: The user's own network.
        optimizers: The user's own optimizers, as a list.
        device: Where this rank computes.
        rank, world_size: This process's number, and how many there are.
        settings: The resolved options, as plain values.
        callbacks: Those of the current or last `train`.
        steps_per_epoch, total_steps: Of the current or last `train`, or None where unknown.
    """

    def __init__(self, stepper: Stepper, metrics: dict[str, Any], settings: dict[str, Any]) -> None:
        self._stepper, self._step, self._ranks = stepper, stepper.step, stepper.step.engine.ranks
        self._evaluator = Evaluator(self._step, metrics)
        self._state = State(self._step, stepper.ledger, settings)
        self._callback_states: dict[str, Any] = {}
        self._loop: Loop | None = None
        self._has_stepped = False
        self.network: nn.Module = self._step.forward.network
        self.optimizers: list[Optimizer] = self._step.update.optimizers
        self.device, self.rank, self.world_size = (
            self._ranks.device,
            self._ranks.rank,
            self._ranks.size,
        )
        self.settings = settings
        self.callbacks: list[Callback] = []
        self.steps_per_epoch: int | None = None
        self.total_steps: int | None = None

    @property
    def global_step(self) -> int:
        """How many steps are done, skipped ones and those before a resume included."""
        return self._stepper.ledger.steps

    @property
    def epoch(self) -> int:
        """How many epochs are finished."""
        return self._state.progress.epoch

    @property
    def history(self) -> list[dict[str, Any]]:
        """A summary of each finished epoch."""
        return list(self._state.progress.history)

    def train(
        self,
        epochs: int | None,
        data: Iterable[Any],
        *,
        eval_data: Iterable[Any] | Mapping[str, Iterable[Any]] | None = None,
        eval_every_steps: int | None = None,
        callbacks: Sequence[Callback] = (),
        max_steps: int | None = None,
    ) -> list[dict[str, Any]]:
        """Train until `epochs` or `max_steps` in all are done, and return `history`.

        `eval_data` is evaluated after each epoch, or else every `eval_every_steps` steps. For a
        dict of named sets, the scores are a dict with the same names.
        """
        limits = {"epochs": epochs, "max_steps": max_steps, "eval_every_steps": eval_every_steps}
        for name, value in limits.items():
            if value is not None:
                check_count(name, value, least=1 if name == "eval_every_steps" else 0)
        if epochs is None and max_steps is None:
            raise InputError("epochs and max_steps are both None. Give at least one.")
        if eval_data is None and (eval_every_steps or self._step.rates.follows_scores):
            needs = "eval_every_steps" if eval_every_steps else "A ReduceLROnPlateau schedule"
            raise InputError(f"{needs} needs eval_data.")
        if isinstance(data, Iterator) and (epochs or 1) > self.epoch + 1:
            raise InputError(
                f"data is an iterator, which can be read only once, but epochs={epochs}. Pass a "
                "DataLoader, a list, or an object whose __iter__ starts afresh."
            )
        self._adopt(callbacks)
        feed = self._feed("data", data, training=True)
        self._loop = Loop(
            self,
            feed,
            None if eval_data is None else self._eval_feeds("eval_data", eval_data),
            **limits,
        )
        try:
            with self._running(), self._ranks.sharing_failures():
                self._ranks.require_same("call to train", limits, "Give them the same limits.")
                self._loop.run()
        finally:
            self._loop = None
        return self.history

    def step(self, *batches: Any) -> StepResult:
        """One step on this rank's batches, for a loop of your own. Every rank must call it."""
        if not batches and self.world_size == 1:
            raise InputError("step needs at least one batch.")
        with self._running():
            self._enter_training_mode(again=False)
            window = weighed_window(
                Window(list(batches), {}, False), self._step.forward.objective.weigh
            )
            if self.device.type != "cpu":
                window.batches = [to_device(batch, self.device) for batch in batches]
            return self._stepper(window, self._stepper.roll_call(window), self.epoch)

    def eval(
        self, data: Iterable[Any] | Mapping[str, Iterable[Any]], *, ema: bool | None = None
    ) -> dict[str, Any]:
        """Loss and metrics. With EMA on, of the average unless `ema=False`."""
        with self._running():
            return self._evaluator.score_all(self._eval_feeds("data", data), ema)

    def predict(self, *inputs: Any, ema: bool | None = None, **named_inputs: Any) -> Any:
        """The network's output in eval mode, with the same weights as `eval`."""
        with self._running(), self._evaluator.evaluating(ema):
            Seeds(self.settings["seed"], "predict").apply(0, self.device)
            return self._evaluator.predict(inputs, named_inputs)

    def count_steps(self, epochs: int, data: Iterable[Any]) -> int:
        """How many steps that many epochs have, for building a schedule."""
        feed = self._feed("data", data, training=True)
        steps = self._count_steps(feed, check_count("epochs", epochs, least=0))
        if steps is None:
            raise InputError(
                "count_steps needs data with a length. Give the dataset or sampler a __len__, or "
                "build the schedule for max_steps."
            )
        return steps

    def set_lr_schedule(self, schedule: Schedule | None) -> None:
        """Replace `lr_schedule`, say with one that was built from `count_steps`."""
        interval = self.settings["lr_schedule_interval"]
        self._step.rates = Rates(self.optimizers, schedule, interval, self.device)
        self._stepper.ledger.settle()
        self._step.rates.move_to(self._stepper.ledger.updates)
        self._step.reset()
        self._state.watch_schedule()
        self.settings["lr_schedule"] = self._step.rates.kind

    def stop(self) -> None:
        """End training after this step, on all ranks."""
        if self._loop is not None:
            self._loop.stop = True

    def gather(self, value: Any) -> list[Any]:
        """Each rank's `value`, in order. Every rank must call it."""
        return self._ranks.gather(value)

    def ema_state_dict(self) -> dict[str, Tensor]:
        """A copy of the average, under the network's own keys."""
        if self._step.average is None:
            raise InputError("There is no average: the trainer was made with ema=False.")
        weights = self._step.engine.agreed(
            self.network.state_dict() | self._step.average.state_dict()
        )
        return {
            k: v.clone(memory_format=torch.contiguous_format) if isinstance(v, Tensor) else v
            for k, v in weights.items()
        }

    def state_dict(self) -> dict[str, Any]:
        """All that affects a later step. As in PyTorch, its tensors are the live ones."""
        states = {name: callback.state_dict() for name, callback in self._stateful_callbacks()}
        return self._state.capture() | {"callbacks": self._callback_states | states}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. A setting that has changed is applied and logged, or refused."""
        self._state.restore(state)
        self._callback_states = dict(state["callbacks"])
        if self._loop is not None:
            self._restore_callbacks()

    def _adopt(self, callbacks: Sequence[Callback]) -> None:
        if not isinstance(callbacks, Iterable) or not all(
            isinstance(c, Callback) for c in callbacks
        ):
            raise TypeError(f"callbacks must be a list of truestep.Callback, got {callbacks!r}.")
        self.callbacks = list(callbacks)
        self._restore_callbacks()

    def _stateful_callbacks(self) -> Iterator[tuple[str, Any]]:
        """Each by its class and its number among those of that class."""
        seen: Counter[str] = Counter()
        for callback in self.callbacks:
            if hasattr(callback, "state_dict"):
                name = type(callback).__name__
                seen[name] += 1
                yield f"{name} {seen[name]}", callback

    def _restore_callbacks(self) -> None:
        for name, callback in self._stateful_callbacks():
            if name in self._callback_states:
                callback.load_state_dict(self._callback_states.pop(name))

    def _feed(self, option: str, data: Any, *, training: bool) -> Feed:
        deal = Deal(
            self.settings["seed"], self.device, self.rank, self.world_size, training=training
        )
        if training:
            deal = dataclasses.replace(
                deal, accumulation=self.settings["gradient_accumulation_steps"]
            )
        return open_feed(option, data, deal, self.settings["data_is_sharded"])

    def _eval_feeds(self, option: str, data: Any) -> Feed | dict[str, Feed]:
        if isinstance(data, Mapping):
            return {k: self._feed(f"{option}[{k!r}]", v, training=False) for k, v in data.items()}
        return self._feed(option, data, training=False)

    def _count_steps(self, feed: Feed, epochs: int) -> int | None:
        counts = (
            [feed.count_steps(0)] * epochs
            if feed.steady
            else list(map(feed.count_steps, range(epochs)))
        )
        shares = self.gather(counts) if feed.deal.own_share_of is not None else [counts]
        if any(None in share for share in shares):
            return None
        return sum(max(epoch) for epoch in zip(*shares, strict=True))

    def _enter_training_mode(self, *, again: bool) -> None:
        if again or not self._has_stepped or not self.network.training:
            self._has_stepped = True
            for module in self._step.forward.children():
                enter_training_mode(module)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Leave the caller's generators and flags as they were."""
        with preserved(self.device):
            if not self.settings["deterministic"]:
                yield
                return
            before = torch.get_deterministic_debug_mode(), torch.backends.cudnn.benchmark
            torch.set_deterministic_debug_mode("error")
            torch.backends.cudnn.benchmark = False
            try:
                yield
            finally:
                torch.set_deterministic_debug_mode(before[0])
                torch.backends.cudnn.benchmark = before[1]
