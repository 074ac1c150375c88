"""A sampler or a stream as a sequence of passes, and what a checkpoint holds of them."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from torch.utils.data import (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from truestep.data.fingerprints import is_milestone, quick_fingerprint
from truestep.data.snapshot import Snapshot
from truestep.data.states import States, keeps_own_place, pass_from, states_of

PYTORCHS_SAMPLERS = (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
"""A pass changes nothing in these but a generator."""


@dataclasses.dataclass(frozen=True)
class Epochs:
    """A sampler or a stream, as a sequence of passes.

    Attributes:
        read: Gives an epoch's items, having told the data which epoch it is.
        loads_samples: False if a pass costs little, as a sampler's does.
        fingerprinted: The part of an item that shows the order.
        ignored: Something that the data holds, but that has no say in the order.
    """

    data: Any
    read: Callable[[int], Iterator[Any]]
    loads_samples: bool
    is_own_share: bool
    fingerprinted: Callable[[Any], Any] = lambda item: item
    ignored: Any = None

    def read_from(self, states: States, epoch: int) -> Iterator[Any]:
        return pass_from(self.data, states, functools.partial(self.read, epoch))

    def states(self) -> States:
        return states_of(self.data, streams=self.loads_samples)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.data, self._is_constant)

    def snapshot_of_the_unsaved(self) -> Snapshot:
        """Of what no `state_dict` answers for."""
        return Snapshot(self.data, lambda part: self._is_constant(part) or keeps_own_place(part))

    def _is_constant(self, part: Any) -> bool:
        return part is self.ignored or type(part) in PYTORCHS_SAMPLERS

    def folded(self, fingerprint: int, place: int, item: Any) -> int:
        if not is_milestone(place, place + 1):
            return fingerprint
        return quick_fingerprint(self.fingerprinted(item), fingerprint)


@dataclasses.dataclass
class Record:
    """What a checkpoint holds of the data. It is by epoch, so reading ahead does it no harm.

    Attributes:
        first: The epoch in which training on this data began.
        changing: The path of something in the data that a pass has changed, and no state holds.
        states: As each epoch began. Only the first and the latest are kept.
        fingerprints: Of the latest whole passes.
        worker_states: As the latest epochs began, those of each persistent worker's stream.
        divisions: Each epoch and place from which steps had another size, and that `Division`.
    """

    first: int
    changing: str | None = None
    states: dict[int, States] = dataclasses.field(default_factory=dict)
    fingerprints: dict[int, int] = dataclasses.field(default_factory=dict)
    worker_states: dict[int, list[States]] = dataclasses.field(default_factory=dict)
    divisions: list[list[Any]] = dataclasses.field(default_factory=list)

    def note_division(self, epoch: int, place: int, division: Sequence[Any]) -> None:
        self.divisions = [each for each in self.divisions if each[:2] < [epoch, place]]
        if not self.divisions or self.divisions[-1][2:] != list(division):
            self.divisions.append([epoch, place, *division])

    def copy(self) -> "Record":
        return Record(**{name: copy.copy(value) for name, value in vars(self).items()})

    def forget_before(self, epoch: int) -> None:
        tables: list[dict[int, Any]] = [self.states, self.fingerprints, self.worker_states]
        for table in tables:
            for old in [each for each in table if self.first != each < epoch]:
                del table[old]


def replay(epochs: Epochs, record: Record, numbers: Iterable[int]) -> bool:
    """Read those epochs for nothing. Whether each was as before, where that is known."""
    is_same = True
    for epoch in numbers:
        fingerprint = 0
        for place, item in enumerate(epochs.read_from(record.states.get(epoch, {}), epoch)):
            fingerprint = epochs.folded(fingerprint, place, item)
        is_same &= record.fingerprints.get(epoch, fingerprint) == fingerprint
    return is_same
