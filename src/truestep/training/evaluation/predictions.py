"""Joining the outputs of many batches into those of the whole data."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from truestep._support.tensors import to_device
from truestep._support.tree import items_of, rebuilt_with
from truestep.errors import InputError


def per_sample(output: Any) -> Any:
    """Move a batch's output to the CPU, and replace anything without a batch dimension by None."""
    if isinstance(output, Tensor):
        return output.detach().cpu() if output.ndim else None
    if isinstance(output, np.ndarray):
        return output
    # The default collate function makes a tuple of the samples' names.
    is_text = isinstance(output, tuple) and all(isinstance(item, str) for item in output)
    if isinstance(output, list) or is_text:
        return to_device(list(output), torch.device("cpu"))
    items = items_of(output)
    return None if items is None else rebuilt_with(output, [per_sample(item) for _, item in items])


def joined(outputs: Sequence[Any]) -> Any:
    """Concatenate the batches' tensors and lists, also inside tuples, mappings and dataclasses."""
    first = outputs[0]
    if isinstance(first, list):
        return list(itertools.chain.from_iterable(outputs))
    if isinstance(first, Tensor | np.ndarray):
        if other := next((o.shape for o in outputs if o.shape[1:] != first.shape[1:]), None):
            raise InputError(
                f"Outputs of shapes {tuple(first.shape)} and {tuple(other)} can't be concatenated. "
                "Pass a function that pads them, or returns a list with an entry for each sample."
            )
        return torch.cat(list(outputs)) if isinstance(first, Tensor) else np.concatenate(outputs)
    if first is None:
        return None
    each = [dict(items_of(output) or ()) for output in outputs]
    return rebuilt_with(first, [joined([items[key] for items in each]) for key in each[0]])
