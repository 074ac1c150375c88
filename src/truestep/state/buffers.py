"""Checks that buffers are finite after a step's passes, and groups them for a broadcast."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.write_stamps import LARGE
from truestep.errors import InputError, did_you_mean
from truestep.state.copies import flat_copy, write
from truestep.state.user_state import UserState
from truestep.state.walker import is_writable

BufferPlaces = dict[tuple[int, str], tuple[nn.Module, str]]
"""Buffers, each as its module and its name there, by the `identity` of its `Place`."""


def select_buffers(patterns: Any, modules: Mapping[str, nn.Module]) -> BufferPlaces:
    """Return the buffers that the patterns of `local_buffers` match. `modules` is keyed by path."""
    patterns = [] if patterns is None else [patterns] if isinstance(patterns, str) else patterns
    if not isinstance(patterns, Iterable) or not all(isinstance(p, str) for p in patterns):
        raise TypeError(f"local_buffers must be paths or globs of buffers, got {patterns!r}.")
    buffers = {
        f"{path}.{key}".lstrip("."): (module, key)
        for path, module in modules.items()
        for key in private.buffer_table(module)
    }
    chosen = []
    for pattern in patterns:
        if not (matches := [each for path, each in buffers.items() if fnmatchcase(path, pattern)]):
            raise InputError(
                f"{pattern!r} in local_buffers matches no buffer.{did_you_mean(pattern, buffers)}"
            )
        chosen += matches
    return {(id(private.buffer_table(module)), key): (module, key) for module, key in chosen}


def buffers_at(places: BufferPlaces) -> list[Tensor]:
    """Return the current tensor of each (module, name) pair, since a pass may replace a buffer."""
    return [getattr(module, key) for module, key in places.values()]


class Buffers:
    """The buffers of the network and the loss, grouped so that few kernels check or broadcast them.

    A step is skipped if its passes leave a buffer that is not finite, unless that buffer is a mask.

    Attributes:
        local: The buffers that each rank keeps for itself. All others take the values of the first
            rank that has a batch in the step.
    """

    def __init__(self, model: nn.Module, state: UserState, local: BufferPlaces) -> None:
        self._modules, self._state, self.local = list(model.modules()), state, local
        self._tables = list(map(private.buffer_table, self._modules))
        self._is_mask: dict[tuple[int, str], bool] = {}
        self._present: list[Tensor | None] = []
        self._sizes: list[int] | None = None
        self._small: dict[tuple[torch.dtype, bool, bool], list[Tensor]] = {}
        self._large: list[tuple[Tensor, bool, bool]] = []
        self.follow_modules()

    def follow_modules(self) -> None:
        """Group the buffers again if any were added, replaced or resized."""
        present = list(itertools.chain.from_iterable(map(dict.values, filter(None, self._tables))))
        sizes = list(map(Tensor.numel, filter(Tensor.__instancecheck__, present)))
        if sizes == self._sizes and all(map(operator.is_, present, self._present)):
            return
        is_given, small, self._large = self._sizes is None, defaultdict(list), []
        for table in self._tables:
            for key, buffer in table.items():
                if buffer is None or not is_writable(buffer.detach()):
                    continue
                if (place := (id(table), key)) not in self._is_mask:
                    self._is_mask[place] = _is_mask(buffer, is_given=is_given)
                watched = buffer.is_floating_point() and not self._is_mask[place]
                if buffer.numel() > LARGE:
                    self._large.append((buffer, watched, place not in self.local))
                else:
                    small[buffer.dtype, watched, place not in self.local].append(buffer)
        self._small, self._present, self._sizes = small, present, sizes

    @property
    def has_large(self) -> bool:
        return bool(self._large)

    def changing_large(self) -> tuple[int, ...]:
        """Return the indices of the large buffers that this rank's passes are known to change."""
        self.follow_modules()
        if self._large:
            self._state.check_after_passes()
        return self._known_to_change()

    def _known_to_change(self) -> tuple[int, ...]:
        if not (self._large and (places := self._state.changes.copied.values())):
            return ()
        changing = {id(place.get()) for place in places}
        return tuple(n for n, (buffer, *_) in enumerate(self._large) if id(buffer) in changing)

    def finite_checks(self) -> list[Tensor]:
        """Return scalars that are finite only if all buffers which passes may change are finite."""
        self.follow_modules()
        changing = self._known_to_change()
        watched = [flat_copy(group) for (_, watched, _), group in self._small.items() if watched]
        watched += [self._large[n][0].detach() for n in changing if self._large[n][1]]
        return [(values * 0).sum() for values in watched]

    def small_to_share(self) -> list[Tensor]:
        """Return flat copies of the small buffers, to broadcast and then give to `take_shared`."""
        return list(map(flat_copy, self._shared_groups()))

    def _shared_groups(self) -> list[list[Tensor]]:
        groups = self._small.items()
        return [group for (dtype, _, shared), group in groups if shared and not dtype.is_complex]

    def take_shared(self, flats: Sequence[Tensor]) -> None:
        for group, flat in zip(self._shared_groups(), flats, strict=True):
            private.foreach_copy_(group, private.unflatten_dense_tensors(flat, group))

    def small_values(self) -> list[tuple[Tensor, list[torch.Size]]]:
        """Return flat copies of the small buffers with their shapes, for `set_small_values`."""
        self.follow_modules()
        return [(flat_copy(group), [t.shape for t in group]) for group in self._shared_groups()]

    def set_small_values(self, values: Sequence[tuple[Tensor, Sequence[Any]]]) -> None:
        """Give the small buffers another rank's values, and their shapes if a pass resized them."""
        self.follow_modules()
        for group, (flat, shapes) in zip(self._shared_groups(), values, strict=True):
            parts = flat.to(group[0].device).split(list(map(math.prod, shapes)))
            for buffer, part, shape in zip(group, parts, shapes, strict=True):
                write(buffer, part.view(shape))

    def large_to_share(self, numbers: Iterable[int]) -> list[Tensor]:
        return [self._large[n][0] for n in sorted(numbers) if self._large[n][2]]


def _is_mask(buffer: Tensor, *, is_given: bool) -> bool:
    """Return whether a newly seen buffer is meant to hold NaN or inf, as an attention mask is.

    If the network came with the buffer (`is_given`), any value that is not finite counts. If a pass
    made it, only -inf does, since NaN or +inf may come from an overflow.
    """
    if buffer.is_meta or not buffer.is_floating_point():
        return False
    return bool((~buffer.isfinite() if is_given else buffer.isneginf()).any())
