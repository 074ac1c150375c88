"""Loading the batches of a map-style dataset, in a dataloader worker or in this process."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from truestep._support.generators import seed_generator
from truestep.data.parts import generators_in, parts_with_set_epoch
from truestep.data.source import ShardSpec, call_set_epoch
from truestep.data.transforms import Draws, Transformed


class BatchRequest(NamedTuple):
    """The dataset keys of one batch, with its first sample's index in the epoch, for seeding."""

    epoch: int
    first_place: int
    keys: list[Any]


class Fetcher(Dataset[Any]):
    """A dataset of batches: it loads and collates a `BatchRequest`, seeding each sample.

    Each dataloader worker gets a copy of it.

    Args:
        dataset: The loader's dataset, without any `Subset` and `Transformed` around it.

    Attributes:
        users_dataset: The loader's dataset, as `get_worker_info()` shows it to the user's code.
        epoch: The epoch last passed to the dataset's `set_epoch`. A persistent worker calls that
            again when a request has another epoch.
    """

    def __init__(self, loader: DataLoader[Any], dataset: Any, spec: ShardSpec) -> None:
        self.users_dataset = _without_transform(loader.dataset, dataset)
        self._dataset, self._spec = dataset, spec.for_workers()
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self.epoch = 0
        self._generators: list[Any] | None = None

    def begin(self, epoch: int) -> None:
        """Set the current epoch, and drop the cached list of the dataset's random generators."""
        self.epoch, self._generators = epoch, None

    def __getitem__(self, request: BatchRequest) -> Any:
        if request.epoch != self.epoch and get_worker_info() is not None:
            call_set_epoch(
                parts_with_set_epoch([self.users_dataset]), request.epoch, self._spec.seed
            )
            self.begin(request.epoch)
        samples = self.samples_of(request)
        self._spec.seeds("collate", request.epoch).apply(request.first_place)
        return self._collate(samples if self._batched else samples[0])

    def samples_of(self, request: BatchRequest) -> Any:
        """Return the request's samples, each loaded with the seeds of its index in the epoch."""
        if self._generators is None:
            self._generators = list(generators_in(self._dataset).values())
        seeds = self._spec.seeds("sample", request.epoch)
        generators = [
            (generator, self._spec.seeds("generator", request.epoch, number))
            for number, generator in enumerate(self._generators)
        ]

        def seed(place: int) -> None:
            seeds.apply(place)
            for generator, its_seeds in generators:
                seed_generator(generator, its_seeds[place])

        if self._batched and getattr(self._dataset, "__getitems__", None):
            seed(request.first_place)
            return self._dataset.__getitems__(request.keys)
        samples = []
        for place, key in enumerate(request.keys, request.first_place):
            seed(place)
            samples.append(self._dataset[key])
        return samples


def _without_transform(outer: Any, inner: Any) -> Any:
    """Return a copy of the wrappers from `outer` down to `inner`, without their transform.

    The transform may hold tensors on the device, which can't be sent to a worker.
    """
    if outer is inner:
        return inner
    wrapper = copy.copy(outer)
    wrapper.dataset = _without_transform(outer.dataset, inner)
    if isinstance(wrapper, Transformed):
        wrapper.transform = _untransformed
    return wrapper


def _untransformed(batch: Any, draws: Draws) -> Any:
    return batch


class PendingRequests:
    """A sampler that yields the `BatchRequest`s of whichever iterator is assigned to `pending`.

    Each epoch assigns a new one, so that the same `DataLoader` and its workers serve all epochs.
    """

    pending: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.pending
