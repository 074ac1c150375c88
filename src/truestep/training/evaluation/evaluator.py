"""Scoring and predicting over whole data sets, in eval mode."""

import contextlib
import functools
import itertools
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from typing import Any

import torch

from truestep._support.attempts import Applied
from truestep._support.floats import to_fp32
from truestep._support.tensors import to_device
from truestep.counting.counting import Counting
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
from truestep.step.result import named_in_phase
from truestep.step.trials import Trials
from truestep.step.weighing import described
from truestep.training.evaluation.losses import BatchScore, LossTally, ordered_sum
from truestep.training.evaluation.passes import EvaluationPasses
from truestep.training.evaluation.predictions import joined, per_sample
from truestep.training.evaluation.scores import Pair, Scores, read_score
from truestep.training.evaluation.weights import EvaluationWeights
from truestep.training.signals import Interrupted, Signals
from truestep.training.sources import EvalSources

UsersFunction = Callable[[Any, Any], Any]
"""A function of the user's that is called as `f(network, batch)`."""

Seeded = Callable[[Sequence[Any]], Iterator[Any]]
"""A function that iterates over a step's batches, and may seed the generators before each."""


class Evaluator:
    """Runs evaluations and predictions over whole data sets.

    If the trainer has several phases (objectives with their own optimizers), the first gives the
    score "loss" and the outputs for the metrics.
    """

    def __init__(
        self,
        weights: EvaluationWeights,
        passes: EvaluationPasses,
        trials: Trials,
        phases: Sequence[tuple[str | None, BaseObjective, Counting]],
        scores: Scores,
        eval_step: UsersFunction | None,
    ) -> None:
        self.weights, self._passes, self._trials = weights, passes, trials
        self._phases, self._objectives, self._countings = zip(*phases, strict=True)
        self._scores, self._eval_step = scores, eval_step
        self._engine, self._model, self._ranks = weights.engine, weights.model, weights.engine.ranks
        self.couples_samples = any(isinstance(o, WholeStep) for o in self._objectives)
        self._warned = False
        self.steps_read = 0
        """How many steps' batches have been read so far, by which the watchdog sees progress."""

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
        with preserved(self._ranks.device), self.weights.swapped_in(ema), gathered:

            def score(source: BatchSource) -> dict[str, Any]:
                with self._model.with_evaluation_format():
                    return self._score(source, signals, first_step_only)

            if isinstance(sources, dict):
                return {name: score(source) for name, source in sources.items()}
            return score(sources)

    @property
    def has_metrics(self) -> bool:
        names = self._scores.names()
        return names is None or bool(names)

    def require_score(self, name: str, option: str, sources: EvalSources) -> None:
        """Raise `InputError` before training if evaluations will give no score called `name`.

        For a name that is no metric's, this evaluates one step to find out. It checks nothing if
        the scores' names may vary, as with several objectives or a metric that may return a dict.
        """
        names = self._scores.names()
        if names is None or self._phases[0] or any(o.has_own_terms for o in self._objectives):
            return
        prefixes = [f"{each}/" for each in sources] if isinstance(sources, dict) else [""]
        if name not in [prefix + each for prefix in prefixes for each in (UNNAMED, *names)]:
            # It may still be a term, or a figure that the network logs.
            read_score(self.score_all(sources, None, first_step_only=True), name, option)

    def _steps(self, source: BatchSource) -> Generator[StepBatches, None, None]:
        require_same_data(self._ranks, source, 0, {})
        with contextlib.closing(deliver(source, 0, {})) as steps:
            first = next(steps)
            require_same_first_step(self._ranks, source, first)
            for step in itertools.chain([first], steps):
                self.steps_read += 1
                yield step

    def _score(
        self, source: BatchSource, signals: Signals | None, first_step_only: bool
    ) -> dict[str, Any]:
        """Return the loss and the metrics over all of `source`. Every rank gets the same values."""
        ranks, batches = self._ranks, 0
        self._scores.reset(source.spec.seeds("metrics", 0))
        pairs = zip(self._objectives, self._countings, strict=True)
        tallies = [LossTally(objective, counting, self._engine) for objective, counting in pairs]
        seeds = source.spec.seeds("network", 0, ranks.data.rank_in_seeds)
        begin_batch = self._engine.begin_evaluation(seeds)
        with contextlib.closing(self._steps(source)) as steps:
            for number, data in enumerate(steps):
                status = RankStatus(exit_code=signals.exit_code if signals else 0)
                statuses = ranks.exchange_status(described(data, status))
                if any(status.exit_code for status in statuses):
                    raise Interrupted
                is_last = first_step_only or all(status.last for status in statuses)
                seeds.apply(number, ranks.device)
                seeded = self._seeded(begin_batch, batches, statuses)
                batches += sum(int(status.batches) for status in ranks.by_data_rank(statuses))
                if number == 0 and not first_step_only and batches > is_last:
                    self._run_trials(data)
                self._add_step(data, self._fillers(data, statuses), tallies, number, seeded)
                if is_last:
                    break
        if not batches:
            raise InputError("The evaluation data has no batches.")
        return self._conclude(tallies)

    def _seeded(
        self, begin_batch: Callable[[int], None], done: int, statuses: list[RankStatus]
    ) -> Seeded:
        """Return a function that iterates over a step's batches, and calls `begin_batch` for each.

        That gets the batch's index in the whole data, of which `done` batches came before the step.
        """
        first = done + sum(int(status.batches) for status in statuses[: self._ranks.rank])

        def seeded(batches: Sequence[Any]) -> Iterator[Any]:
            for place, batch in enumerate(batches, first):
                begin_batch(place)
                yield batch
            begin_batch(-1 - done)  # For a loss over the whole step.

        return seeded

    def _run_trials(self, data: StepBatches, *, is_cut: bool = False) -> None:
        for objective, counting in zip(self._objectives, self._countings, strict=True):
            if self._trials.is_needed(objective, counting, is_cut=is_cut):
                self._trials.run(objective, counting, data, is_cut=is_cut)

    def _add_step(
        self,
        data: StepBatches,
        fillers: list[Any],
        tallies: list[LossTally],
        number: int,
        seeded: Seeded,
    ) -> None:
        running: list[LossTally] = []

        def work(step: StepBatches) -> tuple[dict[LossTally, list[BatchScore]], list[Pair]]:
            passes = {}
            for tally in (t for t in tallies if not (self._eval_step and t.missing)):
                running[:] = [tally]
                passes[tally] = list(map(tally.run, seeded(step.batches), step.loaded, step.sizes))
                with preserved(self._ranks.device) if fillers else contextlib.nullcontext():
                    passes[tally] += [tally.run(filler, filler, 0) for filler in fillers]
            running.clear()
            return passes, self._stepped(seeded(step.batches)) if self._scores.needs_outputs else []

        for step, (passes, pairs) in self._passes.run(
            data,
            work,
            number=number,
            countings=self._countings,
            try_pieces=functools.partial(self._run_trials, is_cut=True),
            keeps_together=self.couples_samples,
            last_remedy=lambda error: self._leave_out_loss(running, error),
        ):
            for tally, scores in passes.items():
                tally.add(scores, step.batches, step.sizes)
            if self._scores.needs_outputs:
                if self._eval_step is None:
                    each = zip(passes[tallies[0]], step.batches, strict=False)
                    pairs = [self._scores.pair_of(p.output, p.terms, batch) for p, batch in each]
                self._scores.update(pairs)

    def _leave_out_loss(self, running: list[LossTally], error: Exception) -> Applied | None:
        """After a loss has raised `error`, leave it out of the scores so that a retry can succeed.

        Some losses, such as those of torchvision's detectors, work only in training mode. Returns
        None, and changes nothing, for lack of memory or if there is no `eval_step` to feed the
        metrics.
        """
        if not (self._eval_step and running) or is_out_of_memory(error):
            return None
        (tally,), cause = running, repr(error)
        tally.missing = InputError(f"It raised {cause}.")
        is_said = self._warned or isinstance(error, InputError)

        def announce() -> None:
            if not is_said:
                self._warned = True
                message = f"The scores leave out a loss, since in eval mode it raised {cause}."
                warnings.warn(message, stacklevel=2)

        return Applied(announce, lambda: None)

    def _fillers(self, data: StepBatches, statuses: list[RankStatus]) -> list[Any]:
        equal = self._engine.gathers_in_forward or any(o.has_collectives for o in self._objectives)
        if not (equal or self.couples_samples):
            return []
        counts = [int(status.batches) for status in self._ranks.by_data_rank(statuses)]
        return self._ranks.data.fillers(data.batches, counts, equal)

    def _stepped(self, batches: Iterable[Any]) -> list[Pair]:
        """Return `eval_step`'s (output, target) for each batch, or [] if `eval_step` is None."""
        pairs = [self._call(self._eval_step, batch) for batch in batches] if self._eval_step else []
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
        for index, (phase, tally) in enumerate(zip(self._phases, tallies, strict=True)):
            terms, logged, per_item = tally.compute()
            if terms:
                total = ordered_sum(terms.values())
                terms.pop(UNNAMED, None)
                if index == 0:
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
        """Return the network's output for these arguments.

        The ranks of a tensor-parallel group must run the network together. If their arguments
        differ, all of them run each rank's in turn, and each returns the output for its own.
        """
        peers, device, inputs = self._ranks.peers, self._ranks.device.location, [(args, kwargs)]
        with self.weights.swapped_in(ema):
            if peers.size > 1 and len(set(peers.gather(fingerprint(inputs)))) > 1:
                inputs = peers.gather(to_device(inputs[0], torch.device("cpu")))
            with self._engine.apart():
                for attempt in self._passes.attempts([]):
                    with attempt:
                        outputs = [self._output_of(*to_device(each, device)) for each in inputs]
        return outputs[peers.rank % len(outputs)]

    def _output_of(self, args: Any, kwargs: Any) -> Any:
        return in_usual_format(to_fp32(self._model.call_network(args, kwargs)))

    def predict_all(
        self, source: BatchSource, function: UsersFunction | None, ema: bool | None, seeds: Seeds
    ) -> Any:
        ranks, outputs, done = self._ranks, [], 0
        fillers: list[Any] = []
        gathered = self._engine.gathered() if function else contextlib.nullcontext()

        def run(batch: Any) -> Any:
            if function is None:
                return self._output_of(*self._objectives[0].inputs_of(batch))
            return self._call(function, batch)

        def work(step: StepBatches) -> list[Any]:
            for filler in fillers:
                run(filler)
            return [per_sample(run(batch)) for batch in seeded(step.batches)]

        with (
            self.weights.swapped_in(ema),
            gathered,
            contextlib.closing(self._steps(source)) as steps,
        ):
            begin_batch = self._engine.begin_evaluation(seeds)
            for number, data in enumerate(steps):
                statuses = ranks.exchange_status(described(data, RankStatus()))
                seeds.apply(number, ranks.device)
                seeded = self._seeded(begin_batch, done, statuses)
                done += sum(int(status.batches) for status in statuses)
                fillers[:] = self._fillers(data, statuses)
                for _, of_step in self._passes.run(data, work, number=number):
                    outputs += of_step
                if all(status.last for status in statuses):
                    break
        by_rank = ranks.data.gather(outputs)
        if source.spec.presharded_rank is None:  # The ranks took the batches in turns.
            outputs = [o[i] for i in range(len(by_rank[0])) for o in by_rank if i < len(o)]
        else:
            outputs = list(itertools.chain.from_iterable(by_rank))
        if not outputs:
            raise InputError("The data has no batches.")
        return joined(outputs)
