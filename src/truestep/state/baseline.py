"""Detects cheaply when an object of the user's, which has been constant so far, first changes."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from truestep._support import private
from truestep._support.tensors import bytes_of
from truestep._support.write_stamps import LARGE, latest_mark, write_stamp
from truestep.state.copies import BindingCopy, Copy, KeysCopy, TensorCopy, copy_of, flat_copy
from truestep.state.places import ABSENT, Place
from truestep.state.walker import LONG, Found, Kind

MOST_COPIED_BYTES = 2**28
"""The most bytes that are copied of tensors and arrays that have never changed, smallest first."""

MOST_OF_A_LARGE_MODEL = 2**24
"""The most bytes that are copied of frozen weights which don't all fit, as under an adapter."""

MOST_QUICK_ITEMS = 2000
"""How many items of containers a `QuickCheck` compares. Of other containers it compares lengths."""

MOST_QUICK_BYTES = 2**16
"""How many bytes a `QuickCheck` compares of arrays, and of tensors whose writes leave no stamp."""

MOST_FALSE_ALARMS = 3
"""After this many steps in which kernels cleared a tensor's mark just by reading, it is ignored."""

_IS_CPU = operator.attrgetter("is_cpu")


class WatchedTensor(TensorCopy):
    """A copy of a tensor, whose values are compared only once the tensor's write stamp has changed.

    The write stamp is the tensor's version counter, together with its address or with a
    copy-on-write mark on its storage. Reading it doesn't wait for the device.

    Attributes:
        is_marked: Whether the tensor has a copy-on-write mark, which shows every write. Without
            one, a write through `.data` leaves the stamp as it is.
        is_moved_by_hooks: Whether a callback writes to the tensor between all steps, as to an EMA
            teacher. Its values are then neither copied nor compared.
    """

    def __init__(self, found: Found, *, is_whole: bool) -> None:
        super().__init__(found, is_whole=is_whole)
        self._false_alarms: set[int] = set()
        self._rewritten_after: list[int] = []
        # PyTorch fails on `resize_` of marked memory, so only weights and large buffers get a mark.
        may_mark = isinstance(self.value, nn.Parameter) or (
            found.place.is_buffer and self.value.numel() > LARGE
        )
        self.is_marked, self.is_moved_by_hooks = (
            may_mark and bool(write_stamp(self.value).mark),
            False,
        )
        self.stamp = self._read_stamp()

    def _read_stamp(self) -> tuple[int, int]:
        if self.is_marked:
            return write_stamp(self.value)
        return 0 if self.value.is_meta else self.value.data_ptr(), private.version(self.value)

    def was_written(self, step: int, in_pass: bool) -> bool:
        """Return whether the tensor's values have changed, comparing them only if its stamp has.

        `in_pass` says whether a pass of `step` has run since the last call. Writes of the same
        values count as a change once they keep coming, since comparing costs every step its time.
        """
        before, self.stamp = self.stamp, self._read_stamp()
        if self.stamp == before or (self.is_moved_by_hooks and not in_pass):
            return False
        if self.is_moved_by_hooks or self.differs():
            return True
        is_write = self.stamp[1] != before[1]  # Otherwise a kernel has only cleared the mark.
        if in_pass:
            self._false_alarms.add(step)
        elif is_write and step not in self._rewritten_after:
            self._rewritten_after = [*self._rewritten_after[-1:], step]
            if self._rewritten_after[0] == step - 1 > 0:
                self.is_moved_by_hooks = True
                return True
        if len(self._false_alarms) >= MOST_FALSE_ALARMS:
            if is_write:
                return True
            self.is_marked = False
        self.stamp = self._read_stamp()
        return False


class QuickCheck:
    """A check for changes in the user's state that is cheap enough to run twice in every step.

    It compares identities, lengths, tensors' write stamps (such as version counters), and the
    values of a few small objects. Each attribute is a list of `Copy` objects.

    Attributes:
        bindings: Attributes, dict entries and variables, compared by the identity of their values.
        sized: Containers that are compared by their length.
        short: Containers that are compared by their items too.
        compared: Small arrays and tensors, and generators, whose values are compared.
        stamped: Tensors that are compared only after their write stamp has changed.
    """

    def __init__(self, *lists: list[Any]) -> None:
        self.lists = lists
        self.bindings, self.sized, self.short, self.compared, self.stamped = lists
        places = [copy.place for copy in self.bindings]
        in_dicts = [place for place in places if type(place.holder) is dict]
        self._dicts, self._keys = [p.holder for p in in_dicts], [p.key for p in in_dicts]
        self._other_places = [place for place in places if type(place.holder) is not dict]
        self._containers = [copy.value for copy in self.short]
        self._holders = [copy.value for copy in self.sized]
        self._values, self._lengths = self._read_values(), list(map(len, self._holders))
        self._record_stamps()
        self._others = [copy for copy in self.compared if not isinstance(copy, TensorCopy)]
        by_dtype = defaultdict(list)
        for copy in self.compared:
            if isinstance(copy, TensorCopy):
                by_dtype[copy.then.dtype].append(copy)
        self._tensor_groups = [
            (copies, [copy.value for copy in copies], _joined_bytes([c.then for c in copies]))
            for copies in by_dtype.values()
        ]

    def _read_values(self) -> list[object]:
        values = list(map(dict.get, self._dicts, self._keys, itertools.repeat(ABSENT)))
        values += map(Place.get, self._other_places)
        values += itertools.chain(*self._containers)
        return values

    def _record_stamps(self) -> None:
        self._marked = [copy for copy in self.stamped if copy.is_marked]
        self._unmarked = [c for c in self.stamped if not (c.is_marked or c.value.is_meta)]
        self._marked_tensors = [copy.value for copy in self._marked]
        self._unmarked_tensors = [copy.value for copy in self._unmarked]
        self._marks, self._stamps = self._read_marks(), self._read_stamps()

    def _read_marks(self) -> tuple[object, ...]:
        return latest_mark(), private.versions(self._marked_tensors)

    def _read_stamps(self) -> list[tuple[int, int]]:
        addresses = map(Tensor.data_ptr, self._unmarked_tensors)
        return list(zip(addresses, private.versions(self._unmarked_tensors), strict=True))

    def _written(self, step: int, in_pass: bool) -> list[Copy]:
        """Return the copies of the `stamped` tensors that have been written to."""
        before, self._stamps = self._stamps, self._read_stamps()
        written: list[Copy] = []
        if self._stamps != before:
            are_new = map(operator.ne, self._stamps, before)
            pairs = zip(self._unmarked, self._stamps, strict=True)
            for copy, stamp in itertools.compress(pairs, are_new):
                if copy.is_moved_by_hooks and not in_pass:
                    copy.stamp = stamp
                elif copy.was_written(step, in_pass):
                    written.append(copy)
        is_marked = all(map(private.is_copy_on_write, self._marked_tensors))
        if self._marked and not (is_marked and self._read_marks() == self._marks):
            written += [copy for copy in self._marked if copy.was_written(step, in_pass)]
            self._record_stamps()
        return written

    def changes(self, step: int, in_pass: bool) -> list[Copy]:
        """Return the `Copy` of each object that has changed. `in_pass`: whether a pass has run.

        The host waits for the device only to compare a tensor whose write stamp has changed.
        """
        changed: list[Copy] = [copy for copy in self._others if copy.differs()]
        for copies, tensors, then in self._tensor_groups:
            if not all(map(_IS_CPU, tensors)) or _joined_bytes(tensors) != then:
                changed += [copy for copy in copies if copy.differs()]
        values, lengths = self._read_values(), list(map(len, self._holders))
        if lengths != self._lengths:
            sizes = zip(self.sized, lengths, self._lengths, strict=True)
            changed += [copy for copy, now, then in sizes if now != then and copy.differs()]
            self._lengths = lengths
        if len(values) != len(self._values) or not all(map(operator.is_, values, self._values)):
            changed += [copy for copy in self.bindings + self.short if copy.differs()]
            self._values = values
        if self.stamped:
            changed += self._written(step, in_pass)
        return changed and list(_by_place(dict.fromkeys(changed)))


class Baseline:
    """Copies of the user's objects that training has not changed, to detect a first change.

    The attribute `quick` is the cheap check for every step, and `hidden_changes` finds the rest.

    Args:
        earlier: By id, existing copies of tensors that are known to be unchanged, for reuse.

    Attributes:
        small_buffers: The buffers that every step copies, and that `quick` therefore leaves out.
        limits: For each name that is not fully watched, the reason.
    """

    def __init__(self, found: Iterable[Found], earlier: Mapping[int, WatchedTensor]) -> None:
        self.small_buffers: list[Tensor] = []
        self.limits: dict[str, str] = {}
        self.tensors: dict[int, WatchedTensor] = {}
        self._bindings: list[Copy] = []
        self._sized: list[Copy] = []
        self._short: list[Copy] = []
        self._compared: list[Copy] = []
        self._stamped: list[WatchedTensor] = []
        self._slow: list[Copy] = []
        bulky, items = [], 0
        for each in found:
            if each.kind in (Kind.TENSOR, Kind.ARRAY):
                bulky.append(each)
                continue
            copy = copy_of(each)
            if each.kind is Kind.BINDING:
                items += each.place.module is None
                is_quick = each.place.module is not None or items <= MOST_QUICK_ITEMS
                (self._bindings if is_quick else self._slow).append(copy)
            elif each.kind is Kind.KEYS:
                self._sized.append(copy)
            elif each.kind is Kind.CONTENTS:
                self._sized.append(copy)
                is_quick = len(each.value) <= LONG and items + len(each.value) <= MOST_QUICK_ITEMS
                items += len(each.value) * is_quick
                (self._short if is_quick else self._slow).append(copy)
            else:
                self._compared.append(copy)
        self._add_bulky(bulky, earlier)
        self.quick = QuickCheck(
            self._bindings, self._sized, self._short, self._compared, self._stamped
        )

    def quick_among(self, is_wanted: Callable[[Copy], bool]) -> QuickCheck:
        """Return a `QuickCheck` of only those copies for which `is_wanted` is true.

        The new check starts from the present state, so call this right after `quick.changes`.
        """
        return QuickCheck(*(list(filter(is_wanted, copies)) for copies in self.quick.lists))

    def _add_bulky(self, found: list[Found], earlier: Mapping[int, WatchedTensor]) -> None:
        copied = quick = 0
        weights = sum(each.value.nbytes for each in found if isinstance(each.value, nn.Parameter))
        for_weights = MOST_COPIED_BYTES if weights <= MOST_COPIED_BYTES else MOST_OF_A_LARGE_MODEL
        for each in sorted(found, key=lambda each: each.value.nbytes):
            most = for_weights if isinstance(each.value, nn.Parameter) else MOST_COPIED_BYTES
            fits = copied + (size := each.value.nbytes) <= most
            copied += size * fits
            if each.kind is Kind.ARRAY:
                if not fits:
                    self.limits[each.place.name] = "is an array that is too large to be watched"
                    continue
                copy, is_quick = copy_of(each), True
            else:
                is_buffer = each.place.is_buffer and each.value.numel() <= LARGE
                copy = self.tensors[id(each.value)] = earlier.get(id(each.value)) or WatchedTensor(
                    each, is_whole=is_buffer or fits
                )
                copy.place = each.place
                if is_buffer:
                    self.small_buffers.append(each.value)
                    continue
                self._stamped.append(copy)
                is_quick = each.value.is_cpu and copy.is_whole and not copy.is_marked
            quick += size * is_quick
            if is_quick and quick <= MOST_QUICK_BYTES:
                self._compared.append(copy)
            elif each.kind is Kind.ARRAY:
                self._slow.append(copy)

    def has_gained_parts(self, module: nn.Module) -> bool:
        """Return whether the module, or one inside it, has been given new hooks or layers."""
        inside = set(module.modules())
        keys = (c for c in self._sized if isinstance(c, KeysCopy) and c.place.module in inside)
        return any(copy.has_gained_parts() for copy in keys)

    def hidden_changes(self, known: Iterable[str]) -> list[Copy]:
        """Return the copies of changed objects that the cheap check `quick` may miss. This is slow.

        It compares long containers, arrays and tensors by value, except those named in `known`.
        """
        known = set(known)
        tensors = (c for c in self.tensors.values() if not c.is_marked or c.value.numel() <= LARGE)
        copies = [*self._slow, *tensors]
        return [copy for copy in copies if copy.place.name not in known and copy.differs()]


def _joined_bytes(tensors: list[Tensor]) -> bytes:
    """Return the bytes of small CPU tensors, so that one comparison serves them all."""
    return bytes_of(flat_copy(tensors)).numpy().tobytes()


def _by_place(copies: Iterable[Copy]) -> Iterator[Copy]:
    """Yield the copies, replacing each `KeysCopy` by a `BindingCopy` for each added attribute."""
    for copy in copies:
        if isinstance(copy, KeysCopy):
            yield from (BindingCopy(Found(Kind.BINDING, place, ABSENT)) for place in copy.added())
        else:
            yield copy
