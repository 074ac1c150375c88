"""Runs a step's passes, and then each of its samples alone, and undoes all their effects."""

import contextlib
import logging
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.floats import floats_in
from truestep._support.samples import CannotSplit
from truestep._support.tree import map_tensors
from truestep.counting.counting import first_part
from truestep.data.delivery import deliver
from truestep.data.source import BatchSource, StepBatches
from truestep.devices.randomness import Seeds
from truestep.errors import InputError
from truestep.model.objectives.custom import WholeStep
from truestep.parallel.ranks import RankStatus
from truestep.step.passes import Passes
from truestep.step.runner import StepRunner
from truestep.step.weighing import weigh
from truestep.training.explanation.findings import HUGE, Explanation, SampleFinding, ranked
from truestep.training.explanation.layers import LayerWatch, is_finite, largest_value, squared_norm
from truestep.training.explanation.singles import Rebatcher
from truestep.training.progress import Progress
from truestep.training.step_samples import named_samples

logger = logging.getLogger("truestep")


def explain_next_step(runner: StepRunner, source: BatchSource, progress: Progress) -> Explanation:
    """Load the next step's batches, and find the samples and layers that dominate its gradient.

    `progress` has the position in the data `source`. No training state is changed.
    """
    is_new_epoch, done = progress.exhausted, runner.counters.steps
    epoch, cursor = (progress.epoch + 1, {}) if is_new_epoch else (progress.epoch, progress.cursor)
    with contextlib.closing(source):
        with contextlib.closing(deliver(source, epoch, cursor)) as steps:
            step = next(steps)
        if not step.batches:
            raise InputError(f"data gives no further step in epoch {epoch + 1}.")
        named = named_samples(source, progress, done, done + 1)
        return StepExaminer(runner, source, step).explain(epoch, named)


class StepExaminer:
    """Measures each sample's and each layer's contribution to the next step, without updating.

    `step` has that step's batches. With several objectives (phases), their losses are added.
    """

    def __init__(self, runner: StepRunner, source: BatchSource, step: StepBatches) -> None:
        self._runner, self._model, self._step = runner, runner.model, step
        self._number, self._spec = runner.counters.steps + 1, source.spec
        self._rebatcher = Rebatcher(source, step)
        due = [phase for phase in runner.phases if self._number % phase.every == 0]
        self._exits = contextlib.ExitStack()
        self._passes = [phase.step.passes for phase in due]
        countings = [passes.counting for passes in self._passes]
        self._weighed = weigh(countings, runner.engine.ranks, step, RankStatus()).by_phase
        self._parameters = [p for p in self._model.parameters() if p.requires_grad]

    def explain(self, epoch: int, named: Sequence[tuple[Any, str | None]]) -> Explanation:
        """Measure the step's layers and samples, and return the findings.

        `epoch` counts from 0. `named` has each sample's dataset index and name, or is empty.
        """
        samples = [SampleFinding(position) for position in range(self._rebatcher.count)]
        for sample, (index, name) in zip(samples, named, strict=False):
            sample.index, sample.name = index, name
        with self._undone_afterwards():
            layers, not_finite = self._follow_layers()
        with self._undone_afterwards():
            singles = dict(self._singles(samples))
            _compare_values(samples, singles)
            self._set_norms_and_dropout_to_eval([s for s in samples if s.position in singles])
            for passes in self._passes:
                is_whole = isinstance(passes.objective, WholeStep)
                measure = self._leave_each_out if is_whole else self._run_each_alone
                measure(passes, [(samples[position], batch) for position, batch in singles.items()])
        return Explanation(self._number, epoch + 1, ranked(samples), layers, not_finite)

    @contextlib.contextmanager
    def _undone_afterwards(self) -> Iterator[None]:
        """Run a `with` block in the real step's train mode and seeds, and then undo its effects.

        Gradients start empty. On exit they are restored, as is any state that the passes changed.
        """
        gradients = [parameter.grad for parameter in self._parameters]
        try:
            with self._runner.trials.without_trace(), torch.enable_grad(), self._exits:
                self._runner.modes.enter_training()
                for passes in self._passes:
                    self._exits.enter_context(passes.objective.around_passes())
                self._clear_gradients()
                Seeds(self._spec.seed, "step", 0).apply(self._number - 1, self._spec.device)
                yield
        finally:
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.grad = gradient

    def _clear_gradients(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    def _loss(self, passes: Passes, batch: Any, samples: int) -> tuple[Tensor, float]:
        """Run a forward pass, and return the batch's loss and the factor that makes it a sum.

        The factor is the number of items for a mean loss, 1 for a summed loss, and 0 without items.
        """
        counting, objective = passes.counting, passes.objective
        copied = map_tensors(Tensor.clone, batch)  # The network may write into its input.
        result = objective.training_pass(self._model, copied, False, counting.reads)
        first = first_part(counting.counted(result, counting.count(batch, samples), samples))
        loss = torch.stack([term.float() for term in result.terms.values()]).sum()
        return loss, float(bool(first.count)) if first.is_sum else float(first.count)

    def _backward(self, passes: Passes, loss: Tensor) -> float:
        if loss.requires_grad:
            passes.precision.backward(loss)
        return float(loss.detach())

    def _follow_layers(self) -> tuple[dict[str, float], str | None]:
        """Run the step's forward and backward passes, while watching each layer.

        Returns each layer's share of the squared gradient norm, and where NaN or infinity first
        appeared, or None if the loss and gradients are finite.
        """
        watch, total = LayerWatch(self._model.network), 0.0
        with watch.watching():
            for passes, weighed in zip(self._passes, self._weighed, strict=True):
                passes.engine.begin_passes([len(weighed.local)], passes.state.snapshot())
                for place, (batch, _, size) in enumerate(weighed.local):
                    with passes.engine.for_batch(place):
                        loss, items = self._loss(passes, batch, size)
                        if items:
                            total += self._backward(passes, loss * items)
        return watch.conclude(total)

    def _singles(self, samples: Sequence[SampleFinding]) -> Iterator[tuple[int, Any]]:
        """Yield each sample's position and a batch of that sample alone, where one can be made."""
        for sample in samples:
            with contextlib.suppress(CannotSplit):
                yield sample.position, self._rebatcher.batch_of([sample.position])

    def _set_norms_and_dropout_to_eval(self, samples: Sequence[SampleFinding]) -> None:
        """Put dropout and BatchNorm in eval mode, so that samples can be measured one at a time.

        BatchNorm's running statistics are first set to those of a batch of the samples that are
        finite and not outliers in size. With batch statistics one bad sample would spoil all the
        others, and an earlier step may have spoilt the running statistics.
        """
        modules = list(self._model.modules())
        for module in modules:
            module.training &= not isinstance(module, private.DropoutLayer)
        norms = [m for m in modules if isinstance(m, private.BatchNorm) and m.training]
        ordinary = [s.position for s in samples if s.has_finite_values and s.size < HUGE]
        if norms and len(ordinary) > 1:
            running = [(t, t.clone()) for norm in norms for t in norm.buffers(False)]
            for norm in norms:
                self._exits.callback(setattr, norm, "momentum", norm.momentum)
                norm.momentum = 1.0
            with torch.no_grad():
                rows = ordinary[: self._rebatcher.batch_size]
                for passes in self._passes:
                    self._loss(passes, self._rebatcher.batch_of(rows), len(rows))
                for tensor, before in running:
                    tensor.copy_(tensor.where(tensor.isfinite(), before))
        for norm in norms:
            norm.training = False

    def _run_each_alone(self, passes: Passes, singles: list[tuple[SampleFinding, Any]]) -> None:
        refusal = None
        for sample, batch in singles:
            self._clear_gradients()
            try:
                loss, items = self._loss(passes, batch, 1)
                value = self._backward(passes, loss)
            except Exception as error:  # The user's code was never meant for a batch of one.
                refusal = error
                continue
            sample.weight = items
            _add(sample, value, squared_norm(self._parameters))
        if refusal is not None:
            logger.warning("Not every sample can be run on its own: %r", refusal)

    def _leave_each_out(self, passes: Passes, singles: list[tuple[SampleFinding, Any]]) -> None:
        """Measure each sample's effect on a loss that couples samples, such as a contrastive loss.

        A sample's loss is how much the summed loss falls without the sample. Its gradient norm is
        taken with respect to the sample's embeddings. This needs at least three finite samples.
        """
        objective, model, kept, encoded = passes.objective, self._model, [], []
        with torch.no_grad():
            for sample, batch in singles:
                if is_finite(rows := objective.forward(model, batch)):
                    kept.append(sample)
                    encoded.append(rows)
                else:
                    _add(sample, torch.nan, torch.nan)
        if len(kept) < 3:
            return

        def loss_of(columns: Sequence[Tensor]) -> Tensor:
            return torch.stack([*objective.score(model, columns, None).terms.values()]).sum()

        columns = [torch.cat(column) for column in zip(*encoded, strict=True)]
        floats = [column.requires_grad_() for column in columns if column.is_floating_point()]
        whole, count = self._backward(passes, loss_of(columns)), len(kept)
        gradients = [column.grad for column in floats if column.grad is not None]
        with torch.no_grad():
            for row, sample in enumerate(kept):
                rest = float(loss_of([torch.cat([c[:row], c[row + 1 :]]) for c in columns]))
                square = sum(float(gradient[row].square().sum()) for gradient in gradients)
                _add(sample, count * whole - (count - 1) * rest, count**2 * square)


def _add(sample: SampleFinding, loss: float, square: float) -> None:
    """Add one objective's loss and squared gradient norm to a sample's totals over objectives."""
    sample.loss = (sample.loss or 0.0) + loss
    sample.grad_norm = ((sample.grad_norm or 0.0) ** 2 + square) ** 0.5


def _compare_values(samples: Sequence[SampleFinding], singles: dict[int, Any]) -> None:
    """Record whether each sample's float tensors are finite, and how large their values are.

    A sample's `size` is its largest absolute value over the median of that among the samples, for
    the tensor in which this ratio is highest. `singles` has each sample's batch, by position.
    """
    largest = {place: list(map(largest_value, floats_in(b))) for place, b in singles.items()}
    usual = [statistics.median_low(column) for column in zip(*largest.values(), strict=False)]
    for position, values in largest.items():
        ratios = (value / median for value, median in zip(values, usual, strict=False) if median)
        samples[position].size = max(ratios, default=1.0)
        samples[position].has_finite_values = is_finite(singles[position])
