"""Saving and loading the data's explicit state: its random generators, and any `state_dict`."""

import copy
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Sampler

from truestep._support.generators import generator_state, set_generator_state
from truestep.data.parts import (
    generators_in,
    has_state_dict,
    is_plain,
    parts_of,
)
from truestep.data.snapshot import DataSnapshot

States = dict[str, Any]
"""States by "path:class" of the part, so that different data doesn't load them by mistake."""


def is_stateful_stream(part: Any) -> bool:
    """Return whether `part` is a stream with a `state_dict`.

    Samplers don't count, because reading their indices again is just as quick.
    """
    is_indexed = isinstance(part, Dataset) and not isinstance(part, IterableDataset)
    return has_state_dict(part) and not is_indexed and not isinstance(part, Sampler)


def _streams_in(data: Any) -> dict[str, Any]:
    parts = parts_of(data, lambda part: not is_stateful_stream(part))
    return {path: part for path, part in parts if is_stateful_stream(part)}


def _named(parts: dict[str, Any]) -> dict[str, Any]:
    return {f"{path}:{type(part).__name__}": part for path, part in parts.items()}


def states_of(data: Any, *, streams: bool) -> States:
    """Return the states of the data's generators, and with `streams` each storable `state_dict`."""
    states = {name: generator_state(each) for name, each in _named(generators_in(data)).items()}
    for name, stream in _named(_streams_in(data)).items() if streams else ():
        if is_plain(state := stream.state_dict()):
            states[name] = copy.deepcopy(state)
    return states


def unsavable_in(data: Any) -> str | None:
    """Return the path of a stream in `data` whose `state_dict` can't be saved, or None.

    A checkpoint can hold only tensors, arrays and scalars.
    """
    streams = _streams_in(data).items()
    return next(
        (f"{path}.state_dict()" for path, s in streams if not is_plain(s.state_dict())), None
    )


def load_generators(data: Any, states: States) -> None:
    for name, generator in _named(generators_in(data)).items():
        if name in states:
            set_generator_state(generator, states[name])


def pass_from(data: Any, states: States, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """Load `states`, saved at the end of the previous epoch, and yield the items of `begin()`.

    After loading such a state, some streams continue. Others yield nothing, because the state says
    that the epoch is over, although they would restart by themselves. So if the epoch is empty, it
    is read again without the streams' states.
    """
    load_generators(data, states)
    streams = {name: each for name, each in _named(_streams_in(data)).items() if name in states}
    if streams:
        before, is_empty = DataSnapshot(data), True
        for name, stream in streams.items():
            stream.load_state_dict(copy.deepcopy(states[name]))
        for item in begin():
            is_empty = False
            yield item
        if not is_empty:
            return
        before.restore()
    yield from begin()
