"""Forward passes that leave no trace, by which a loss's count and the memory format are tried."""

import contextlib
import functools
import math
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.floats import HALVES, to_fp32
from truestep._support.interrupts import switched_whole
from truestep._support.tensors import to_device
from truestep._support.tree import map_tensors
from truestep.devices.memory import is_out_of_memory
from truestep.devices.randomness import GeneratorStates, Seeds, preserved
from truestep.errors import InputError
from truestep.model.counting.counting import Counting
from truestep.model.counting.measurement import RunTrial, Trial, TrialResult
from truestep.model.counting.rules import Rule, checked_count
from truestep.model.network import NetworkWithLoss
from truestep.model.objectives.alignment import aligned, shifts_that_give
from truestep.model.objectives.base import UNNAMED, BaseObjective, NoLoss, PassResult
from truestep.model.objectives.causal_lm import CausalLM
from truestep.model.objectives.plain import NetworkLoss
from truestep.model.snapshot import left_unchanged
from truestep.parallel.engine import Engine
from truestep.parallel.watch import CollectiveWatch

T = TypeVar("T")

MOST_COPIED_BYTES = 2**31
"""How much of the network a trial copies, to put it back or to run it in fp32."""

_SHAKE = 0.1
"""The noise on a shaken weight, as a share of its size."""


class Trials:
    """Runs each trial that one rank asks for on all, since a pass may hold collectives.

    Args:
        dtype: That of the AMP level.
        needs_loss: Whether a pass that gives no loss is the user's mistake, as it is in training.
        may_split: Whether running out of memory is to be raised, so that batches get smaller.
    """

    def __init__(
        self, engine: Engine, dtype: torch.dtype, *, needs_loss: bool, may_split: bool = False
    ) -> None:
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self._dtype, self._needs_loss, self._may_split = dtype, needs_loss, may_split

    def led_by(self, leader: int, counting: Counting, inquire: Callable[[RunTrial], T]) -> T:
        """What `inquire(run)` returns on the leader. Every rank must call this."""
        self._is_first = True
        with preserved(self._ranks.device), self._ranks.device.full_fp32():
            if self._ranks.rank == leader:
                try:
                    outcome: Any = inquire(functools.partial(self._lead, counting))
                except InputError as mistake:
                    outcome = mistake
                self._ranks.share(None, leader)
            else:
                outcome = None
                while message := self._ranks.share(None, leader):
                    with contextlib.suppress(InputError):
                        self._run(counting, pickle.loads(message))
        outcome = self._ranks.share(outcome, leader)
        if isinstance(outcome, InputError):
            raise outcome
        return outcome

    @contextlib.contextmanager
    def on_every_rank(self, *, shaken: bool = False) -> Iterator[tuple[NetworkWithLoss, float]]:
        """For passes that all ranks run alike. Gives the model, and the size of a rounding.

        Args:
            shaken: With noise on the weights, if they are few enough to be put back.
        """
        trial = Trial(None, shaken=shaken and _is_small(self._tensors()))
        device = self._ranks.device
        try:
            with (
                preserved(device),
                device.full_fp32(),
                switched_whole(self._without_trace(trial)) as rounding,
                warnings.catch_warnings(action="ignore"),
            ):
                yield self._model, rounding
        except Exception:
            self._engine.abandon_pass()
            raise

    def _lead(self, counting: Counting, trial: Trial) -> TrialResult | None:
        if self._ranks.size > 1:
            try:
                message = pickle.dumps(to_device(trial, torch.device("cpu")))
            except (pickle.PicklingError, TypeError, AttributeError):
                return None
            self._ranks.share(message, self._ranks.rank)
        return self._run(counting, trial)

    def _run(self, counting: Counting, trial: Trial) -> TrialResult | None:
        """The first trial has the user's own batch, so its mistakes are theirs to hear of."""
        is_first, self._is_first = self._is_first, False
        device, objective = self._ranks.device, counting.objective
        batch = map_tensors(Tensor.clone, to_device(trial.batch, device.location))
        watch = CollectiveWatch(self._engine.gathers_in_forward, self._ranks.peers.size > 1)
        try:
            with switched_whole(self._without_trace(trial)) as rounding, warnings.catch_warnings():
                warnings.simplefilter("ignore")  # The real passes give those that matter.
                batch = batch if rounding else to_fp32(batch)
                Seeds("trial").apply(trial.seed, device)
                before = GeneratorStates(device)
                with watch if self._ranks.size > 1 else contextlib.nullcontext():
                    result = objective.training_pass(self._model, batch, keep_outputs=True)
                drew = GeneratorStates(device) != before
        except Exception as error:
            self._engine.abandon_pass()
            if self._may_split and is_out_of_memory(error):
                raise
            if isinstance(error, NoLoss) and not self._needs_loss:
                return TrialResult({})
            if isinstance(error, InputError) and is_first and self._needs_loss:
                raise
            return None
        if self._needs_loss:
            counting.check_terms(result.terms)
        terms = {name: float(term.detach()) for name, term in result.terms.items()}
        late = result.late_count
        late = None if late is None else float(checked_count("truestep.Loss", late))
        proven = (
            _proven_rule(objective, result, trial.batch)
            if is_first or trial.as_in_training
            else None
        )
        return TrialResult(terms, late, drew, rounding, proven, watch.saw_any)

    def _tensors(self) -> list[Tensor]:
        tensors = dict.fromkeys([*self._model.parameters(), *self._model.buffers()])
        return [tensor for tensor in tensors if tensor.layout == torch.strided]

    @contextlib.contextmanager
    def _without_trace(self, trial: Trial) -> Iterator[float]:
        """Gives the relative size of a rounding, if the pass must run in half precision."""
        model, tensors = self._model, self._tensors()
        halves = [tensor for tensor in tensors if tensor.dtype in HALVES]
        keeps_halves = trial.as_in_training or any(map(private.is_sharded, halves))
        widened = halves if _is_small(tensors) and not keeps_halves else []
        dtypes = {tensor.dtype for tensor in halves if not widened}
        dtypes |= {self._dtype} & set(HALVES) if trial.as_in_training else set()
        shaken = [p for p in model.parameters() if p.requires_grad and trial.shaken]
        with (
            left_unchanged(model.modules(), math.inf if shaken else MOST_COPIED_BYTES),
            _in_fp32(widened),
            model.untuned(cast=trial.as_in_training),
            torch.set_grad_enabled(trial.as_in_training),
        ):
            for module in model.modules():
                if trial.all_eval or isinstance(module, private.BatchNorm | private.DropoutLayer):
                    module.training = False
            Seeds("shake").apply(0, self._ranks.device)
            for values in (private.local(parameter).data for parameter in shaken):
                size = values.abs().mean().nan_to_num().clamp(min=0.1)
                values += torch.randn_like(values) * (_SHAKE * size)
            yield max((torch.finfo(dtype).eps for dtype in dtypes), default=0.0)


def _is_small(tensors: list[Tensor]) -> bool:
    return sum(private.local(tensor).nbytes for tensor in tensors) <= MOST_COPIED_BYTES


@contextlib.contextmanager
def _in_fp32(tensors: list[Tensor]) -> Iterator[None]:
    originals = [tensor.data for tensor in tensors]
    try:
        for tensor in tensors:
            tensor.data = tensor.data.float()
        yield
    finally:
        for tensor, original in zip(tensors, originals, strict=True):
            tensor.data = original


def _proven_rule(objective: BaseObjective, result: PassResult, batch: Any) -> Rule | None:
    """A Hugging Face loss that equals a cross-entropy of the logits needs no further trial."""
    if (
        isinstance(objective, CausalLM)
        and (first := objective.first_counted_label(batch)) is not None
    ):
        return Rule("later labels" if first else "labels", ("labels",))
    output = result.outputs
    is_theirs = type(output).__module__.startswith("transformers.")
    if not (isinstance(objective, NetworkLoss) and is_theirs and "labels" in batch):
        return None
    if "shift_labels" in batch or (logits := getattr(output, "logits", None)) is None:
        return None
    labels, loss = batch["labels"], float(result.terms[UNNAMED].detach())
    match shifts_that_give(loss, logits, to_device(labels, result.terms[UNNAMED].device)):
        case [1] if aligned(logits, labels, 1)[1].shape != labels.shape:
            return Rule("later labels", ("labels",))
        case [_]:
            return Rule("labels", ("labels",))
    return None
