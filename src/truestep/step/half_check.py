"""Finding the sharded weights that can be gathered in half precision with the same result."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tree import tensors_in
from truestep.data.source import StepBatches
from truestep.model.objectives.base import BaseObjective
from truestep.parallel.engine import Engine
from truestep.step.trials import TrialPass, Trials

logger = logging.getLogger("truestep")


class HalfCheck(Stateful):
    """Finds the sharded weights that can be all-gathered in half precision with the same result.

    Those are the weights that the network uses only after a cast to half, unlike a norm's weight, a
    table of embeddings or a layer that the user runs in fp32. One extra forward pass watches how
    each weight is used, and a second checks that the loss stays the same.
    """

    def __init__(self, engine: Engine, trials: Trials) -> None:
        self._trials = trials
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self.needs_check = engine.half_gathering is not None

    def run(self, objectives: Sequence[BaseObjective], data: StepBatches) -> list[TrialPass]:
        """Choose the weights to gather in half. Every rank must call this.

        Returns each objective's pass with fp32 weights, which `Trials.run` can reuse to find what
        the loss is the mean of.
        """
        gathering, trials = self._engine.half_gathering, self._trials
        assert gathering is not None
        batches = trials.batches(data, halved=False)
        batch = data.batches[0] if batches is None else batches.single
        watch = _WeightWatch(gathering.whole_parameters(), self._model.precision.dtype)
        usual = [trials.run_pass(objective, batch, True, watch) for objective in objectives]
        cast, other = zip(*self._ranks.gather((watch.cast, watch.other)), strict=True)
        gathering.choose(set().union(*cast) - set().union(*other))
        in_half = [trials.run_pass(each, batch, True, gathering.applied()) for each in objectives]
        if not all(self._ranks.gather(all(map(_have_same_loss, usual, in_half)))):
            gathering.choose(())
            if self._ranks.rank == 0:
                logger.warning(
                    "Sharded gathers all weights in fp32, which may take more memory, since a "
                    "trial pass did not give the same loss with half ones."
                )
        self.needs_check = False
        return usual

    def shared_state(self) -> dict[str, Any]:
        gathering = self._engine.half_gathering
        return (
            {} if gathering is None or self.needs_check else {"gathered_in_half": gathering.chosen}
        )

    def restore(self, saved: SavedState) -> None:
        if (gathering := self._engine.half_gathering) is not None:
            names = saved.entries.get("gathered_in_half")
            is_stale = any(
                key.startswith(("amp_", "keep_batchnorm")) for key in saved.changed_options
            )
            self.needs_check = names is None or is_stale
            gathering.choose(() if self.needs_check else set(names))  # type: ignore[arg-type]


def _have_same_loss(first: TrialPass, second: TrialPass) -> bool:
    if first.result is None or second.result is None:
        return False
    terms, others = first.result.terms, second.result.terms
    return terms.keys() == others.keys() and all(
        torch.allclose(term.float(), others[name].float(), 1e-4, 0, equal_nan=True)
        for name, term in terms.items()
    )


class _WeightWatch(private.TorchDispatchMode):
    """A dispatch mode that collects weights' names: in `cast` if cast to half, else in `other`.

    A weight that is used in both ways is in both sets.
    """

    supports_higher_order_operators = True

    def __init__(self, weights: Mapping[str, Tensor], half: torch.dtype) -> None:
        super().__init__()
        self._names, self._half = {weight: name for name, weight in weights.items()}, half
        self.cast: set[str] = set()
        self.other: set[str] = set()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in tensors_in((args, kwargs)):
            if (name := self._names.get(tensor)) is None:
                continue
            if getattr(func, "is_view", False):
                self._names |= dict.fromkeys(tensors_in(result), name)
            elif (
                getattr(func, "overloadpacket", None) is private.TO_COPY
                and result.dtype == self._half
            ):
                self.cast.add(name)
            else:
                self.other.add(name)
        return result
