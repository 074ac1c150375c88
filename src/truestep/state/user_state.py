"""Tracks which of the user's objects training changes, so that steps can be undone and saved."""

import contextlib
import dataclasses
import functools
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn

from truestep._support import private
from truestep._support.interrupts import DelayedInterrupt
from truestep._support.write_stamps import LARGE
from truestep.state import scope
from truestep.state.baseline import Baseline, QuickCheck, WatchedTensor
from truestep.state.changes import Changes
from truestep.state.copies import (
    ContentsCopy,
    Copy,
    GrowingList,
    LengthCopy,
    TensorCopy,
    by_dtype_and_device,
)
from truestep.state.notices import Notices
from truestep.state.places import Place, fixed_place
from truestep.state.snapshot import Snapshot
from truestep.state.walker import Found, Kind, Search, Walk

MOST_TRIAL_BYTES = 2**31
"""The most bytes of weights that are copied before a trial pass, smallest first."""

_FRAMEWORKS = {"torch", "truestep", "builtins", "functools"}


class UserState:
    """Tracks the attributes, buffers and other objects that the network and the loss can change.

    It takes the snapshots that undo a pass or a step, and lists what a checkpoint must save.

    Every object starts in a `Baseline`, where it is copied once and then only checked for changes.
    Once a pass has changed it, every later snapshot copies it. A snapshot from before that first
    change is given the baseline's copy, which was still valid then.

    Args:
        roots: The network, and the modules and functions of the loss, each with its name.
        declared: The option `state`.
        skipped: The optimizers, and whatever else the trainer saves and restores by itself.
    """

    def __init__(
        self,
        roots: Sequence[tuple[str, Any]],
        declared: Mapping[str, Any] | None = None,
        skipped: Iterable[Any] = (),
        *,
        logs: bool = True,
    ) -> None:
        declared = declared or {}
        self._declared = [
            fixed_place(k, value) for k, value in declared.items() if value is not None
        ]
        self._roots = [*self._declared, *(fixed_place(*root) for root in roots)]
        values = [root.get() for root in self._roots]
        self._entered = set(map(id, values))
        self._skipped = {id(each): each for each in skipped}
        packages = {scope.package_of(type(value)) for value in values} - _FRAMEWORKS
        self._excluded = [name for name, value in declared.items() if value is None]
        self._search = Search(self._skipped, self._excluded, packages)
        self.notices = Notices(logs=logs)
        self._trained: dict[int, Tensor] = {}
        self._snapshots: weakref.WeakKeyDictionary[Snapshot, set[Any] | None] = (
            weakref.WeakKeyDictionary()
        )
        self._step = self._version = 0
        self.unwatched: list[str] = []
        """The names of the trainers, callbacks and data that the network or the loss can reach."""
        self._start_afresh()

    def _start_afresh(self) -> None:
        self._baseline: Baseline | None = None
        self._tensor_copies: dict[int, WatchedTensor] = {}
        self._growing: dict[int, GrowingList] = {}
        self.changes = Changes.of_declared(self._declared)
        self._is_new, self._verified_at = True, self._step

    def leave_to_optimizers(self, parameters: Iterable[Tensor]) -> None:
        """Stop watching these parameters, which an optimizer changes in every step."""
        if new := {id(p): p for p in parameters if id(p) not in self._trained}:
            self._trained |= new
            self._skipped |= new
            self._baseline = None

    @property
    def version(self) -> int:
        """A number that rises after each change to an object that is not copied in every step."""
        self._watched()
        return self._version

    def excludes(self, name: str) -> bool:
        return self._search.excludes(name)

    def walk(self) -> Walk:
        """Search the network and the loss for all objects that could change."""
        return Walk(self._roots, self._search, self._entered)

    def _watched(self) -> Baseline:
        if self._baseline is None:
            self._skipped |= {key: copy.value for key, copy in self._growing.items()}
            walk = Walk(self._roots, self._search, self._entered, self.changes.copied.values())
            baseline = Baseline(walk.found, self._tensor_copies)
            self._tensor_copies = dict(baseline.tensors)
            self._groups = by_dtype_and_device(baseline.small_buffers)
            elsewhere = {*self._skipped, *map(id, walk.objects.values()), *baseline.tensors}
            self._rest = dataclasses.replace(self._search, skipped=elsewhere)
            self._search.limits |= baseline.limits
            self._reach: dict[nn.Module, set[Any]] = {}
            self._quick_checks: dict[nn.Module | None, QuickCheck] = {None: baseline.quick}
            self._baseline, self.unwatched = baseline, walk.unwatched
            self._version += 1
        return self._baseline

    def begin_step(self) -> None:
        """Record what hooks, or the user's own loop, have changed since the last step."""
        self._check(in_pass=False, thorough=False)
        self._step += 1

    def before_passes(self) -> Snapshot:
        """Take the snapshot that undoes a step. No user code may have run since `begin_step`."""
        return self._snapshot()

    def end_step(self) -> None:
        """Log any state that has been found since the last step."""
        self._is_new = False
        self.notices.report(self.changes.places, self._search.limits)

    def snapshot(self, within: nn.Module | None = None) -> Snapshot:
        """Take a snapshot during a step, of all state or of what the module `within` can reach."""
        self._check(in_pass=True, thorough=False, within=within)
        return self._snapshot(within, is_thorough=False)

    def _snapshot(
        self, within: nn.Module | None = None, is_thorough: bool | None = None
    ) -> Snapshot:
        self._watched()
        reach, groups = None if within is None else self._reach_of(within), self._groups
        places = [place for place in self.changes.copied.values() if _is_within(place, reach)]
        found = Walk(places, self._rest, self._entered).found if places else []
        if reach is not None:
            groups = [part for group in groups if (part := [t for t in group if id(t) in reach])]
        # Values are compared in full only if the baseline is known to have been up to date.
        thorough = self._is_new if is_thorough is None else is_thorough
        check = functools.partial(self._check, in_pass=True, thorough=thorough, within=within)
        snapshot = Snapshot(found, groups, check, self._warn_of_loss)
        for copy in self._growing.values():
            snapshot.add(LengthCopy(copy))
        self._snapshots[snapshot] = reach
        return snapshot

    def _reach_of(self, module: nn.Module) -> set[Any]:
        if module not in self._reach:
            found = Walk([fixed_place("", module)], self._search).found
            self._reach[module] = {each.place.identity for each in found}
            self._reach[module] |= {
                id(each.value) for each in found if each.kind is not Kind.BINDING
            }
        return self._reach[module]

    def _quick_check_of(self, module: nn.Module | None, in_pass: bool) -> QuickCheck:
        """Return the cheap check for changes in the state that `module` can reach, or all for None.

        If each block under activation checkpointing checked all state, a step's cost would grow
        with the square of the number of blocks.
        """
        self._watched()
        if module is not None and module not in self._quick_checks:
            self._check(in_pass=in_pass, thorough=False)
            baseline, reach = self._watched(), self._reach_of(module)
            self._quick_checks[module] = baseline.quick_among(lambda copy: _reaches(reach, copy))
        return self._quick_checks[module]

    def _warn_of_loss(self, copy: Copy) -> None:
        problem = "was too large to be copied before a pass that had to be undone"
        self.notices.warn(copy.place.name, problem)

    def verify(self) -> None:
        """Between steps, compare all state with its copies, and add what differs to `changes`.

        This is slow, but finds what the check in each step misses, such as a write through `.data`.
        A checkpoint or a trial then covers that state too.
        """
        if self._baseline is not None or not self._is_new:
            self._check(in_pass=False, thorough=self._verified_at != self._step)
            self._verified_at = self._step

    def _check(self, *, in_pass: bool, thorough: bool, within: nn.Module | None = None) -> None:
        """Record what has changed since the last check. Only a `thorough` one compares all values.

        `in_pass` says whether passes, and not only hooks, may have run since then.
        """
        quick, baseline = self._quick_check_of(within, in_pass), self._watched()
        with private.without_function_modes():
            seen = quick.changes(self._step, in_pass)
            for growing in self._growing.values():
                seen += [growing] if growing.has_lost_items(thorough=thorough) else []
            hidden = baseline.hidden_changes(self.changes.places) if thorough else []
        if not (seen or hidden):
            return
        with DelayedInterrupt():
            for copy in dict.fromkeys(seen + hidden):
                if _is_setup_flag(copy, baseline):
                    self._excluded.append(copy.place.name)
                    self._baseline = None
                else:
                    self._record_change(copy, in_pass, was_hidden=copy not in seen)

    def _record_change(self, copy: Copy, in_pass: bool, *, was_hidden: bool) -> None:
        """Start tracking an object that has been found to differ from its earlier `copy`.

        `in_pass` says that a pass may have changed it, and not only a hook. `was_hidden` says that
        only the slow comparison by value has found the change.
        """
        has_begun = in_pass or self._step > 0  # Until then the script is setting things up.
        if has_begun and _is_small_buffer(copy):  # Every snapshot copies it anyway.
            self.changes.add(copy, self._step)
            return
        if isinstance(copy, GrowingList) and not in_pass:  # A hook has emptied or trimmed it.
            copy.then = list(copy.value)
            self.changes.places |= {copy.place.name: copy.place} if copy.value else {}
            return
        self._baseline = None
        self._tensor_copies.pop(id(copy.value), None)
        if type(copy) is ContentsCopy and copy.has_only_grown():
            self._follow_growth(copy, in_pass)
        elif has_begun or isinstance(copy, ContentsCopy):
            self._follow_change(copy, in_pass, was_hidden)

    def _follow_growth(self, copy: ContentsCopy, in_pass: bool) -> None:
        growing = GrowingList(Found(Kind.CONTENTS, copy.place, copy.value))
        growing.then, self._growing[id(copy.value)] = copy.then, growing
        self._add_to_snapshots(LengthCopy(growing), in_pass)
        growing.has_lost_items(thorough=False)

    def _follow_change(self, copy: Copy, in_pass: bool, was_hidden: bool) -> None:
        """Add a changed object to `changes`, and decide whether every snapshot must copy it.

        It must if a pass has changed it, or if the cheap check can't see its changes. One that only
        hooks change is copied only if it has changed in two steps in a row, and is no large tensor.
        """
        if self._growing.pop(id(copy.value), None):
            self._skipped.pop(id(copy.value), None)
        self._add_to_snapshots(copy, in_pass)
        if self.changes.is_inside_a_copied_place(copy.place):
            return
        is_frequent = self.changes.add(copy, self._step)
        is_large = isinstance(copy, WatchedTensor) and copy.value.numel() > LARGE
        is_rewritten = isinstance(copy, WatchedTensor) and copy.is_moved_by_hooks
        if in_pass or was_hidden or (is_frequent and not (is_large or is_rewritten)):
            self.changes.copy_from_now_on(copy.place)
        elif (is_frequent or is_rewritten) and isinstance(copy, WatchedTensor):  # An EMA teacher
            copy.is_moved_by_hooks, copy.is_whole, copy.then = True, False, None
            self._tensor_copies[id(copy.value)] = copy

    def _add_to_snapshots(self, copy: Copy, in_pass: bool) -> None:
        """If a pass has first changed an object, add its old `copy` to the snapshots that cover it.

        Those snapshots left the object out, since it had never changed when they were taken.
        """
        for snapshot, reach in self._snapshots.items() if in_pass else ():
            if _reaches(reach, copy):
                snapshot.add(copy)

    def reset_for_restore(self, names: Collection[str]) -> None:
        """Before a checkpoint is loaded, undo training's changes to all state that it doesn't hold.

        `names` are the attributes and variables that it does hold. Tracking then starts afresh.
        """
        self.changes.put_back_originals(but=names)
        originals = self.changes.originals
        for key in self._growing:
            self._skipped.pop(key, None)
        self._start_afresh()
        self.changes.originals = originals

    def note_restored(self, place: Place, *, is_rebound: bool, is_copied: bool) -> None:
        """Record that training changes an attribute or variable which a checkpoint has restored.

        `is_rebound` says that training assigns new objects to it, and `is_copied` that every
        snapshot must copy it.
        """
        self.changes.places[place.name] = place
        self.changes.rebound |= {place.name} if is_rebound else set()
        if is_copied:
            self.changes.copy_from_now_on(place)

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Undo on exit what the passes in the block did to the user's state and to the weights.

        Weights beyond `MOST_TRIAL_BYTES` are not copied, so a write to one only gives a warning.
        """
        self.verify()
        snapshot, room = self._snapshot(is_thorough=True), MOST_TRIAL_BYTES
        uncopied = [
            c.value for c in self._tensor_copies.values() if not (c.is_whole or c.is_moved_by_hooks)
        ]
        weights = map(private.local, (*self._trained.values(), *uncopied))
        copies = []
        for weight in sorted(weights, key=lambda weight: weight.nbytes):
            room -= weight.nbytes
            if type(weight) in (Tensor, nn.Parameter):
                found = Found(Kind.TENSOR, fixed_place("A weight", weight), weight)
                copies.append(TensorCopy(found, is_whole=room >= 0))
        try:
            yield
        finally:
            whole = {id(copy.value) for copy in copies if copy.is_whole}
            with DelayedInterrupt():
                snapshot.put_back(lambda copy: copy.is_whole or id(copy.value) not in whole)
                for copy in (copy for copy in copies if copy.differs()):
                    copy.put_back() if copy.is_whole else self._warn_of_loss(copy)

    @contextlib.contextmanager
    def rewound_to(self, earlier: Snapshot, within: nn.Module | None = None) -> Iterator[None]:
        """Restore the snapshot `earlier` to repeat passes in the block, and the present on exit."""
        now = self.snapshot(within)
        lengths = (copy for copy in earlier.copies if isinstance(copy, LengthCopy))
        tails = [(copy, copy.value[copy.then :]) for copy in lengths]
        try:
            earlier.put_back()
            yield
        finally:
            for copy, tail in tails:
                copy.put_back(tail)
            now.put_back()

    def before_evaluation(self, *, with_buffers: bool = False) -> Snapshot:
        """Copy the state that training is known to change, and if asked all small buffers."""
        self._watched()
        found = Walk(self.changes.places.values(), self._search, self._entered).found
        # A large tensor that no pass has changed would cost an evaluation its memory for nothing.
        unused = {key for key, copy in self._tensor_copies.items() if copy.value.numel() > LARGE}
        groups = self._groups if with_buffers else []
        return Snapshot((f for f in found if id(f.value) not in unused), groups)

    @contextlib.contextmanager
    def evaluating(self) -> Iterator[None]:
        """On exit, undo the block's changes to the state that training is known to change.

        Other changes stay, such as a list that only an evaluation appends to.
        """
        self.verify()
        snapshot = self.before_evaluation()
        before, is_new, self._is_new = self.changes.copy(), self._is_new, False
        try:
            yield
        finally:
            with DelayedInterrupt():
                snapshot.put_back()
                self._check(in_pass=False, thorough=False)
                if self.changes.names() != before.names():
                    self._baseline = None
                self.changes, self._is_new = before, is_new

    def check_after_passes(self) -> None:
        """Bring `changes` up to date with what this step's passes have done so far."""
        self._check(in_pass=True, thorough=self._is_new)


def _is_small_buffer(copy: Copy) -> bool:
    return isinstance(copy, TensorCopy) and copy.place.is_buffer and copy.value.numel() <= LARGE


def _is_setup_flag(copy: Copy, baseline: Baseline) -> bool:
    """Return whether an attribute has become True on a module that has gained hooks or layers.

    It is taken for a flag such as `self.is_set_up`. Added hooks and layers are neither undone nor
    saved, so the flag must not be either.
    """
    module = copy.place.module
    return module is not None and copy.place.get() is True and baseline.has_gained_parts(module)


def _reaches(reach: set[Any] | None, copy: Copy) -> bool:
    return reach is None or id(copy.value) in reach or _is_within(copy.place, reach)


def _is_within(place: Place, reach: set[Any] | None) -> bool:
    if reach is None:
        return True
    return not reach.isdisjoint([place.identity, (id(place.holder), None), id(place.get())])
