"""The host's work around each step: weighing batches, seeding, and following the skips."""

import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from truestep.data.source import Window
from truestep.devices.randomness import Seeds
from truestep.errors import NonFiniteError
from truestep.parallel.ranks import Answer
from truestep.step.counters import Ledger
from truestep.step.result import StepResult
from truestep.step.sink import Run
from truestep.step.step import Step


class Stepper:
    def __init__(
        self, step: Step, run: Run, settings: dict[str, Any], doctor_options: dict[str, Any]
    ) -> None:
        """`run` is the step itself, or the sink that replays it."""
        self.step = step
        self.ledger = Ledger(step.scale.policy is not None, logs=step.engine.ranks.rank == 0)
        self._run, self._settings, self._doctor_options = run, settings, doctor_options
        self._ranks = step.engine.ranks
        self._seeds = Seeds(settings["seed"], "step", self._ranks.rank)
        self._first = True

    def roll_call(self, window: Window, stop: bool = False, exit_code: int = 0) -> list[Answer]:
        """Leave out batches without a valid target, and hear what every rank has."""
        if self._ranks.size > 1:
            window.weights = [float(weight) for weight in window.weights]
        had_batches = bool(window.batches)
        if any(isinstance(weight, float) and weight == 0 for weight in window.weights):
            kept = [pair for pair in zip(window.batches, window.weights, strict=True) if pair[1]]
            window.batches, window.weights = [b for b, _ in kept], [w for _, w in kept]
        return self._ranks.roll_call(
            Answer(
                batches=len(window.batches),
                samples=max(window.samples, had_batches),
                weight=sum(window.weights, 0.0),
                last=window.last,
                stop=stop,
                exit_code=exit_code,
                clock=time.monotonic(),
                channels_last=self.step.forward.layout.channels_last,
            )
        )

    def __call__(
        self,
        window: Window,
        answers: Sequence[Answer],
        epoch: int,
        data_seconds: float = 0.0,
        *,
        in_loop: bool = False,
    ) -> StepResult:
        step, ledger = self.step, self.ledger
        if sum(answer.batches for answer in answers) > 1:
            step.forward.objective.mention_guess(window.batches)
        work = step.engine.plan(window.batches, window.weights, answers)
        if step.needs_host:
            ledger.settle()
        layout = step.forward.layout
        layout.channels_last = all(answer.channels_last for answer in answers)
        # The first step shows whether the network bears the layout. Others' optimizers may not.
        convert = in_loop and ledger.steps > 0 and layout.channels_last and step.update.is_stock()
        step.prepare(ledger.updates, epoch, weights_channels_last=convert)

        def reseed() -> None:
            self._seeds.apply(ledger.steps, self._ranks.device)

        reseed()
        result = StepResult(
            *self._run(work, reseed),
            step=ledger.steps + 1,
            epoch=epoch + 1,
            samples=int(sum(answer.samples for answer in answers)),
            data_seconds=data_seconds,
        )
        ledger.record(result)
        if self._first and window.batches:
            self._first = False
            step.forward.precision.report_unused()
        self._give_up_if_stuck(window.batches)
        return result

    def conclude(self) -> None:
        """As training ends, catch up with the last steps."""
        self.ledger.settle()
        self._give_up_if_stuck([])
        if self.ledger.steps and not self.ledger.updates:
            warnings.warn(
                f"All {self.ledger.steps} steps were skipped, so the weights have not changed.",
                stacklevel=2,
            )

    def _give_up_if_stuck(self, batches: Sequence[Any]) -> None:
        ledger = self.ledger
        if not self._settings["drop_overflow_update"] and ledger.stuck and not ledger.no_targets:
            problem = (
                f"Step {ledger.last_skip} was not finite, and drop_overflow_update=False forbids "
                "skipping it. The weights are as they were before it."
            )
        elif ledger.stuck >= self._settings["max_consecutive_skips"]:
            problem = f"{ledger.stuck} steps in a row were skipped, up to step {ledger.last_skip}"
            if ledger.no_targets:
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

        forward = self.step.forward
        if self.step.engine.gathers_in_forward:
            return "Run truestep.diagnose on one process to find the layer."
        options: dict[str, Any] = self._doctor_options | {
            "loss_scale": float(self.step.scale.value)
        }
        for batch in batches:
            with warnings.catch_warnings(), torch.enable_grad():
                warnings.simplefilter("ignore")
                report = diagnose(forward.network, forward.loss, batch, **options)
            if not report.healthy:
                return report.advice
        if batches and self._ranks.size > 1:
            return (
                f"The batches of rank {self._ranks.rank} are finite: see the other ranks' errors."
            )
        return ""
