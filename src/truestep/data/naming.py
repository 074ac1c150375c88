"""The keys and names by which samples are shown to the user."""

import os
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from truestep.data.transforms import Transformed


def plain_keys(keys: list[Any]) -> list[Any]:
    """Return a sampler's keys, or its batches of keys, as a flat list of Python values."""
    plain: list[Any] = []
    for key in keys:
        key = key.tolist() if isinstance(key, Tensor | np.ndarray | np.generic) else key
        plain += plain_keys(key) if isinstance(key, list) else [key]
    return plain


def name_of(dataset: Any, key: Any) -> str | None:
    """Return a sample's name without loading it, or None if the dataset has no names.

    The name is `dataset.sample_name(key)`, or the file's path in a torchvision `DatasetFolder`.
    """
    if callable(getattr(dataset, "sample_name", None)):
        name = dataset.sample_name(key)
        return None if name is None else str(name)
    if isinstance(dataset, Subset):
        return name_of(dataset.dataset, dataset.indices[key])
    if isinstance(dataset, Transformed):
        return name_of(dataset.dataset, key)
    if isinstance(dataset, ConcatDataset):
        key %= len(dataset)
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes, strict=True):
            if key < end:
                return name_of(part, key - end + len(part))  # type: ignore[arg-type]
    if any(kind.__name__ == "DatasetFolder" for kind in type(dataset).__mro__):
        return os.path.relpath(dataset.samples[key][0], dataset.root)
    return None
