"""The sink: the whole step captured as a CUDA graph, and replayed with one call from the host."""

import dataclasses
import logging
import random
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from truestep._support import private
from truestep.parallel.ranks import Work
from truestep.step.step import Step

logger = logging.getLogger("truestep")

Run = Callable[[Work, Callable[[], None]], tuple[Tensor, Any]]

WARM_UP = 3
"""Eager steps on a shape before it is captured. They create the optimizers' state."""

MOST_GRAPHS = 4
"""Each graph keeps the memory of a whole step. Further shapes run eagerly."""


def with_sink(step: Step) -> Run:
    if step.engine.ranks.device.type != "cuda":
        _say_why_not("CUDA graphs need a GPU")
    elif step.engine.ranks.size > 1:
        _say_why_not("the ranks exchange their counts on the host before each step")
    else:
        return Sink(step, CudaGraph)
    return step


def _say_why_not(reason: str) -> None:
    logger.warning("sink=True: steps run eagerly, because %s.", reason)


class CudaGraph:
    """A recording of the kernels that `run` launches. Making it runs none of them."""

    def __init__(self, run: Callable[[], Any]) -> None:
        self._graph = torch.cuda.CUDAGraph()
        # Other threads, which pin batches or write checkpoints, may go on using CUDA.
        with torch.cuda.graph(self._graph, capture_error_mode="thread_local"):
            self._result = run()

    def replay(self) -> Any:
        self._graph.replay()
        return self._result


@dataclasses.dataclass
class _Capture:
    graph: Any
    inputs: list[Tensor]


class Sink:
    """Replays a graph only while all that the capture took as constant stays as it was.

    Dropout needs no care: a replay reads the seed of the CUDA generator, which was set for this
    step as it would be in eager mode. Rates, scale and counters are tensors that it reads.
    """

    def __init__(self, step: Step, record: Callable[[Callable[[], Any]], Any]) -> None:
        self._step, self._record = step, record
        self._constants: Any = None
        self._sightings: dict[Any, int] = {}
        self._captures: dict[Any, _Capture] = {}
        self._given_up = False

    def __call__(self, work: Work, reseed: Callable[[], None]) -> tuple[Tensor, Any]:
        if self._given_up or not work.batches:
            return self._step(work, reseed)
        if (constants := self._read_constants()) != self._constants:
            self._constants = constants
            self._sightings.clear()
            self._captures.clear()

        leaves, layout = tree_flatten(self._as_tensors(work))
        tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
        if not all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves):
            self._give_up("a batch holds an object other than tensors, numbers and text")
            return self._step(work, reseed)
        shape = (str(layout), *map(_signature, leaves))
        capture = self._captures.get(shape)
        if capture is None:
            if len(self._captures) == MOST_GRAPHS or self._count(shape) <= WARM_UP:
                return self._watched(work, reseed)
            capture = self._capture(leaves, layout, reseed)
            if capture is None:
                return self._step(work, reseed)
            self._captures[shape] = capture
        private.foreach_copy_(capture.inputs, tensors)
        # The next replay overwrites the graph's own results.
        return tree_map_only(Tensor, Tensor.clone, capture.graph.replay())

    def _count(self, shape: Any) -> int:
        if len(self._sightings) > 1000:
            self._sightings.clear()
        self._sightings[shape] = self._sightings.get(shape, 0) + 1
        return self._sightings[shape]

    def _as_tensors(self, work: Work) -> dict[str, Any]:
        """The fields of `work`, with the counts that change from step to step as tensors."""
        device = self._step.engine.ranks.device

        def tensor(count: Tensor | float) -> Tensor:
            if isinstance(count, Tensor):
                return count.double()
            return torch.full((), count, dtype=torch.float64, device=device)

        counts = {
            "shares": list(map(tensor, work.shares)),
            "total_weight": tensor(work.total_weight),
        }
        # The last two are read only by optimizers that decide on the host.
        return vars(work) | counts | {"share_of_item": 1.0, "own_weight": 1.0}

    def _read_constants(self) -> Any:
        step = self._step
        groups = [group for o in step.update.optimizers for group in o.param_groups]
        return (
            step.version,
            step.forward.layout.channels_last,
            [id(optimizer.state) for optimizer in step.update.optimizers],
            [module.training for module in step.forward.modules()],
            [p.data_ptr() for group in groups for p in group["params"]],
            [{k: v for k, v in group.items() if k not in ("params", "lr")} for group in groups],
        )

    def _watched(self, work: Work, reseed: Callable[[], None]) -> tuple[Tensor, Any]:
        """An eager step, which shows whether a replay would leave out something that matters."""
        device = self._step.engine.ranks.device
        before = _host_randomness(device)
        result = self._step(work, reseed)
        if self._step.needs_host:
            self._give_up("the optimizer or the scheduler decides on the host")
        elif _host_randomness(device) != before:
            self._give_up("the network draws random numbers on the host")
        return result

    def _capture(
        self, leaves: list[Any], layout: Any, reseed: Callable[[], None]
    ) -> _Capture | None:
        leaves = [leaf.clone() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
        work = Work(**tree_unflatten(leaves, layout))
        try:
            graph = self._record(lambda: self._step(work, lambda: None))
        except RuntimeError as error:
            self._give_up(f"it can't be captured ({str(error).strip().splitlines()[0]})")
            graph = None
        reseed()
        return graph and _Capture(graph, [leaf for leaf in leaves if isinstance(leaf, Tensor)])

    def _give_up(self, reason: str) -> None:
        self._given_up = True
        self._captures.clear()
        _say_why_not(reason)


def _signature(leaf: Any) -> Any:
    return (leaf.shape, leaf.stride(), leaf.dtype) if isinstance(leaf, Tensor) else leaf


def _host_randomness(device: torch.device) -> Any:
    """The state of every generator but the device's own."""
    numpy: Any = np.random.get_state()
    cpu = device.type != "cpu" and torch.get_rng_state().numpy().tobytes()
    return random.getstate(), numpy[1].tobytes(), numpy[2], cpu
