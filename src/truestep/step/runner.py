"""The host's work around each step: weighing batches, seeding, and following the skips."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from truestep.data.source import StepBatches
from truestep.devices.randomness import Seeds
from truestep.errors import NonFiniteError
from truestep.options import Options
from truestep.parallel.ranks import RankStatus
from truestep.step.counters import StepCounters
from truestep.step.plan import plan_step
from truestep.step.result import StepResult
from truestep.step.sink import with_sink
from truestep.step.step import Step


class StepRunner:
    """Takes a step's batches through the step, or through the sink that replays it."""

    def __init__(self, step: Step, counters: StepCounters, options: Options) -> None:
        self.step, self.counters, self._options = step, counters, options
        self._run = with_sink(step) if options.sink else step
        self._ranks = step.engine.ranks
        self._seeds = Seeds(options.seed, "step", self._ranks.rank)
        self._first = True

    def exchange_status(
        self, data: StepBatches, stop: bool = False, exit_code: int = 0
    ) -> list[RankStatus]:
        """Leave out batches without a valid target, and learn what every rank has."""
        if self._ranks.size > 1:
            data.weights = [float(weight) for weight in data.weights]
        had_batches = bool(data.batches)
        if any(isinstance(weight, float) and weight == 0 for weight in data.weights):
            kept = [pair for pair in zip(data.batches, data.weights, strict=True) if pair[1]]
            data.batches, data.weights = [b for b, _ in kept], [w for _, w in kept]
        return self._ranks.exchange_status(
            RankStatus(
                batches=len(data.batches),
                samples=max(data.samples, had_batches),
                weight=sum(data.weights, 0.0),
                last=data.last,
                stop=stop,
                exit_code=exit_code,
                clock=time.monotonic(),
                tuned_format=self.step.model.memory_format.tuned,
            )
        )

    def __call__(
        self,
        data: StepBatches,
        statuses: Sequence[RankStatus],
        epoch: int,
        data_seconds: float = 0.0,
        *,
        in_loop: bool = False,
    ) -> StepResult:
        step, counters, objective = self.step, self.counters, self.step.model.objective
        if sum(status.batches for status in statuses) > 1:
            objective.mention_guess(data.batches)
        plan = plan_step(step.engine, data.batches, data.weights, statuses, summed=objective.summed)
        if step.needs_host:
            counters.settle()
        step.model.memory_format.agree(status.tuned_format for status in statuses)
        # The first step shows whether the network works in the tuned memory format at all.
        step.prepare(counters.updates, epoch, between_steps=in_loop and counters.steps > 0)

        def reseed() -> None:
            self._seeds.apply(counters.steps, self._ranks.device)

        reseed()
        figures, outputs = self._run(plan, reseed)
        result = StepResult(
            self._ranks.device.fetch(figures),
            outputs,
            step=counters.steps + 1,
            epoch=epoch + 1,
            samples=int(sum(status.samples for status in statuses)),
            data_seconds=data_seconds,
        )
        counters.record(result)
        if not self._options.drop_overflow_update:
            counters.settle()  # No later step may run after one that was not finite.
        if self._first and data.batches:
            self._first = False
            step.precision.report_unused()
        self._give_up_if_stuck(data.batches)
        return result

    def conclude(self) -> None:
        """As training ends, catch up with the last steps."""
        self.counters.settle()
        self._give_up_if_stuck([])
        if self.counters.steps and not self.counters.updates:
            warnings.warn(
                f"All {self.counters.steps} steps were skipped, so the weights have not changed.",
                stacklevel=2,
            )

    def _give_up_if_stuck(self, batches: Sequence[Any]) -> None:
        counters = self.counters
        if not self._options.drop_overflow_update and counters.stuck and not counters.no_targets:
            problem = (
                f"Step {counters.last_skip} was not finite, and drop_overflow_update=False forbids "
                "skipping it. The weights are as they were before it."
            )
        elif counters.stuck >= self._options.max_consecutive_skips:
            problem = (
                f"{counters.stuck} steps in a row were skipped, up to step {counters.last_skip}"
            )
            if counters.no_targets:
                raise NonFiniteError(
                    f"{problem}: their batches have no valid target. Check the labels, the loss's "
                    "ignore_index and loss_weight."
                )
            problem += ": their loss, gradients or running statistics were not finite"
            problem += ", even at a loss scale of 1." if self.step.scale.policy else "."
        else:
            return
        raise NonFiniteError(f"{problem} {self._advice(batches)}".strip())

    def _advice(self, batches: Sequence[Any]) -> str:
        """What the precision doctor makes of the batches that failed."""
        from truestep.precision.doctor.diagnosis import diagnose

        model, options = self.step.model, self._options
        if self.step.engine.gathers_in_forward:
            return "Run truestep.diagnose on one process to find the layer."
        for batch in batches:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.simplefilter("ignore")
                report = diagnose(
                    model.network,
                    model.loss,
                    batch,
                    self.step.precision.level,
                    options.amp_dtype,
                    amp_white_list=options.amp_white_list,
                    amp_black_list=options.amp_black_list,
                    amp_cast_list=options.amp_cast_list,
                    keep_batchnorm_fp32=options.keep_batchnorm_fp32,
                    loss_scale=float(self.step.scale.value),
                )
            if not report.healthy:
                return report.advice
        if batches and self._ranks.size > 1:
            return (
                f"The batches of rank {self._ranks.rank} are finite: see the other ranks' errors."
            )
        return ""
