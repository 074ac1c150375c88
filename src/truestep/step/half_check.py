"""Which weights of a sharded network can be gathered in half, without a change to the result."""

import contextlib
import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from truestep._support import private
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tree import map_tensors, tensors_in
from truestep.model.objectives.base import PassResult
from truestep.parallel.engine import Engine
from truestep.step.trials import Trials

logger = logging.getLogger("truestep")

Run = Callable[[Any], list[PassResult]]


class HalfCheck(Stateful):
    """Finds in a pass without a trace the weights that are used only as half copies.

    A norm's weight, a table of embeddings or a layer that the user runs in fp32 is not among them.
    """

    def __init__(self, engine: Engine, trials: Trials) -> None:
        self._trials = trials
        self._engine, self._model, self._ranks = engine, engine.model, engine.ranks
        self.needs_check = engine.half_gathering is not None

    def before_step(self, run: Run, batch: Any) -> None:
        """Every rank must call this."""
        gathering = self._engine.half_gathering
        assert gathering is not None
        watch = _WeightWatch(gathering.whole_parameters(), self._model.precision.dtype)
        usual = self._terms(run, batch, watch)
        cast, other = zip(*self._ranks.gather((watch.cast, watch.other)), strict=True)
        gathering.choose(set().union(*cast) - set().union(*other))
        in_half = self._terms(run, batch, gathering.applied())
        is_same = usual is not None and in_half is not None and usual.shape == in_half.shape
        is_same = is_same and torch.allclose(usual, in_half, 1e-4, 0, equal_nan=True)  # type: ignore[arg-type]
        if not all(self._ranks.gather(is_same)):
            gathering.choose(())
            if self._ranks.rank == 0:
                logger.warning(
                    "Sharded gathers all weights in fp32, which may take more memory, since a "
                    "trial pass without gradients did not give the same loss with half ones."
                )
        self.needs_check = False

    def _terms(
        self, run: Run, batch: Any, context: contextlib.AbstractContextManager[Any]
    ) -> Tensor | None:
        """None if the pass raises."""
        with self._trials.without_trace(), torch.no_grad(), context:
            try:
                results = run(map_tensors(Tensor.clone, batch))
            except Exception:
                return None
        return torch.stack([term.float() for result in results for term in result.terms.values()])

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


class _WeightWatch(private.TorchDispatchMode):
    """A dispatch mode that notes by name which weights are cast to half, and which used as is."""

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
            elif func.name() == "aten::_to_copy" and result.dtype == self._half:
                self.cast.add(name)
            else:
                self.other.add(name)
        return result
