"""Batches from a `DataLoader` over a `Mixture`."""

import copy
import functools
import logging
from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader

from truestep.data.indexed import IndexedSource
from truestep.data.interleaving import Interleaving, Stage
from truestep.data.memory import DataMemory
from truestep.data.mixture import Mixture, stage_of
from truestep.data.order import EpochOrder
from truestep.data.source import Cursor, ShardSpec, StepBatches
from truestep.data.transforms import Transformed
from truestep.errors import InputError

logger = logging.getLogger("truestep")


class MixedSource(IndexedSource):
    """The `BatchSource` for a `Mixture`: one endless epoch, whose keys are an `Interleaving`.

    The saved position (the cursor) also has "stages": the first `Stage` of the order, and another
    for each time that training went on with other weights or sources.
    """

    is_endless = True

    def __init__(self, loader: DataLoader[Any], spec: ShardSpec, memory: DataMemory) -> None:
        super().__init__(loader, spec, memory)
        dataset = loader.dataset
        mixture = dataset.dataset if isinstance(dataset, Transformed) else dataset
        if not isinstance(mixture, Mixture):
            raise InputError(
                f"The dataset {type(dataset).__name__} has the length of a Mixture, which is "
                "endless. Give the DataLoader the Mixture itself, and wrap its sources instead."
            )
        if not spec.training:
            raise InputError(
                "A Mixture is endless, so it can't be evaluated or predicted. To score each "
                "source, pass a dict of loaders: {name: DataLoader(dataset, ...), ...}."
            )
        if not self._order.takes_all:
            raise InputError(
                "A Mixture decides the order of its samples, and the trainer divides them among "
                f"the ranks. Remove the loader's {type(self._order.sampler).__name__}."
            )
        self._mixture, self.shuffles = mixture, True

    def continued(self, order: EpochOrder, epoch: int, cursor: Cursor) -> EpochOrder:
        order = copy.copy(order)
        seeds = functools.partial(self.spec.seeds, "order", epoch)
        order.keys = Interleaving(self._stages(cursor), seeds)
        return order

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        stage = self._stages(cursor)[-1]
        facts = {"the mixture's shares": stage.shares, "the sources' lengths": stage.lengths}
        return facts | super().describe(epoch, cursor)

    def _stages(self, cursor: Cursor) -> list[Stage]:
        """Return the stages up to `cursor`, and a new stage from there if the mixture differs."""
        stages, place = (
            [Stage(**each) for each in cursor.get("stages", ())],
            cursor.get("samples", 0),
        )
        if not stages:
            return [stage_of(self._mixture, place, {})]
        last = stages[-1]
        new = stage_of(self._mixture, place, last.positions_at(place))
        return (
            stages if (new.shares, new.lengths) == (last.shares, last.lengths) else [*stages, new]
        )

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        stages = self._stages(cursor)
        if len(stages) > len(cursor.get("stages", stages)) and self.spec.rank == 0:
            _announce(*stages[-2:])
        saved = [stage.as_values() for stage in stages]
        for step in super()._steps(epoch, cursor):
            step.cursor["stages"] = saved
            yield step


def _announce(old: Stage, new: Stage) -> None:
    """Log how the mixture of the `new` stage differs from the mixture before it."""
    if old.shares != new.shares:
        logger.warning(
            "The shares of the mixture's samples change from %s to %s. Each source goes on where "
            "it stopped.",
            *(", ".join(f"{n} {100 * s:.3g}%" for n, s in e.shares.items()) for e in (old, new)),
        )
    for name, length in new.lengths.items():
        if (before := old.lengths.get(name, length)) != length:
            logger.warning(
                "The mixture's source %r had %d samples, and has %d. %s",
                name,
                before,
                length,
                "The further samples join its next pass."
                if length > before
                else "It begins a new pass, so some samples come again early.",
            )
