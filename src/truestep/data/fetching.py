"""Making the batches of an indexed dataset, in a worker or in this process."""

import copy
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch.utils.data import DataLoader, Dataset, get_worker_info

from truestep._support.generators import seed_generator
from truestep.data.parts import epoch_takers, generators_in
from truestep.data.source import ShardSpec, set_epoch_of
from truestep.data.transforms import Draws, Transformed


class BatchRequest(NamedTuple):
    """The keys of one batch, with the place in the epoch from which their seeds follow."""

    epoch: int
    first_place: int
    keys: list[Any]


class Fetcher(Dataset[Any]):
    """Makes a batch with the random numbers that belong to its places.

    Workers get a copy of it. `dataset` is the loader's, or one behind its subsets and transform.

    Attributes:
        epoch: The one that the dataset was last told of. Persistent workers must do that anew.
    """

    def __init__(self, loader: DataLoader[Any], dataset: Any, spec: ShardSpec) -> None:
        self.users_dataset = _without_transform(loader.dataset, dataset)
        self._dataset, self._spec = dataset, spec.for_workers()
        self._collate, self._batched = loader.collate_fn, loader.batch_sampler is not None
        self.epoch = 0
        self._generators: list[Any] | None = None

    def begin(self, epoch: int) -> None:
        self.epoch, self._generators = epoch, None

    def __getitem__(self, request: BatchRequest) -> Any:
        if request.epoch != self.epoch and get_worker_info() is not None:
            set_epoch_of(epoch_takers([self.users_dataset]), request.epoch, self._spec.seed)
            self.begin(request.epoch)
        samples = self.samples_of(request)
        self._spec.seeds("collate", request.epoch).apply(request.first_place)
        return self._collate(samples if self._batched else samples[0])

    def samples_of(self, request: BatchRequest) -> Any:
        if self._generators is None:
            self._generators = list(generators_in(self._dataset).values())
        seeds = self._spec.seeds("sample", request.epoch)
        own = [
            (generator, self._spec.seeds("generator", request.epoch, number))
            for number, generator in enumerate(self._generators)
        ]

        def seed(place: int) -> None:
            seeds.apply(place)
            for generator, its_seeds in own:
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
    """The wrappers around `inner`. Their transform runs on the device, and may hold its tensors."""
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
    """The sampler of the workers' loader, which may outlive an epoch."""

    pending: Iterator[BatchRequest]

    def __iter__(self) -> Iterator[BatchRequest]:
        return self.pending
