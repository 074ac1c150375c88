"""`DPO`, the objective that trains a language model on pairs of a better and a worse answer."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from truestep._support.checks import check_number
from truestep._support.forwards import WrappedForwards
from truestep.counting.watch import LossWatch
from truestep.errors import InputError
from truestep.model.objectives.base import (
    UNNAMED,
    BaseObjective,
    PassResult,
    Runner,
    TrainingRunner,
    TrialPasses,
    describe,
)
from truestep.model.objectives.figures import log
from truestep.model.objectives.logprobs import check_causal_batch, token_logprobs
from truestep.model.objectives.reference import FirstWeights

_SIDES = ("chosen", "rejected")
_NO_OUTPUTS = (
    "DPO has no outputs for metrics to score, and reports its accuracy and margin by itself. Leave "
    "out metrics, or pass eval_step=f(network, batch), which returns their (output, target)."
)


class DPO(BaseObjective):
    """Direct preference optimisation of a causal language model. Pass it as `loss`.

    A batch is `{"chosen": ..., "rejected": ...}`. Each of the two is a batch for `token_logprobs`,
    with a row for each pair, and with -100 as the label of the prompt and of padding. With `r` as
    an answer's log-probability under the network minus that under the reference, a pair's margin
    is `beta * (r(chosen) - r(rejected))`. The loss is the mean of `-logsigmoid(margin)` over the
    step's pairs (Rafailov et al., 2023).

    It logs the mean `margin`, and as `accuracy` the share of pairs whose margin is above 0. Both
    are 0 while the network equals the reference. The network runs in eval mode, so dropout is off.

    Args:
        beta: How closely the network is held to the reference. A higher value holds it closer.
        reference: A frozen model, which is moved to the device, is whole on each rank, and is not
            saved. With `None` the reference is the network as it was at the run's first step, also
            after a resume and in a branch. That takes a copy of the weights that train, which
            checkpoints hold. A new LoRA adapter needs no copy, since it is switched off instead.
    """

    count = "samples"
    has_own_terms = True
    loss_is_in_network = False
    _network: nn.Module | None = None
    _first_weights: FirstWeights | None = None

    def __init__(self, beta: float = 0.1, reference: nn.Module | None = None) -> None:
        self.beta = check_number("beta", beta, above=0)
        if not (reference is None or isinstance(reference, nn.Module)):
            raise TypeError(f"reference must be a torch.nn.Module or None, got {reference!r}.")
        self.reference, self.weight_copies = reference, int(reference is None)

    def prepare(self, network: nn.Module, trial: TrialPasses, *, scores_outputs: bool) -> None:
        if scores_outputs:
            raise InputError(_NO_OUTPUTS)
        self._network = network
        if self.reference is None:
            self.state = self._first_weights = FirstWeights(network, _answer_logprobs)
            self.has_collectives = self._first_weights.is_sharded
            return
        trained = {parameter for parameter in network.parameters() if parameter.requires_grad}
        if self.reference is network or not trained.isdisjoint(self.reference.parameters()):
            raise InputError(
                "DPO's reference shares weights with the network, and would train along with it. "
                "Leave reference out, to compare with the network as the run began."
            )
        device = next(network.parameters()).device
        if any(parameter.device != device for parameter in self.reference.parameters()):
            self.reference.to(device)

    def before_step(self) -> None:
        if self._first_weights is not None:
            self._first_weights.before_step()

    def around_passes(self) -> contextlib.AbstractContextManager[Any]:
        return _without_dropout(filter(None, (self._network, self.reference)))

    def training_pass(
        self, runner: TrainingRunner, batch: Any, keep_outputs: bool, reads: bool = False
    ) -> PassResult:
        margins, watch = self.forward(runner, batch), LossWatch()
        with watch if reads else contextlib.nullcontext():
            result = self.score(runner, margins, batch)
        return result._replace(parts=watch.parts_of(result.terms)) if reads else result

    def forward(self, runner: Runner, batch: Any) -> Tensor:
        _check_pairs(batch)
        with self.around_passes():
            with torch.no_grad():  # First, so that its memory is free again for the other pass.
                of_reference = self._of_reference(runner, batch)
            ratios = runner.call(_answer_logprobs, batch)[0] - of_reference
        return self.beta * (ratios[0] - ratios[1])

    def _of_reference(self, runner: Runner, batch: Any) -> Tensor:
        if self._first_weights is not None:
            return self._first_weights.call(runner, batch)
        return runner.call(self._of_given_reference, batch)[0]

    def _of_given_reference(self, network: nn.Module, batch: Any) -> Tensor:
        return _answer_logprobs(network if self.reference is None else self.reference, batch)

    def score(self, runner: Runner, output: Any, batch: Any) -> PassResult:
        log("margin", output)
        log("accuracy", output > 0)
        return PassResult({UNNAMED: -F.logsigmoid(output).mean()})

    def prediction(self, output: Any) -> Any:
        raise InputError(_NO_OUTPUTS)


def _answer_logprobs(network: nn.Module, batch: Any) -> Tensor:
    """Return the log-probabilities of the chosen and the rejected answers, in shape (2, pairs)."""
    chosen = token_logprobs(network, batch["chosen"]).sum(1)
    return torch.stack([chosen, token_logprobs(network, batch["rejected"]).sum(1)])


def _check_pairs(batch: Any) -> None:
    if not isinstance(batch, Mapping) or not all(side in batch for side in _SIDES):
        got = f"the keys {list(batch)}" if isinstance(batch, Mapping) else describe(batch)
        raise InputError(f"DPO needs batches of {{'chosen': ..., 'rejected': ...}}, got {got}.")
    chosen, rejected = (len(check_causal_batch(f"batch[{s!r}]", batch[s])) for s in _SIDES)
    if chosen != rejected:
        raise InputError(
            f"DPO needs a rejected answer for each chosen answer, but a batch has {chosen} chosen "
            f"and {rejected} rejected."
        )


@contextlib.contextmanager
def _without_dropout(roots: Iterable[nn.Module]) -> Iterator[None]:
    """Put the modules in eval mode inside the block, without ending Hugging Face's checkpointing.

    Hugging Face's layers recompute their activations only in train mode. So the layers for which
    that is turned on are wrapped to do it in eval mode.
    """
    training = [module for root in roots for module in root.modules() if module.training]
    layers = (module for module in training if _is_checkpointed_layer(module))
    wrappers = WrappedForwards({m: [functools.partial(_checkpointed, m)] for m in layers})
    try:
        for module in training:
            module.training = False
        with wrappers.applied():
            yield
    finally:
        for module in training:
            module.training = True


def _is_checkpointed_layer(module: nn.Module) -> bool:
    is_on = bool(vars(module).get("gradient_checkpointing"))
    return is_on and any(k.__name__ == "GradientCheckpointingLayer" for k in type(module).__mro__)


def _checkpointed(layer: Any, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return layer._gradient_checkpointing_func(functools.partial(forward, **kwargs), *args)
