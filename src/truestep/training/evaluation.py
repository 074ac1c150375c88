"""Evaluation and prediction, which leave no trace on training."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.private import local
from truestep._support.tensors import in_usual_layout, to_device
from truestep.data.delivery import deliver
from truestep.data.source import Feed, Window
from truestep.devices.randomness import preserved
from truestep.errors import InputError
from truestep.metrics import Counted, Perplexity, SampleMean, TopK
from truestep.parallel.agreement import require_same_data, require_same_window
from truestep.parallel.ranks import Answer
from truestep.step.step import Step


class Interrupted(Exception):
    """A rank was signalled during an evaluation."""


def enter_training_mode(module: nn.Module) -> None:
    """`module.train()`, but for layers that were put in eval mode inside a training network."""
    held = [layer for layer in module.modules() if not layer.training] if module.training else []
    module.train()
    for layer in held:
        layer.training = False


class Evaluator:
    def __init__(self, step: Step, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self._step, self._forward, self._ranks = step, step.forward, step.engine.ranks

    @contextlib.contextmanager
    def evaluating(self, ema: bool | None) -> Iterator[None]:
        """The network in eval mode, with the weights to evaluate."""
        if ema and self._step.average is None:
            raise InputError("ema=True asks for the average, but the trainer was made without one.")
        modes = {module: module.training for module in self._forward.modules()}
        with preserved(self._ranks.device), torch.no_grad(), self._holding(self._weights(ema)):
            self._forward.eval()
            try:
                yield
            finally:
                for child in self._forward.children():
                    child.train(modes[child])  # Which the user may have overridden.
                for module, training in modes.items():
                    module.training = training

    def _weights(self, ema: bool | None) -> list[tuple[Tensor, Tensor]]:
        """Tensors of the network, each with the value that it has in evaluation."""
        engine, average, network = self._step.engine, self._step.average, self._forward.network
        live: dict[str, Tensor] = {}
        if engine.ranks_differ:
            live |= {name: p for name, p in network.named_parameters() if p.requires_grad}
            live |= dict(network.named_buffers())
        values = dict(live)
        if average is not None and ema is not False:
            live |= {name: average.live(name) for name in average.tensors}
            values |= average.tensors
        return [(live[name], value) for name, value in engine.agreed(values).items()]

    @contextlib.contextmanager
    def _holding(self, weights: list[tuple[Tensor, Tensor]]) -> Iterator[None]:
        originals = [local(tensor).clone() for tensor, _ in weights]
        try:
            for tensor, value in weights:
                local(tensor).copy_(local(value))
            yield
        finally:
            for (tensor, _), original in zip(weights, originals, strict=True):
                local(tensor).copy_(original)

    def predict(self, args: Any, kwargs: Any) -> Any:
        args, kwargs = to_device((args, kwargs), self._ranks.device)
        return in_usual_layout(
            self._forward.layout.in_any(lambda: self._forward.run(*args, **kwargs))
        )

    @torch.no_grad()
    def unite(self) -> None:
        """Give ranks with weights of their own the average of them all, for good."""
        for tensor, value in self._weights(ema=False):
            tensor.copy_(value)
        if (average := self._step.average) and self._step.engine.ranks_differ:
            for name, value in self._step.engine.agreed(average.tensors).items():
                average.tensors[name].copy_(value)

    def score_all(
        self, feeds: Feed | dict[str, Feed], ema: bool | None, exit_code: Callable[[], int] = int
    ) -> dict[str, Any]:
        with self.evaluating(ema):
            if isinstance(feeds, dict):
                return {name: self._score(feed, exit_code) for name, feed in feeds.items()}
            return self._score(feeds, exit_code)

    def _score(self, feed: Feed, exit_code: Callable[[], int]) -> dict[str, Any]:
        """Loss and metrics over the whole of `feed`, the same on every rank."""
        ranks, objective = self._ranks, self._forward.objective
        require_same_data(ranks, feed, 0, {})
        for metric in self._updated():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(ranks.device)
        totals = torch.zeros(2, dtype=torch.float64, device=ranks.device)
        seeds, batches = feed.deal.seeds("network", 0, ranks.rank), 0
        with contextlib.closing(deliver(feed, 0, {}, objective.weigh)) as windows:
            for number, window in enumerate(windows):
                require_same_window(ranks, feed, window, first=number == 0)
                answers = ranks.roll_call(
                    Answer(batches=len(window.batches), last=window.last, exit_code=exit_code())
                )
                if any(answer.exit_code for answer in answers):
                    raise Interrupted
                seeds.apply(number, ranks.device)
                if self._step.engine.gathers_in_forward:
                    for filler in ranks.fillers(window.batches, answers, equal=True):
                        self._forward(filler)
                self._score_window(window, totals)
                batches += sum(int(answer.batches) for answer in answers)
                if all(answer.last for answer in answers):
                    break
        self._forward.outputs = None
        if not batches:
            raise InputError("The evaluation data has no batches.")
        ranks.sum_(totals)
        loss, weight = totals.tolist()
        mean_loss = loss / weight if weight else math.nan
        return {"loss": loss if objective.summed else mean_loss} | self._compute(mean_loss)

    def score_names(self) -> list[str] | None:
        """The names that an evaluation will have, unless a metric may bring names of its own."""
        fixed = all(isinstance(m, TopK | SampleMean | Perplexity) for m in self.metrics.values())
        return ["loss", *self.metrics] if fixed else None

    def _updated(self) -> list[Any]:
        return [metric for metric in self.metrics.values() if not isinstance(metric, Perplexity)]

    def _score_window(self, window: Window, totals: Tensor) -> None:
        objective, pairs = self._forward.objective, []
        for batch, weight in zip(window.batches, window.weights, strict=True):
            loss = self._forward.layout.in_any(lambda: self._forward(batch)).detach().double()  # noqa: B023
            weight = loss.new_full((), 1) * weight
            total = loss if objective.summed else (loss * weight).where(weight > 0, 0)
            totals += torch.stack([total, weight])
            pairs.append(objective.for_metrics(in_usual_layout(self._forward.outputs), batch))

        everyones = None
        for metric in self._updated():
            # A metric that can't add up over ranks by itself is shown every rank's batches.
            adds_up = isinstance(metric, Counted) or getattr(metric, "sync_on_compute", False)
            if not adds_up and self._ranks.size > 1 and everyones is None:
                shares = self._ranks.gather(to_device(pairs, torch.device("cpu")))
                everyones = to_device([p for share in shares for p in share], self._ranks.device)
            for output, target in pairs if adds_up or everyones is None else everyones:
                metric.update(output, target)

    def _compute(self, mean_loss: float) -> dict[str, Any]:
        scores: dict[str, Any] = {}
        for name, metric in self.metrics.items():
            if isinstance(metric, Perplexity):
                scores[name] = math.exp(min(mean_loss, 100))
                continue
            if isinstance(metric, Counted):
                shares = self._ranks.gather(None if metric.counts is None else metric.counts.cpu())
                metric.counts = torch.stack([s for s in shares if s is not None]).sum(0)
            value = metric.compute()
            named = value if isinstance(value, Mapping) else {name: value}
            scores |= {
                key: torch.as_tensor(v, dtype=torch.float64).tolist() for key, v in named.items()
            }
        return scores
