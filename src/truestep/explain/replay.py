"""Replaying a run from a checkpoint up to the step that is to be explained."""

import contextlib
import dataclasses

from truestep.callbacks.base import Callback
from truestep.errors import InputError, NonFiniteError
from truestep.explain.retraining import PlanReader, Retraining, ranks_at, read_log
from truestep.recipes.runner.run_folder import RunFolder
from truestep.report.runs import Run
from truestep.report.spikes import LoggedStep, StepOutliers
from truestep.step.result import StepResult
from truestep.training.explanation.findings import Explanation
from truestep.training.trainer import Trainer


@dataclasses.dataclass
class Replayed:
    """A replayed step's explanation, with the values that show whether it matches the log.

    Attributes:
        explanation: What the trainer found about the step's samples and layers.
        logged: The step as the log has it. It is None for the step after the log's last, in which
            the run may have failed.
        loss: The step's loss in the replay.
        grad_norm: The step's gradient norm in the replay.
        start: The step of the checkpoint from which the replay began, or 0 without a checkpoint.
        ranks: The number of ranks that the original run had at this step.
        is_reproducible: Whether the run has `reproducible=True`, so that the replay must be exact.
    """

    explanation: Explanation
    logged: LoggedStep | None
    loss: float
    grad_norm: float
    start: int
    ranks: int
    is_reproducible: bool


def explain_run(folder: RunFolder, read_plan: PlanReader, step: int | None) -> Replayed:
    """Retrain from a checkpoint up to `step`, and find the samples and layers that dominate it.

    Without `step`, the log's most abnormal step is taken. The replay runs in this process, and
    changes nothing in the run folder.
    """
    run, figures = read_log(folder), _Figures()
    logged = _logged(run, step)
    step = logged.step if logged else run.last_step + 1
    with Retraining(folder, read_plan, run, step) as retraining:
        trainer = (rebuilt := retraining.until(step - 1)).trainer
        if trainer.global_step < step - 1:
            raise InputError(
                f"the recipe stopped training at step {trainer.global_step} when it was run again. "
                "Has its code or its data changed?"
            )
        explanation = trainer.explain_next_step(rebuilt.data)
        with contextlib.suppress(NonFiniteError):
            rebuilt.run_until(step, [figures])
    origin = retraining.first, ranks_at(run, step), trainer.settings["reproducible"]
    return Replayed(explanation, logged, figures.loss, figures.grad_norm, *origin)


def _logged(run: Run, step: int | None) -> LoggedStep | None:
    """Return the log's record of `step`, or of its most abnormal step if `step` is None.

    The step after the log's last has no record but can be explained, since the run may have failed
    in it. So it gives None, unless the run has finished. Any other absent step raises `InputError`.
    """
    steps = run.steps["step"]
    if step == run.last_step + 1 and (run.total_steps or step) >= step:
        return None
    if not len(steps):
        raise InputError("this run has logged no step yet. Give --step 1 for its first.")
    outliers = StepOutliers(run)
    if step is None:
        return outliers.at(outliers.worst_first()[0])
    (rows,) = (steps == step).nonzero()
    if not len(rows):
        raise InputError(
            f"--step is {step}, and the run has steps {steps[0]:.0f} to {run.last_step}."
        )
    return outliers.at(rows[0])


class _Figures(Callback):
    """Keeps the loss and the gradient norm of the last step."""

    loss = grad_norm = float("nan")

    def on_step_end(self, trainer: Trainer, result: StepResult) -> None:
        self.loss, self.grad_norm = result.loss, result.grad_norm
