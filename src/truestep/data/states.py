"""The state that the user's data can hand over: its generators, and any `state_dict`."""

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
from truestep.data.snapshot import Snapshot

States = dict[str, Any]
"""By the part's path and class, so that other data doesn't take them for its own."""


def keeps_own_place(part: Any) -> bool:
    """Whether it is a stream with a `state_dict`. A sampler's is no quicker than a replay."""
    is_indexed = isinstance(part, Dataset) and not isinstance(part, IterableDataset)
    return has_state_dict(part) and not is_indexed and not isinstance(part, Sampler)


def _streams_in(data: Any) -> dict[str, Any]:
    parts = parts_of(data, lambda part: not keeps_own_place(part))
    return {path: part for path, part in parts if keeps_own_place(part)}


def _named(parts: dict[str, Any]) -> dict[str, Any]:
    return {f"{path}:{type(part).__name__}": part for path, part in parts.items()}


def states_of(data: Any, *, streams: bool) -> States:
    """Those of its generators, and with `streams` each `state_dict` that a checkpoint can hold."""
    states = {name: generator_state(each) for name, each in _named(generators_in(data)).items()}
    for name, stream in _named(_streams_in(data)).items() if streams else ():
        if is_plain(state := stream.state_dict()):
            states[name] = copy.deepcopy(state)
    return states


def unsavable_in(data: Any) -> str | None:
    """The path of a `state_dict` that no checkpoint can hold, if there is one."""
    streams = _streams_in(data).items()
    return next(
        (f"{path}.state_dict()" for path, s in streams if not is_plain(s.state_dict())), None
    )


def load_generators(data: Any, states: States) -> None:
    for name, generator in _named(generators_in(data)).items():
        if name in states:
            set_generator_state(generator, states[name])


def pass_from(data: Any, states: States, begin: Callable[[], Iterator[Any]]) -> Iterator[Any]:
    """The pass that `begin` opens, from the states in which the pass before it left the data.

    Loading such a state makes some streams go on. Others take it to mean that this pass is over,
    though left alone they start each pass afresh. So an empty pass is tried again without it.
    """
    load_generators(data, states)
    streams = {name: each for name, each in _named(_streams_in(data)).items() if name in states}
    if streams:
        before, is_empty = Snapshot(data), True
        for name, stream in streams.items():
            stream.load_state_dict(copy.deepcopy(states[name]))
        for item in begin():
            is_empty = False
            yield item
        if not is_empty:
            return
        before.restore()
    yield from begin()
