"""Feeding outputs and targets to the metrics, and reading their results as plain values."""

import contextlib
import logging
import math
import numbers
import warnings
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from truestep._support.floats import HALVES
from truestep._support.tensors import to_device
from truestep.devices.randomness import Seeds
from truestep.errors import InputError, did_you_mean
from truestep.metrics import Counted, Perplexity, SampleMean, TopK
from truestep.model.memory_format import in_usual_format
from truestep.model.objectives.alignment import (
    aligned,
    are_sequences,
    is_named_as_causal,
    shifts_that_give,
)
from truestep.model.objectives.base import BaseObjective, target_of
from truestep.model.objectives.dpo import DPO
from truestep.model.objectives.plain import LossFunction
from truestep.parallel.ranks import Ranks

logger = logging.getLogger("truestep")

Pair = tuple[Any, Any]
"""An output and its target."""


class Scores:
    """Updates the user's metrics during an evaluation, and computes them at its end."""

    def __init__(
        self, metrics: dict[str, Any], objective: BaseObjective, network: nn.Module, ranks: Ranks
    ) -> None:
        self._metrics, self._objective, self._ranks = metrics, objective, ranks
        self._updated = [m for m in metrics.values() if not isinstance(m, Perplexity)]
        if isinstance(objective, DPO) and len(self._updated) < len(metrics):
            raise InputError("The metric 'perplexity' needs a cross-entropy, and DPO has none.")
        # With a loss function, the user's own metrics get just what that function gets.
        self._has_loss_function = isinstance(objective, LossFunction)
        self._aligns = not self._has_loss_function or all(
            isinstance(m, TopK) for m in self._updated
        )
        self._guessed_shift = int(not self._has_loss_function and is_named_as_causal(network))
        halves = (p.dtype for p in network.parameters() if p.dtype in HALVES)
        self._rounding = max((torch.finfo(dtype).eps for dtype in halves), default=0.0)
        self._shift: int | None = None

    @property
    def needs_outputs(self) -> bool:
        return bool(self._updated)

    def names(self) -> list[str] | None:
        """Return the names of the metrics' scores, or None if a metric may return a dict."""
        fixed = all(isinstance(m, TopK | SampleMean | Perplexity) for m in self._metrics.values())
        return list(self._metrics) if fixed else None

    def reset(self, seeds: Seeds) -> None:
        """Begin an evaluation. In a reproducible run, `seeds` give the metrics' random numbers."""
        self._seeds, self._calls = seeds, Counter[int]()
        for metric in self._updated:
            metric.reset()
            if isinstance(metric, nn.Module):
                metric.to(self._ranks.device.location)

    def pair_of(self, output: Any, terms: list[Tensor], batch: Any) -> Pair:
        """Return the prediction and the target that metrics compare, for one batch.

        For sequences, the two are aligned as the loss aligns them. Whether it shifts the labels by
        one position is found by comparing the loss `terms` with both cross-entropies.
        """
        prediction, target = in_usual_format(self._objective.prediction(output)), target_of(batch)
        if not (self._aligns and are_sequences(prediction, target)):
            return prediction, target
        if isinstance(batch, Mapping) and isinstance(batch.get("shift_labels"), Tensor):
            return prediction, batch["shift_labels"]
        if self._shift is None and (
            values := [v for v in map(float, terms) if math.isfinite(v) and v]
        ):
            self._measure_shift(values, prediction, target)
        shift = self._guessed_shift if self._shift is None else self._shift
        return aligned(prediction, target, shift) if shift else (prediction, target)

    def _measure_shift(self, terms: list[float], scores: Tensor, labels: Tensor) -> None:
        shifts = max((shifts_that_give(t, scores, labels, self._rounding) for t in terms), key=len)
        if len(shifts) == 2:
            return  # The scores are the same at every position, so far.
        self._shift = shifts[0] if shifts else self._guessed_shift
        position = "the position before it" if self._shift else "its own position"
        if not shifts and not self._has_loss_function and scores.shape[2:] != labels.shape[1:]:
            warnings.warn(
                f"Metrics compare each label with the scores at {position}. That is a guess, since "
                "the loss is no plain cross-entropy of them. Pass eval_step=f(network, batch), "
                "which returns the (output, target) to compare.",
                stacklevel=2,
            )
        elif shifts and self._ranks.rank == 0:
            logger.info("As the loss does, metrics compare each label with %s.", position)

    def update(self, pairs: list[Pair]) -> None:
        """Update the metrics with this rank's batches of one step. Every rank must call this."""
        ranks, of_all_ranks = self._ranks, None
        for metric in self._updated:
            adds_up = self._adds_up(metric)
            if adds_up and ranks.peers.rank:  # Peers share batches, so only the first counts them.
                continue
            if not adds_up and ranks.data.size > 1 and of_all_ranks is None:
                shares = ranks.data.gather(to_device(pairs, torch.device("cpu")))
                of_all_ranks = to_device(
                    [p for share in shares for p in share], ranks.device.location
                )
            for output, target in pairs if adds_up or of_all_ranks is None else of_all_ranks:
                self._seed(metric)
                metric.update(output, target)

    def _seed(self, metric: Any) -> None:
        """In a reproducible run, seed a metric's next call. A bootstrap draws random numbers."""
        if self._ranks.is_reproducible:
            self._seeds.apply(self._calls[id(metric)], self._ranks.device)
            self._calls[id(metric)] += 1

    def _adds_up(self, metric: Any) -> bool:
        """Return whether a metric's counts are added over the ranks. If not, it gets all batches.

        In a reproducible run, torchmetrics and `SampleMean` get all batches, since their sums of
        floats would depend on the ranks.
        """
        has_floats = isinstance(metric, SampleMean) or hasattr(metric, "distributed_available_fn")
        if self._ranks.is_reproducible and has_floats:
            return False
        return isinstance(metric, Counted) or getattr(metric, "sync_on_compute", False)

    def compute(self, loss_of_item: float, taken: Collection[str]) -> dict[str, Any]:
        """Return the metrics' scores by name. `loss_of_item`, the mean loss, is for perplexity.

        The entries of a metric that returns a dict are merged in. If one of its keys clashes with
        another score, or with a loss term's name in `taken`, all get the prefix "<metric's name>/".
        """
        values = {name: self._value_of(m, loss_of_item) for name, m in self._metrics.items()}
        named = {k: v if isinstance(v, dict) else {k: v} for k, v in values.items()}
        uses = Counter([*taken, *(key for scores in named.values() for key in scores)])
        scores: dict[str, Any] = {}
        for name, of_metric in named.items():
            if all(uses[key] == 1 for key in of_metric):
                scores |= of_metric
            elif isinstance(values[name], dict):
                scores |= {f"{name}/{key}": value for key, value in of_metric.items()}
            elif name in taken:
                raise InputError(f"The metric {name!r} has the name of a term of the loss.")
            else:
                scores |= of_metric
        return scores

    def _value_of(self, metric: Any, loss_of_item: float) -> Any:
        if isinstance(metric, Perplexity):
            return math.exp(min(loss_of_item, 100))
        self._seed(metric)
        if not self._adds_up(metric):
            with _without_syncing(metric):
                return plain_score(metric.compute())
        if isinstance(metric, Counted):
            shares = self._ranks.gather(None if metric.counts is None else metric.counts.cpu())
            metric.counts = torch.stack([s for s in shares if s is not None]).sum(0)
        return plain_score(metric.compute())


@contextlib.contextmanager
def _without_syncing(metric: Any) -> Iterator[None]:
    """Keep the torchmetrics in `metric`, which has had all ranks' batches, from adding them up."""
    parts = metric.modules() if isinstance(metric, nn.Module) else ()
    with contextlib.ExitStack() as exits:
        for part in parts:
            if is_distributed := getattr(part, "distributed_available_fn", None):
                exits.callback(setattr, part, "distributed_available_fn", is_distributed)
                part.distributed_available_fn = bool  # type: ignore[assignment]
        yield


def plain_score(value: Any) -> Any:
    """Convert the tensors, arrays and numbers in a score to floats and lists of floats."""
    if isinstance(value, Mapping):
        return {str(key): plain_score(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain_score, value))
    if isinstance(value, Tensor | np.ndarray):
        return torch.as_tensor(value).detach().cpu().double().tolist()
    return float(value) if isinstance(value, numbers.Real) else value


def flat_scores(scores: Mapping[str, Any]) -> dict[str, Any]:
    """Flatten the scores of several evaluation sets into one dict with keys like "set/score"."""
    flat: dict[str, Any] = {}
    for name, value in scores.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{inner}": score for inner, score in flat_scores(value).items()}
        else:
            flat[str(name)] = value
    return flat


def read_score(scores: Mapping[str, Any], name: str, option: str) -> float:
    """Return the score called `name`, which must be one number. Errors mention `option`."""
    flat = flat_scores(scores)
    if name not in flat:
        raise InputError(
            f"{option}={name!r} is not among the scores, which are {', '.join(flat)}."
            f"{did_you_mean(name, flat, most=1)}"
        )
    if not isinstance(score := plain_score(flat[name]), float):
        raise InputError(f"{option}={name!r} must be one number, but is a {type(score).__name__}.")
    return score
