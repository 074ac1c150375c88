"""Passes over whole sets of data, in eval mode."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, TypeVar

import torch

from truestep._support.floats import to_fp32
from truestep._support.tensors import to_device
from truestep.data.cutting import one_by_one
from truestep.data.delivery import deliver
from truestep.data.fingerprints import fingerprint
from truestep.data.source import BatchSource, StepBatches
from truestep.devices.memory import is_out_of_memory
from truestep.devices.randomness import Seeds, preserved
from truestep.errors import InputError
from truestep.model.memory_format import in_usual_format
from truestep.model.objectives.base import UNNAMED, BaseObjective, describe
from truestep.model.objectives.custom import WholeStep
from truestep.parallel.agreement import require_same_data, require_same_first_step
from truestep.parallel.ranks import RankStatus
from truestep.step.layout_check import LayoutCheck
from truestep.step.result import named_in_phase
from truestep.step.splitting import BatchSplit
from truestep.step.weighing import Weigher
from truestep.training.evaluation.losses import LossTally
from truestep.training.evaluation.predictions import joined, per_sample
from truestep.training.evaluation.scores import Pair, Scores, read_score
from truestep.training.evaluation.weights import EvaluationWeights
from truestep.training.signals import Interrupted, Signals
from truestep.training.sources import EvalSources

T = TypeVar("T")

UsersFunction = Callable[[Any, Any], Any]
"""`f(network, batch)`"""


class Evaluator:
    """Scores and predicts. The first phase's objective gives the loss and the metrics' outputs."""

    def __init__(
        self,
        weights: EvaluationWeights,
        weigher: Weigher,
        layout_check: LayoutCheck,
        phases: Sequence[str | None],
        scores: Scores,
        eval_step: UsersFunction | None,
        split: BatchSplit,
    ) -> None:
        self.split = split
        self.weights, self._weigher, self._phases = weights, weigher, phases
        self._scores, self._eval_step, self._layout_check = scores, eval_step, layout_check
        self._engine, self._model, self._ranks = weights.engine, weights.model, weights.engine.ranks
        self._objectives = [counting.objective for counting in weigher.countings]
        self.couples_samples = any(isinstance(o, WholeStep) for o in self._objectives)
        self._warned = False

    def score_all(
        self,
        sources: EvalSources,
        ema: bool | None,
        signals: Signals | None = None,
        *,
        first_step_only: bool = False,
    ) -> dict[str, Any]:
        # A function of the user's may read any weight, and is faster without gathering.
        gathered = self._engine.gathered() if self._eval_step else contextlib.nullcontext()
        with preserved(self._ranks.device), self.weights.lent(ema), gathered:

            def score(source: BatchSource) -> dict[str, Any]:
                return self._within_memory(source, self._score, signals, first_step_only)

            if isinstance(sources, dict):
                return {name: score(source) for name, source in sources.items()}
            return score(sources)

    @property
    def has_metrics(self) -> bool:
        names = self._scores.names()
        return names is None or bool(names)

    def require_score(self, name: str, option: str, sources: EvalSources) -> None:
        names = self._scores.names()
        if names is None or self._phases[0] or any(o.has_own_terms for o in self._objectives):
            return
        prefixes = [f"{each}/" for each in sources] if isinstance(sources, dict) else [""]
        if name not in [prefix + own for prefix in prefixes for own in (UNNAMED, *names)]:
            # It may still be a term, or a figure that the network logs.
            read_score(self.score_all(sources, None, first_step_only=True), name, option)

    def _within_memory(self, source: BatchSource, run: Callable[..., T], *args: Any) -> T:
        """`run(source, *args)`, which starts again with smaller batches if the data can."""
        can_restart = not isinstance(source.ordered_by, Iterator)
        return self.split.retrying(functools.partial(run, source, *args), lambda: can_restart)

    def _steps(self, source: BatchSource) -> Generator[StepBatches, None, None]:
        require_same_data(self._ranks, source, 0, {})
        with contextlib.closing(deliver(source, 0, {})) as steps:
            first = next(steps)
            require_same_first_step(self._ranks, source, first)
            for number, data in enumerate(itertools.chain([first], steps)):
                cut = self.split.cut(data, number)
                # A step's outputs are all held at once, so each piece is a step of its own.
                yield from [cut] if cut is data or self.couples_samples else one_by_one(cut)

    def _score(
        self, source: BatchSource, signals: Signals | None, first_step_only: bool
    ) -> dict[str, Any]:
        """Loss and metrics over the whole of `source`, the same on every rank."""
        ranks, batches, lossless = self._ranks, 0, set[int]()
        self._scores.reset()
        tallies = [LossTally(c, self._engine, self._layout_check) for c in self._weigher.countings]
        seeds = source.spec.seeds("network", 0, ranks.data.rank)
        with contextlib.closing(self._steps(source)) as steps:
            for number, data in enumerate(steps):
                if number == 0 and self._eval_step:
                    lossless = self._phases_without_loss(data)
                status = RankStatus(exit_code=signals.exit_code if signals else 0)
                statuses, weighed = self._weigher(
                    data, status, alone=data.last and number == 0, without=lossless
                )
                if any(status.exit_code for status in statuses):
                    raise Interrupted
                seeds.apply(number, ranks.device)
                fillers = self._fillers(data, statuses)
                running = (t for place, t in enumerate(tallies) if place not in lossless)
                passes = [
                    tally.add_step(data.batches, data.sizes, own.counts, fillers)
                    for tally, own in zip(running, weighed, strict=True)
                ]
                if self._scores.needs_outputs:
                    self._scores.update(self._pairs(data.batches, passes))
                batches += sum(int(status.batches) for status in statuses)
                if first_step_only or all(status.last for status in statuses):
                    break
        if not batches:
            raise InputError("The evaluation data has no batches.")
        return self._conclude(tallies)

    def _fillers(self, data: StepBatches, statuses: list[RankStatus]) -> list[Any]:
        equal = self._engine.gathers_in_forward
        if not (equal or self.couples_samples):
            return []
        counts = [int(status.batches) for status in self._ranks.by_data_rank(statuses)]
        return self._ranks.data.fillers(data.batches, counts, equal)

    def _phases_without_loss(self, data: StepBatches) -> set[int]:
        """With `eval_step`, metrics don't need the loss, which may work only in training mode."""
        with self._engine.apart():
            failures = {
                place: cause
                for place, objective in enumerate(self._objectives)
                for batch in data.batches[:1]
                if (cause := self._why_no_loss(objective, batch)) is not None
            }
        causes = {
            place: cause for own in self._ranks.gather(failures) for place, cause in own.items()
        }
        if any(causes.values()) and not self._warned:
            self._warned = True
            message = (
                f"The scores leave out a loss, since in eval mode it raised {max(causes.values())}."
            )
            warnings.warn(message, stacklevel=2)
        return set(causes)

    def _why_no_loss(self, objective: BaseObjective, batch: Any) -> str | None:
        """None if it gives one, and "" if it says that it has none."""
        try:
            with self._model.untuned():
                objective.score(self._model, objective.forward(self._model, batch), batch)
        except InputError:
            return ""
        except Exception as error:
            if is_out_of_memory(error):
                raise
            return repr(error)
        return None

    def _pairs(self, batches: list[Any], passes: list[list[tuple[Any, Any]]]) -> list[Pair]:
        if self._eval_step is None:
            each = zip(passes[0], batches, strict=True)
            return [self._scores.pair_of(output, terms, batch) for (output, terms), batch in each]
        with self._engine.apart():
            pairs = [self._call(self._eval_step, batch) for batch in batches]
        for pair in pairs:
            if not isinstance(pair, tuple) or len(pair) != 2:
                raise InputError(f"eval_step must return (output, target), got {describe(pair)}.")
        return pairs

    def _call(self, function: UsersFunction, batch: Any) -> Any:
        with self._model.untuned():
            return self._model.call(function, batch, keep_outputs=False)[0]

    def _conclude(self, tallies: list[LossTally]) -> dict[str, Any]:
        loss: dict[str, float] = {}
        others: dict[str, float] = {}
        loss_of_item = float("nan")
        for place, (phase, tally) in enumerate(zip(self._phases, tallies, strict=True)):
            terms, logged, per_item = tally.compute()
            if terms:
                total = sum(terms.values())
                terms.pop(UNNAMED, None)
                if place == 0:
                    loss, loss_of_item = {UNNAMED: total}, per_item
                if phase is not None:
                    terms, logged = named_in_phase(phase, total, terms, logged, set(others))
            others |= terms | logged
        scores = loss | self._scores.compute(loss_of_item, [*loss, *others]) | others
        if not scores:
            raise InputError(
                "The evaluation has nothing to score: it has no metrics, and in eval mode the "
                f"network gives no loss. {tallies[0].missing or ''}".strip()
            )
        return scores

    def predict(self, args: Any, kwargs: Any, ema: bool | None) -> Any:
        """Peers run the network together. So if their inputs differ, they take turns."""
        peers, device, inputs = self._ranks.peers, self._ranks.device.location, [(args, kwargs)]
        with self.weights.lent(ema):
            if peers.size > 1 and len(set(peers.gather(fingerprint(inputs)))) > 1:
                inputs = peers.gather(to_device(inputs[0], torch.device("cpu")))
            with self._engine.apart():
                outputs = [self._output_of(*to_device(each, device)) for each in inputs]
        return outputs[peers.rank % len(outputs)]

    def _output_of(self, args: Any, kwargs: Any) -> Any:
        def run(inputs: Any) -> Any:
            return self._model.call_network(*inputs)

        output = self._layout_check.evaluate("predict", run, (args, kwargs))
        return in_usual_format(to_fp32(output))

    def predict_all(
        self, source: BatchSource, function: UsersFunction | None, ema: bool | None, seeds: Seeds
    ) -> Any:
        return self._within_memory(source, self._predict_all, function, ema, seeds)

    def _predict_all(
        self, source: BatchSource, function: UsersFunction | None, ema: bool | None, seeds: Seeds
    ) -> Any:
        ranks, outputs = self._ranks, []
        gathered = self._engine.gathered() if function else contextlib.nullcontext()

        def run(batch: Any) -> Any:
            if function is None:
                return self._output_of(*self._objectives[0].inputs_of(batch))
            return self._call(function, batch)

        with self.weights.lent(ema), gathered, contextlib.closing(self._steps(source)) as steps:
            for number, data in enumerate(steps):
                own = RankStatus(batches=len(data.batches), last=data.last)
                statuses = ranks.exchange_status(own)
                seeds.apply(number, ranks.device)
                fillers = self._fillers(data, statuses)
                with self._engine.apart():
                    for filler in fillers:
                        run(filler)
                    outputs += [per_sample(run(batch)) for batch in data.batches]
                if all(status.last for status in statuses):
                    break
        by_rank = ranks.data.gather(outputs)
        if source.spec.own_share_of is None:  # The ranks took the batches in turns.
            outputs = [o[i] for i in range(len(by_rank[0])) for o in by_rank if i < len(o)]
        else:
            outputs = list(itertools.chain.from_iterable(by_rank))
        if not outputs:
            raise InputError("The data has no batches.")
        return joined(outputs)
