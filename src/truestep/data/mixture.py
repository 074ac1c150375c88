"""A dataset that mixes several others by weight."""

import functools
import math
import operator
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from torch.utils.data import DataLoader, Dataset, IterableDataset

from truestep._support.checks import check_number
from truestep.data.interleaving import ENDLESS, Interleaving, Key, Stage
from truestep.data.naming import name_of
from truestep.devices.randomness import Seeds, seed_of_script
from truestep.errors import InputError, did_you_mean


class Mixture(Dataset[Any]):
    """An endless dataset that takes its samples from several sources, in proportion to weights.

    Each source is read in shuffled passes of its own, so none of its samples comes again before all
    have come. At every point, a source's number of samples is within a few of its share.

    Give it to a `DataLoader` without a sampler, and end training with `max_steps` or `max_items`.
    The order follows from the trainer's seed, and is the same for any batch size and any number of
    ranks or workers. A resume reads nothing again. It may change the weights, and add or drop
    sources: each source goes on from its own position, which is saved under its name.

    Outside a trainer, `mixture[n]` is the n-th sample, in the order that follows from the last call
    of `torch.manual_seed` before the mixture was made. Its length is `sys.maxsize`, so a loop of
    your own must not ask the loader to shuffle it.

    Args:
        datasets: The sources, by name. Each is a map-style dataset with a length.
        weights: A number of at least 0 for each name. Only their ratios matter. They count samples,
            whatever the sources' lengths. A source with the weight 0 is not read.

    Example:
        ```py
        mixture = ts.data.Mixture({"web": web, "code": code}, {"web": 0.8, "code": 0.2})
        trainer.train(None, DataLoader(mixture, batch_size=32), max_steps=10_000)
        ```
    """

    def __init__(self, datasets: Mapping[str, Any], weights: Mapping[str, float]) -> None:
        _check_names(datasets, weights)
        self._datasets = dict(datasets)
        self._weights = {
            name: check_number(f"weights[{name!r}]", weights[name], least=0) for name in datasets
        }
        if not any(self._weights.values()):
            raise InputError(f"At least one weight must be above 0, got {dict(weights)!r}.")
        seeds = functools.partial(Seeds, seed_of_script(), "order", 0)
        self._order = Interleaving([stage_of(self, 0, {})], seeds)

    @property
    def datasets(self) -> Mapping[str, Any]:
        """The sources by name, read-only."""
        return MappingProxyType(self._datasets)

    @property
    def weights(self) -> Mapping[str, float]:
        """The weights by name, read-only. To change them, train on with a new `Mixture`."""
        return MappingProxyType(self._weights)

    def __len__(self) -> int:
        return ENDLESS

    def __getitem__(self, index: int | Key) -> Any:
        name, row = self._key(index)
        return self._datasets[name][row]

    def sample_name(self, index: int | Key) -> str:
        """Return the name by which logs and reports show a sample, such as `"web: 17"`.

        Args:
            index: The sample's position in the mixture, or the name of its source with its index
                there, as `Trainer.samples_of` gives them.
        """
        name, row = self._key(index)
        return f"{name}: {name_of(self._datasets.get(name), row) or row}"

    def _key(self, index: int | Key) -> Key:
        if isinstance(index, tuple):
            return index
        if (place := operator.index(index)) < 0:
            raise IndexError(f"A Mixture has no end to count from, got the index {place}.")
        return self._order.key_at(place)


def stage_of(mixture: Mixture, start: int, positions: Mapping[str, Any]) -> Stage:
    """Return the stage in which `mixture` is read from the place `start` and the `positions` on."""
    total = math.fsum(mixture.weights.values())
    shares = {name: weight / total for name, weight in mixture.weights.items()}
    lengths = {name: _length_of(name, dataset) for name, dataset in mixture.datasets.items()}
    return Stage(start, shares, lengths, positions)


def _check_names(datasets: Any, weights: Any) -> None:
    for option, value, example in (("datasets", datasets, "web"), ("weights", weights, "0.8")):
        if not isinstance(value, Mapping):
            raise TypeError(
                f"{option} must be a dict by name, such as {{'web': {example}, ...}}, got "
                f"{type(value).__name__}."
            )
        for name in value:
            if not isinstance(name, str):
                raise TypeError(f"The names in {option} must be strings, got {name!r}.")
    if not datasets:
        raise InputError("datasets is empty. A Mixture needs at least one source.")
    for name in weights:
        if name not in datasets:
            raise InputError(
                f"weights has {name!r}, which is not among the datasets: "
                f"{', '.join(map(repr, datasets))}.{did_you_mean(name, datasets, most=1)}"
            )
    for name in datasets:
        if name not in weights:
            raise InputError(f"weights has no entry for {name!r}. The weight 0 leaves it out.")


def _length_of(name: str, dataset: Any) -> int:
    is_indexed = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    if not is_indexed or isinstance(dataset, IterableDataset | Mixture | str | bytes):
        advice = " Pass the loader's dataset." if isinstance(dataset, DataLoader) else ""
        raise TypeError(
            f"datasets[{name!r}] must be a map-style dataset with a finite length, got "
            f"{type(dataset).__name__}.{advice}"
        )
    if not (length := len(dataset)):
        raise InputError(f"datasets[{name!r}] is empty.")
    return length
