"""The interface between a source of batches and the trainer, and how a step is divided."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple

from truestep._support.samples import CannotSplit, count_samples
from truestep.data.epochs import EpochReader
from truestep.data.identity import DataIdentity
from truestep.data.memory import DataMemory
from truestep.data.parts import parts_with_set_epoch
from truestep.data.transforms import Transform
from truestep.devices import HOST, Device
from truestep.devices.randomness import RunSeed, Seeds, preserved

Cursor = dict[str, Any]
"""A position in an epoch, as plain values. It is empty at the epoch's start."""


SamplePool = Callable[[Sequence[int]], Any]
"""A function that collates a new batch, from indices into this rank's samples of one step."""


@dataclasses.dataclass
class StepBatches:
    """This rank's batches for one step.

    Attributes:
        cursor: The position in the epoch after this step.
        last: Whether this rank's epoch is known to end with this step.
        seeds: For a `Transformed` dataset, the seed of each batch's first sample.
        fingerprint: A hash of all ranks' batches, if each rank reads them all and they are to be
            compared.
        sizes: The number of samples in each batch. If the source doesn't give them, they are
            counted from the batches, and `sizes_are_known` is False.
        pool: A function that collates a new batch from chosen samples of this step, or None if the
            samples are not available singly.
        is_transformed: Whether the transform of a `Transformed` dataset has been applied.
        is_stacked: Whether the default collate function made the batches, with a row for each
            sample.
        is_cut: Whether some batch is smaller than the user made it, or asked for.
        complete_cursor: For a stream with a `state_dict`, a function that adds a fingerprint of the
            next samples to `cursor`, for a resume to check. Its argument is whether it may read
            ahead to get them. It returns whether the data is known to end with this step. For a
            batch sampler, the function adds which samples are done.
        loaded: The batches as the loader made them, before they went to the device.
    """

    batches: list[Any]
    cursor: Cursor
    last: bool
    seeds: Sequence[int] = ()
    fingerprint: str | None = None
    sizes: Sequence[int] = ()
    pool: SamplePool | None = None
    is_transformed: bool = False
    is_stacked: bool = False
    is_cut: bool = False
    complete_cursor: Callable[[bool], bool] | None = None

    def __post_init__(self) -> None:
        self.sizes_are_known = bool(self.sizes)
        self.sizes = self.sizes or list(map(count_samples, self.batches))
        self.loaded = self.batches


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """The rule for which of a step's batches this rank gets, and for how they are seeded.

    Data that the user has already sharded is treated as the data of a single rank.
    """

    run_seed: RunSeed
    device: Device
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    training: bool = True
    presharded_rank: int | None = None
    """This process's real data rank if the user has already sharded the data, or else None."""
    samples: int | None = None
    """The number of samples in a full step, if it is set. `accumulation` is then ignored."""
    reproducible: bool = False
    """Whether a step's batches must not depend on the number of ranks."""

    @property
    def seed(self) -> int:
        return self.run_seed.value

    @property
    def batches(self) -> int:
        """The number of batches in a full step, over all ranks.

        With `samples`, a full step has a multiple of this number.
        """
        return 1 if self.reproducible and self.samples else self.ranks * self.accumulation

    def samples_in_step(self, batch_size: int) -> int:
        return self.samples or batch_size * self.batches

    def for_workers(self) -> "ShardSpec":
        """Return a copy for dataloader workers, with the CPU as its device.

        An accelerator's `Device` holds streams, which can't be pickled for a spawned worker.
        """
        return dataclasses.replace(self, device=HOST)

    def for_this_rank(self, batches: Sequence[Any]) -> list[Any]:
        """Return this rank's share of a step's batches, which are assigned round-robin.

        In a reproducible run they are consecutive, so that a rank can add up their gradients.
        """
        if not self.reproducible:
            return list(batches[self.rank :: self.ranks])
        start, stop = (-(-len(batches) * rank // self.ranks) for rank in (self.rank, self.rank + 1))
        return list(batches[start:stop])

    def short_step(self, start: int, end: int, batch_size: int) -> list[range]:
        """Divide the samples of a last step that is not full into batches.

        Training evens their sizes out, for BatchNorm. Evaluation keeps the loader's batches, which
        are the same on any number of ranks.
        """
        if self.training:
            return spread(start, end, batch_size)
        return [
            range(first, min(first + batch_size, end)) for first in range(start, end, batch_size)
        ]

    def seeds(self, use: str, epoch: int, *more: int | str) -> Seeds:
        """Return the random seeds for one purpose in `epoch`, such as "order" or "collate".

        Evaluation gets the same seeds in every epoch. Presharded data gets other seeds on each
        rank.
        """
        share = () if self.presharded_rank is None else ("share", self.presharded_rank)
        return Seeds(self.seed, use, epoch if self.training else "eval", *share, *more)


def sample_pool(load: Callable[[int], Any], collate: Callable[[list[Any]], Any]) -> SamplePool:
    """Return a function that collates a batch from the samples at the indices that it is given.

    Each sample is loaded with `load(index)` when it is first needed, and cached. Any error in
    loading or collating is raised as `CannotSplit`.
    """

    def batch_of(places: Sequence[int]) -> Any:
        try:
            return collate([copy.deepcopy(loaded(place)) for place in places])
        except Exception as error:  # The loader was never meant to put these samples together.
            raise CannotSplit from error

    def loaded(place: int) -> Any:
        if place not in samples:
            samples[place] = load(place)
        return samples[place]

    samples: dict[int, Any] = {}
    return batch_of


def spread(start: int, end: int, batch_size: int, ranks: int = 1) -> list[range]:
    """Divide `range(start, end)` evenly into the fewest ranges of at most `batch_size` indices.

    If there are enough indices, the number of ranges is rounded up to a multiple of `ranks`.
    """
    count = min(-(-(end - start) // (batch_size * ranks)) * ranks, end - start)
    cuts = [start + -(-(end - start) * i // count) for i in range(count + 1)] if count else []
    return [range(a, b) for a, b in itertools.pairwise(cuts)]


def steps_in(units: int, per_step: int, drop_last: bool) -> int:
    return units // per_step if drop_last else -(-units // per_step)


class RestOfEpoch(NamedTuple):
    """How many steps and samples are left in an epoch, at the current number of samples per step.

    Attributes:
        samples: The samples in the steps that are left, or None if only reading them would tell.
    """

    steps: int
    samples: int | None = None
    samples_done: int = 0


def rest_after(done: int, length: int, per_step: int, drop_last: bool) -> RestOfEpoch:
    """Return the steps and samples left after `done` of an epoch's `length` samples."""
    left = max(length - done, 0)
    steps = steps_in(left, per_step, drop_last)
    return RestOfEpoch(steps, min(left, steps * per_step), done)


class BatchSource:
    """The base class that turns the user's data into this rank's batches for each optimizer step.

    It can start in the middle of an epoch, from a saved position that is called a cursor.

    Attributes:
        ordered_by: The user's object that decides the order: a sampler, or a stream.
    """

    transform: Transform | None = None
    batch_size: int | None = None
    """The loader's batch size, if steps are made from single samples."""
    shuffles = False
    """Whether the order is random, and so follows from the trainer's seed."""
    steady = True
    """Whether every epoch has the same number of steps."""
    is_endless = False
    """Whether an epoch is known to have no end."""
    may_be_read_ahead = False
    """Whether workers read the data, so that neither the network nor a hook can affect it."""
    identity = DataIdentity(())
    """For training data, the fingerprints of what it held before any hook ran."""

    def __init__(self, ordered_by: Any, spec: ShardSpec, memory: DataMemory) -> None:
        self.ordered_by, self.spec, self._memory = ordered_by, spec, memory

    def count_steps(self, epoch: int) -> int | None:
        """Return the number of steps in an epoch, or None if only reading it would tell."""
        raise NotImplementedError

    def rest_of_epoch(self, epoch: int, cursor: Cursor) -> RestOfEpoch | None:
        """Return what is left of an epoch after `cursor`, or None if its length is unknown."""
        raise NotImplementedError

    def steps(self, epoch: int, cursor: Cursor) -> Generator[StepBatches, None, None]:
        """Yield the steps of an epoch, from `cursor` on."""
        if self.spec.training:
            self._memory.last_set_epoch = self._parts_with_set_epoch(), epoch
        try:
            yield from self._steps(epoch, cursor)
        finally:
            if not self.spec.training:
                self._set_trainings_epoch()

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        """Return named facts about the data, by which ranks check that they have the same data."""
        return {}

    def close(self) -> None:
        """Stop any workers that outlive an epoch."""
        if self.spec.training:
            self._memory.pause()

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        raise NotImplementedError

    def _outer_parts(self) -> list[Any]:
        """Return the objects in which to search for a `set_epoch` method."""
        return [self.ordered_by]

    def _parts_with_set_epoch(self) -> list[Any]:
        return parts_with_set_epoch(self._outer_parts())

    def _set_epoch(self, epoch: int) -> None:
        call_set_epoch(self._parts_with_set_epoch(), epoch, self.spec.seed)

    def _set_trainings_epoch(self) -> None:
        """Call `set_epoch` with training's epoch on the objects that training also uses.

        This undoes this source's own `set_epoch` calls. For example, a training and a validation
        subset share one dataset.
        """
        in_training, epoch = self._memory.last_set_epoch
        shared = set(map(id, in_training))
        call_set_epoch(
            [p for p in self._parts_with_set_epoch() if id(p) in shared], epoch, self.spec.seed
        )

    def _epoch_reader(self, read: Callable[[int], Iterator[Any]], **more: Any) -> EpochReader:
        """Return an `EpochReader` of `ordered_by` that calls `set_epoch` before `read(epoch)`."""

        def set_epoch_and_read(epoch: int) -> Iterator[Any]:
            self._set_epoch(epoch)
            return read(epoch)

        is_presharded = self.spec.presharded_rank is not None
        more |= {"is_presharded": is_presharded, "identity": self.identity}
        return EpochReader(self.ordered_by, set_epoch_and_read, **more)

    def _read(self, reader: EpochReader, epoch: int, cursor: Cursor) -> Iterator[Any]:
        if not self.spec.training:
            return reader.read(epoch)
        return self._memory.read(reader, epoch, is_resumed=bool(cursor))


def call_set_epoch(parts: Sequence[Any], epoch: int, seed: int) -> None:
    """Call `set_epoch(epoch)` on each object, seeded alike on every rank and in every worker."""
    if parts:
        with preserved():
            Seeds(seed, "set_epoch", epoch).apply(0)
            for part in parts:
                part.set_epoch(epoch)


def with_last(items: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Yield each item, and whether it is the last. This reads one item ahead."""
    end = object()
    item = next(items, end)
    while item is not end:
        following = next(items, end)
        yield item, following is end
        item = following
