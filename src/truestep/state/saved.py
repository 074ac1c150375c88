"""Saving the user's state in a checkpoint, and restoring it."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.stateful import SavedState, Stateful
from truestep._support.tree import map_tensors
from truestep._support.write_stamps import LARGE
from truestep.errors import InputError
from truestep.state import scope
from truestep.state.places import Place
from truestep.state.storing import NotStorable, Serializer
from truestep.state.user_state import UserState
from truestep.state.walker import CODE, SCALARS, Kind, holder_of_attributes

Entries = dict[str, dict[str, Any]]


def check_declared(declared: Any) -> dict[str, Any]:
    """Return the option `state` as a dict, or raise if an entry can't be saved and restored."""
    if declared is None:
        return {}
    if not isinstance(declared, Mapping) or not all(isinstance(name, str) for name in declared):
        raise TypeError(f"state must be a dict of name to what is to be kept, got {declared!r}.")
    for name, value in declared.items():
        if value is None:
            continue
        if isinstance(value, (*SCALARS, *CODE)):
            raise InputError(
                f"state[{name!r}] is the {type(value).__name__} {value!r}, which a resume can't "
                "write to. Put it in a list or a dict, and name that."
            )
        try:
            Serializer(torch.device("cpu"), ()).stored(value)
        except NotStorable as problem:
            raise InputError(
                f"state[{name!r}] {problem}. Checkpoints hold tensors, arrays, generators, "
                "numbers, text and containers of them. Give it a state_dict and a load_state_dict."
            ) from None
    return dict(declared)


class SavedUserState(Stateful):
    """Saves by name the user's state that training has changed, and writes it back on a resume.

    State that can't be saved or restored gets a warning, and never stops the run.

    Args:
        local_buffers: The `Place.identity` of each buffer that the ranks don't share.
        elsewhere: The objects that the trainer saves separately, such as the optimizers.

    Attributes:
        rewind: If set, it takes a name and its present value, and returns the value to save.
    """

    def __init__(
        self,
        state: UserState,
        local_buffers: Collection[tuple[int, Any]],
        elsewhere: Iterable[Any],
        device: torch.device,
        ranks: int,
    ) -> None:
        self._state, self._local_buffers, self._ranks = state, local_buffers, ranks
        self._serializer = Serializer(device, set(map(id, elsewhere)))
        self.rewind: Callable[[str, Any], Any] | None = None

    def copy_values(self) -> dict[str, Any]:
        """Return copies of the values to save, by name, except for those too large to copy often.

        Modules and weights are left out, and so are large tensors that no step copies.
        """
        changes, values = self._state.changes, {}
        for name, place in changes.places.items():
            is_large = isinstance(value := place.get(), Tensor) and value.numel() > LARGE
            is_weight = place.is_in_state_dict or isinstance(value, nn.Module | nn.Parameter)
            if not is_weight and (name in changes.copied or not is_large):
                with contextlib.suppress(NotStorable):
                    values[name] = copy.deepcopy(self._serializer.stored(value))
        return values

    def _entries(self, places: dict[str, Place], has_value: Callable[[Place], bool]) -> Entries:
        """Return an entry, by name, for each of these attributes and variables.

        An entry has the value, and flags for how it changes. Parameters and buffers in the
        network's `state_dict` are saved with the weights, so theirs have a value only if
        `has_value` says so.
        """
        changes, warn, entries = self._state.changes, self._state.notices.warn, {}
        set_up = {place.module for place in changes.places.values() if _is_set_up_lazily(place)}
        for name, place in places.items():
            if place.module in set_up and not place.is_in_state_dict:
                continue
            entry = {"rebound": name in changes.rebound, "copied": name in changes.copied}
            entry |= {"persistent": place.is_in_state_dict} if place.is_buffer else {}
            try:
                if not place.is_in_state_dict:
                    value = self._serializer.stored(place.get())
                    entry["value"] = self.rewind(name, value) if self.rewind else value
                elif has_value(place):
                    entry["value"] = self._serializer.stored(
                        map_tensors(Tensor.detach, place.get())
                    )
            except NotStorable as problem:
                warn(name, f"changes in training, but {problem}. A resume will lack it")
            else:
                entries[name] = entry
        return entries

    def _may_differ_by_rank(self, place: Place) -> bool:
        return place.identity in self._local_buffers or not place.is_buffer

    def shared_state(self) -> dict[str, Any]:
        self._state.verify()
        return {"user_state": self._entries(self._state.changes.places, lambda place: False)}

    def rank_state(self) -> dict[str, Any]:
        if self._ranks == 1:
            return {}
        self._state.verify()
        places = self._state.changes.places
        return {"own_user_state": self._entries(places, self._may_differ_by_rank)}

    def left_by_passes(self) -> Entries:
        """Return the present values of all that passes change, for other ranks to `adopt`."""
        self._state.check_after_passes()
        return self._entries(self._state.changes.copied, lambda place: True)

    def adopt(self, entries: Entries) -> None:
        """Write the state that another rank's passes have left, as if they had run on this rank."""
        known = self._state.changes.places
        found = self._places(entries) if entries.keys() - known.keys() else {}
        for name, entry in entries.items():
            try:
                if place := known.get(name) or found[name]:
                    self._write(place, entry)
            except NotStorable as problem:
                self._state.notices.warn(name, f"can't be sent to this rank, as it {problem}")
        self._state.check_after_passes()

    def _places(self, entries: Entries) -> dict[str, Place | None]:
        """Return the attribute or variable of each entry, or None where this run has none."""
        walk = self._state.walk()
        places = {each.place.name: each.place for each in walk.found if each.kind is Kind.BINDING}
        return {
            name: places.get(name) or _new_attribute(name, entry, walk.objects)
            for name, entry in entries.items()
        }

    def restore(self, saved: SavedState) -> None:
        state = self._state
        entries = saved.rank_table("user_state")
        state.reset_for_restore(entries.keys())
        if not entries:
            return
        for name, place in self._places(entries).items():
            if state.excludes(name):
                continue
            entry = entries[name]
            try:
                if place is None:
                    raise NotStorable("is gone from this run's code")
                if "value" in entry:
                    self._write(place, entry)
            except (NotStorable, RuntimeError, TypeError, ValueError, KeyError) as problem:
                cause = (
                    problem
                    if isinstance(problem, NotStorable)
                    else f"loading it raised {problem!r}"
                )
                state.notices.warn(name, f"is in the checkpoint, but {cause}. It starts afresh")
                continue
            state.note_restored(place, is_rebound=entry["rebound"], is_copied=entry["copied"])

    def _write(self, place: Place, entry: dict[str, Any]) -> None:
        live = place.get()
        is_buffer = isinstance(live, Tensor) and place.is_in_state_dict
        in_place = is_buffer or not entry["rebound"]
        place.set(self._serializer.restored(entry["value"], live, in_place=in_place))


def _is_set_up_lazily(place: Place) -> bool:
    """Return whether this attribute of a library's module holds a helper from the same library.

    torchvision's detectors build such objects on first use. A checkpoint can't build objects, so
    none of such a module's attributes is saved, and it sets itself up again after a resume.
    """
    if place.module is None or scope.is_users_class(type(place.module)):
        return False
    kind = type(value := place.get())
    is_helper = scope.package_of(kind) == scope.package_of(type(place.module)) != "torch"
    return is_helper and not isinstance(value, torch.nn.Module)


def _new_attribute(name: str, entry: Mapping[str, Any], objects: Mapping[str, Any]) -> Place | None:
    """Return the `Place` for a saved attribute or buffer that this process has not created yet.

    `name` is its dotted path. Returns None unless the owner is in `objects` and is not a dict.
    """
    path, _, key = name.rpartition(".")
    if (owner := objects.get(path)) is None or isinstance(owner, dict):
        return None
    module = owner if isinstance(owner, torch.nn.Module) else None
    if module is not None and "persistent" in entry and "value" in entry:
        module.register_buffer(key, None, persistent=entry["persistent"])
        return Place(name, private.buffer_table(module), key, module)
    return Place(name, holder_of_attributes(owner)[0], key, module)
