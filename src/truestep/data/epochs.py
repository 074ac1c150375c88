"""Reading a sampler or a stream epoch by epoch, and what a checkpoint records about it."""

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
from truestep.data.identity import DataIdentity
from truestep.data.snapshot import DataSnapshot
from truestep.data.states import States, is_stateful_stream, pass_from, states_of

STATELESS_SAMPLERS = (
    DistributedSampler,
    RandomSampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)
"""The samplers in which an epoch changes nothing but the state of a random generator."""


@dataclasses.dataclass(frozen=True)
class EpochReader:
    """A sampler or a stream of the user's, with the function that reads one epoch of it.

    Attributes:
        data: The sampler or stream.
        read: Calls `set_epoch` on the data, and returns an iterator over that epoch's items.
        loads_samples: True for a stream. False if reading is cheap, as a sampler's indices are.
        is_presharded: Whether each rank has different data.
        identity: Fingerprints of the loader's train/validation splits and of its datasets'
            contents, taken before training.
        fingerprinted: Returns the part of an item from which the order's fingerprint is made.
        ignored: An object inside `data` that has no effect on the order, such as a sampler's
            dataset.
    """

    data: Any
    read: Callable[[int], Iterator[Any]]
    loads_samples: bool
    is_presharded: bool
    identity: DataIdentity
    fingerprinted: Callable[[Any], Any] = lambda item: item
    ignored: Any = None

    def read_from(self, states: States, epoch: int) -> Iterator[Any]:
        """Restore the data's generators and `state_dict`s from `states`, and iterate `epoch`."""
        return pass_from(self.data, states, functools.partial(self.read, epoch))

    def states(self) -> States:
        """Return the current states of the data's generators and stateful streams."""
        return states_of(self.data, streams=self.loads_samples)

    def snapshot(self) -> DataSnapshot:
        return DataSnapshot(self.data, self._is_constant)

    def snapshot_without_streams(self) -> DataSnapshot:
        """Return a `DataSnapshot` of the data, leaving out each stream that has a `state_dict`.

        A change that this snapshot detects is therefore one that a checkpoint does not save.
        """
        return DataSnapshot(
            self.data, lambda part: self._is_constant(part) or is_stateful_stream(part)
        )

    def _is_constant(self, part: Any) -> bool:
        return part is self.ignored or type(part) in STATELESS_SAMPLERS

    def next_fingerprint(self, fingerprint: int, place: int, item: Any) -> int:
        """Return the epoch's running `fingerprint`, updated with its `item` at index `place`.

        To keep this cheap, only items at a few indices are hashed: see `is_milestone`.
        """
        if not is_milestone(place, place + 1):
            return fingerprint
        return quick_fingerprint(self.fingerprinted(item), fingerprint)


@dataclasses.dataclass
class DataRecord:
    """What a checkpoint holds about the training data, so that a resume gets the same order.

    Entries are keyed by epoch, so they stay valid if prefetching has already begun the next epoch.

    Attributes:
        first: The epoch in which training on this data began.
        changing: The path of an attribute that reading an epoch changes, and that no saved state
            covers. If there is one, a resume must read the earlier epochs again.
        states: The data's states at the start of each epoch. Only the first and the latest are
            kept.
        fingerprints: The fingerprint of the order of each of the latest complete epochs.
        worker_states: For the latest epochs, the states with which each persistent worker began.
        divisions: An entry for each change of the batch size or the samples per step: the epoch and
            sample index at which it took effect, then the fields of the new `Division`.
        marks: Fingerprints of the data's splits and contents, from `DataIdentity.marks`.
        batches: The length of a batch sampler that has the same length in every epoch.
    """

    first: int
    changing: str | None = None
    states: dict[int, States] = dataclasses.field(default_factory=dict)
    fingerprints: dict[int, int] = dataclasses.field(default_factory=dict)
    worker_states: dict[int, list[States]] = dataclasses.field(default_factory=dict)
    divisions: list[list[Any]] = dataclasses.field(default_factory=list)
    marks: dict[str, Any] = dataclasses.field(default_factory=dict)
    batches: int | None = None

    def note_batches(self, batches: int) -> None:
        """Drop the fingerprints if the batch sampler's length shows that it has been resized."""
        if self.batches not in (None, batches):
            self.fingerprints.clear()

    def note_division(self, epoch: int, place: int, division: Sequence[Any]) -> None:
        """Record that the batch and step sizes in `division` apply from a point in training on.

        That point is sample index `place` of `epoch`. Any later entries are dropped.
        """
        self.divisions = [each for each in self.divisions if each[:2] < [epoch, place]]
        if not self.divisions or self.divisions[-1][2:] != list(division):
            self.divisions.append([epoch, place, *division])

    def copy(self) -> "DataRecord":
        return DataRecord(**{name: copy.copy(value) for name, value in vars(self).items()})

    def forget_before(self, epoch: int) -> None:
        """Drop the states and fingerprints of epochs before `epoch`, except the epoch `first`."""
        tables: list[dict[int, Any]] = [self.states, self.fingerprints, self.worker_states]
        for table in tables:
            for old in [each for each in table if self.first != each < epoch]:
                del table[old]


def replay(reader: EpochReader, record: DataRecord, numbers: Iterable[int]) -> bool:
    """Read the epochs `numbers` and discard their items, to advance the data's state.

    Returns whether each epoch had the fingerprint that `record` holds for it, if it holds one.
    """
    is_same = True
    for epoch in numbers:
        fingerprint = 0
        for place, item in enumerate(reader.read_from(record.states.get(epoch, {}), epoch)):
            fingerprint = reader.next_fingerprint(fingerprint, place, item)
        is_same &= record.fingerprints.get(epoch, fingerprint) == fingerprint
    return is_same
