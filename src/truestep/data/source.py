"""What every source of batches gives the trainer, and how a step's samples are divided."""

import copy
import dataclasses
import itertools
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any

from truestep._support.samples import CannotSplit, count_samples
from truestep.data.epochs import Epochs
from truestep.data.memory import DataMemory
from truestep.data.parts import epoch_takers
from truestep.data.transforms import Transform
from truestep.devices import HOST, Device
from truestep.devices.randomness import RunSeed, Seeds, preserved

Cursor = dict[str, Any]
"""A place in an epoch, in plain values. Empty at its start."""


SamplePool = Callable[[Sequence[int]], Any]
"""Makes a batch of the samples at those places among a rank's own in a step."""


@dataclasses.dataclass
class StepBatches:
    """This rank's batches for one step.

    Attributes:
        cursor: Where the epoch stands after this step.
        last: Whether this rank's epoch is known to end with it.
        seeds: For a `Transformed` dataset, the seed of each batch's first sample.
        fingerprint: Of the whole step's data, where every rank reads all of it.
        sizes: How many samples each batch has. The loader knows that where it drew them, and
            otherwise they are counted in the batches.
        pool: Where the loader can make other batches of the step's samples.
        is_stacked: Whether the default collate function made them, with a row for each sample.
        is_cut: Whether some batch is smaller than the user made it, or asked for.
        complete_cursor: Adds to `cursor` what a resume needs and only reading on can show.
            Returns whether the data has turned out to end with this step.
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
    complete_cursor: Callable[[], bool] | None = None

    def __post_init__(self) -> None:
        self.sizes_are_known = bool(self.sizes)
        self.sizes = self.sizes or list(map(count_samples, self.batches))
        self.loaded = self.batches


@dataclasses.dataclass(frozen=True)
class ShardSpec:
    """Which of a step's batches this rank gets. Data that is its own share has one rank."""

    run_seed: RunSeed
    device: Device
    rank: int = 0
    ranks: int = 1
    accumulation: int = 1
    training: bool = True
    own_share_of: int | None = None
    """The rank whose own share the data is, if it is one."""
    samples: int | None = None
    """How many a full step has. `accumulation` then plays no part."""

    @property
    def seed(self) -> int:
        return self.run_seed.value

    @property
    def batches(self) -> int:
        """How many batches a full step has."""
        return self.ranks * self.accumulation

    def samples_in_step(self, batch_size: int) -> int:
        return self.samples or batch_size * self.batches

    def for_workers(self) -> "ShardSpec":
        """Without the device, whose streams can't be pickled for a worker that is not forked."""
        return dataclasses.replace(self, device=HOST)

    def own(self, batches: Sequence[Any]) -> list[Any]:
        return list(batches[self.rank :: self.ranks])

    def seeds(self, use: str, epoch: int, *more: int) -> Seeds:
        share = () if self.own_share_of is None else ("share", self.own_share_of)
        return Seeds(self.seed, use, epoch if self.training else "eval", *share, *more)


def sample_pool(load: Callable[[int], Any], collate: Callable[[list[Any]], Any]) -> SamplePool:
    """Each sample is loaded once, when a batch first needs it."""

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
    """The places from `start` to `end`, evenly over the fewest batches that hold them.

    As far as there are places, each of `ranks` gets the same number of batches.
    """
    count = min(-(-(end - start) // (batch_size * ranks)) * ranks, end - start)
    cuts = [start + -(-(end - start) * i // count) for i in range(count + 1)] if count else []
    return [range(a, b) for a, b in itertools.pairwise(cuts)]


def steps_in(units: int, per_step: int, drop_last: bool) -> int:
    return units // per_step if drop_last else -(-units // per_step)


class BatchSource:
    """The user's data, as a sequence of steps that can be entered at any cursor.

    Attributes:
        ordered_by: The object of the user's that decides the order: a sampler, or a stream.
    """

    transform: Transform | None = None
    batch_size: int | None = None
    """That of a loader from whose samples the steps are made."""
    shuffles = False
    """Whether its order is random, and so follows from the trainer's seed."""
    steady = True
    """Whether every epoch has the same number of steps."""
    may_be_read_ahead = False
    """Whether workers read it, where neither the network nor a hook can change what it gives."""

    def __init__(self, ordered_by: Any, spec: ShardSpec, memory: DataMemory) -> None:
        self.ordered_by, self.spec, self._memory = ordered_by, spec, memory

    def count_steps(self, epoch: int) -> int | None:
        """How many steps an epoch has, if that can be known without reading it."""
        raise NotImplementedError

    def steps(self, epoch: int, cursor: Cursor) -> Generator[StepBatches, None, None]:
        """The rest of an epoch, from the cursor on."""
        if self.spec.training:
            self._memory.told = self._epoch_takers(), epoch
        try:
            yield from self._steps(epoch, cursor)
        finally:
            if not self.spec.training:
                self._set_trainings_epoch()

    def describe(self, epoch: int, cursor: Cursor) -> dict[str, Any]:
        """Facts in which ranks that hold the same data agree."""
        return {}

    def close(self) -> None:
        """Stop any workers that outlive an epoch."""
        if self.spec.training:
            self._memory.pause()

    def _steps(self, epoch: int, cursor: Cursor) -> Iterator[StepBatches]:
        raise NotImplementedError

    def _outer_parts(self) -> list[Any]:
        """Where to start looking for a `set_epoch`."""
        return [self.ordered_by]

    def _epoch_takers(self) -> list[Any]:
        return epoch_takers(self._outer_parts())

    def _set_epoch(self, epoch: int) -> None:
        set_epoch_of(self._epoch_takers(), epoch, self.spec.seed)

    def _set_trainings_epoch(self) -> None:
        """A dataset may be shared with training, as the two subsets of one split are."""
        told, epoch = self._memory.told
        shared = set(map(id, told))
        set_epoch_of([p for p in self._epoch_takers() if id(p) in shared], epoch, self.spec.seed)

    def _epochs(self, read: Callable[[int], Iterator[Any]], **more: Any) -> Epochs:
        """`read(epoch)` gives a pass of `ordered_by`."""

        def told_and_read(epoch: int) -> Iterator[Any]:
            self._set_epoch(epoch)
            return read(epoch)

        is_own_share = self.spec.own_share_of is not None
        return Epochs(self.ordered_by, told_and_read, is_own_share=is_own_share, **more)

    def _read(self, epochs: Epochs, epoch: int, cursor: Cursor) -> Iterator[Any]:
        if not self.spec.training:
            return epochs.read(epoch)
        return self._memory.read(epochs, epoch, is_resumed=bool(cursor))


def set_epoch_of(takers: Sequence[Any], epoch: int, seed: int) -> None:
    """A `set_epoch` may draw, and then draws the same on every rank and in every worker."""
    if takers:
        with preserved():
            Seeds(seed, "set_epoch", epoch).apply(0)
            for taker in takers:
                taker.set_epoch(epoch)


def with_last(items: Iterator[Any]) -> Iterator[tuple[Any, bool]]:
    """Each item, and whether it is the last. Reads one ahead."""
    end = object()
    item = next(items, end)
    while item is not end:
        following = next(items, end)
        yield item, following is end
        item = following
