"""Opening the user's data for this run's ranks, seed and accumulation."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from truestep.data.delivery import open_source
from truestep.data.source import BatchSource, ShardSpec
from truestep.options import Options
from truestep.parallel.ranks import Ranks

EvalSources = BatchSource | dict[str, BatchSource]


class Sources:
    """Makes a `BatchSource` of what the user passes as data. `option` names it in errors."""

    def __init__(self, options: Options, ranks: Ranks) -> None:
        self._options, self._ranks = options, ranks
        self._spec = ShardSpec(options.seed, ranks.device, ranks.rank, ranks.size)

    def for_training(self, option: str, data: Any) -> BatchSource:
        accumulation = self._options.gradient_accumulation_steps
        spec = dataclasses.replace(self._spec, accumulation=accumulation)
        return open_source(option, data, spec, self._options.data_is_sharded)

    def for_evaluation(self, option: str, data: Any) -> EvalSources:
        if isinstance(data, Mapping):
            return {name: self._one_set(f"{option}[{name!r}]", v) for name, v in data.items()}
        return self._one_set(option, data)

    def _one_set(self, option: str, data: Any) -> BatchSource:
        spec = dataclasses.replace(self._spec, training=False)
        return open_source(option, data, spec, self._options.data_is_sharded)


def count_steps(source: BatchSource, epochs: int, ranks: Ranks) -> int | None:
    """How many steps that many epochs have, or None for data without a length."""
    counts = (
        [source.count_steps(0)] * epochs
        if source.steady
        else list(map(source.count_steps, range(epochs)))
    )
    shares = ranks.gather(counts) if source.spec.own_share_of is not None else [counts]
    if any(None in share for share in shares):
        return None
    return sum(max(epoch) for epoch in zip(*shares, strict=True))
