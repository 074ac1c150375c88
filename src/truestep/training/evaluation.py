"""Evaluation and prediction, which leave no trace on training."""

import contextlib
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support.private import local
from truestep._support.tensors import to_device
from truestep.data.delivery import deliver
from truestep.data.source import BatchSource, StepBatches
from truestep.devices.randomness import preserved
from truestep.errors import InputError
from truestep.metrics import Counted, Perplexity, SampleMean, TopK
from truestep.model.memory_format import in_usual_format
from truestep.model.modes import Modes
from truestep.parallel.agreement import require_same_data, require_same_first_step
from truestep.parallel.ranks import RankStatus
from truestep.step.step import Step
from truestep.training.signals import Interrupted, Signals
from truestep.training.sources import EvalSources


class Evaluator:
    """Scores and predicts with the network in eval mode, and with the average if there is one."""

    def __init__(self, step: Step, modes: Modes, metrics: dict[str, Any]) -> None:
        self.metrics = metrics
        self._step, self._modes = step, modes
        self._model, self._ranks = step.model, step.engine.ranks

    @contextlib.contextmanager
    def evaluating(self, ema: bool | None) -> Iterator[None]:
        """The network in eval mode, with the weights to evaluate."""
        if ema and not self._step.average.is_on:
            raise InputError("ema=True asks for the average, but the trainer was made without one.")
        with (
            preserved(self._ranks.device),
            torch.no_grad(),
            self._holding(self._weights(ema)),
            self._modes.evaluating(),
        ):
            yield

    def _weights(self, ema: bool | None) -> list[tuple[Tensor, Tensor]]:
        """Tensors of the network, each with the value that it has in evaluation."""
        engine, average, network = self._step.engine, self._step.average, self._model.network
        live: dict[str, Tensor] = {}
        if engine.ranks_differ:
            live |= {name: p for name, p in network.named_parameters() if p.requires_grad}
            live |= dict(network.named_buffers())
        values = dict(live)
        if ema is not False:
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
        args, kwargs = to_device((args, kwargs), self._ranks.device.location)
        return in_usual_format(
            self._model.memory_format.with_fallback(lambda: self._model.run(*args, **kwargs))
        )

    @torch.no_grad()
    def leave_final_weights(self) -> None:
        """Give ranks with weights of their own the average of them all, for good."""
        for tensor, value in self._weights(ema=False):
            tensor.copy_(value)
        average = self._step.average
        if self._step.engine.ranks_differ:
            for name, value in self._step.engine.agreed(average.tensors).items():
                average.tensors[name].copy_(value)

    def score_all(
        self, sources: EvalSources, ema: bool | None, signals: Signals | None = None
    ) -> dict[str, Any]:
        with self.evaluating(ema):
            if isinstance(sources, dict):
                return {name: self._score(source, signals) for name, source in sources.items()}
            return self._score(sources, signals)

    def _score(self, source: BatchSource, signals: Signals | None) -> dict[str, Any]:
        """Loss and metrics over the whole of `source`, the same on every rank."""
        ranks, objective = self._ranks, self._model.objective
        require_same_data(ranks, source, 0, {})
        for metric in self._updated():
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(ranks.device.location)
        totals = torch.zeros(2, dtype=torch.float64, device=ranks.device.location)
        seeds, batches = source.spec.seeds("network", 0, ranks.rank), 0
        with contextlib.closing(deliver(source, 0, {}, objective.weigh)) as steps:
            for number, data in enumerate(steps):
                if number == 0:
                    require_same_first_step(ranks, source, data)
                statuses = ranks.exchange_status(
                    RankStatus(
                        batches=len(data.batches),
                        last=data.last,
                        exit_code=signals.exit_code if signals else 0,
                    )
                )
                if any(status.exit_code for status in statuses):
                    raise Interrupted
                seeds.apply(number, ranks.device)
                if self._step.engine.gathers_in_forward:
                    for filler in ranks.fillers(data.batches, statuses, equal=True):
                        self._model(filler)
                self._score_step(data, totals)
                batches += sum(int(status.batches) for status in statuses)
                if all(status.last for status in statuses):
                    break
        self._model.outputs = None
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

    def _score_step(self, data: StepBatches, totals: Tensor) -> None:
        objective, pairs = self._model.objective, []
        for batch, weight in zip(data.batches, data.weights, strict=True):
            run = functools.partial(self._model, batch)
            loss = self._model.memory_format.with_fallback(run).detach().double()
            weight = loss.new_full((), 1) * weight
            total = loss if objective.summed else (loss * weight).where(weight > 0, 0)
            totals += torch.stack([total, weight])
            pairs.append(objective.for_metrics(in_usual_format(self._model.outputs), batch))

        everyones = None
        for metric in self._updated():
            # A metric that can't add up over ranks by itself is shown every rank's batches.
            adds_up = isinstance(metric, Counted) or getattr(metric, "sync_on_compute", False)
            if not adds_up and self._ranks.size > 1 and everyones is None:
                shares = self._ranks.gather(to_device(pairs, torch.device("cpu")))
                everyones = to_device(
                    [p for share in shares for p in share], self._ranks.device.location
                )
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
