"""Finding the loss scales and the black list with which a batch runs well."""

import collections
import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn

from truestep._support.floats import HALVES
from truestep.precision import lists, operations
from truestep.precision.doctor.faults import Fault, enclosing_paths, first_fault
from truestep.precision.doctor.probe import Probe
from truestep.precision.doctor.trace import Event, Trace
from truestep.precision.levels import Precision

_LARGEST_EXPONENT = 32
_MAX_ROUNDS = 16


@dataclass
class PassOutcome:
    """The record of one pass at one loss scale, and the first tensor that went wrong, if any."""

    trace: Trace
    fault: Fault | None

    @property
    def healthy(self) -> bool:
        return self.fault is None and self.trace.finite


class PrecisionTrial:
    """Runs one batch under fixed AMP options at various loss scales, and caches each outcome."""

    def __init__(self, probe: Probe, reference: Trace, precision: Precision) -> None:
        self.probe, self.reference, self.precision = probe, reference, precision
        self._outcomes: dict[float, PassOutcome] = {}

    def at(self, scale: float) -> PassOutcome:
        if scale not in self._outcomes:
            trace = self.probe.run(self.precision, scale)
            self._outcomes[scale] = PassOutcome(trace, first_fault(trace, self.reference))
        return self._outcomes[scale]

    def best(self) -> PassOutcome:
        """Return the outcome of a pass at the loss scale that is most likely to work.

        That is 1, or if gradients underflow there, the largest power of two that doesn't overflow.
        """
        plain = self.at(1)
        if plain.fault and plain.fault.kind == "underflow":
            return self.at(2 ** self._largest_finite_exponent())
        return plain

    def safe_scales(self) -> tuple[float, float] | None:
        """Return the range of powers of two that are safe loss scales, or None if none is.

        Below the range gradients underflow, and above it they overflow.
        """
        if not self.best().healthy:
            return None
        high = self._largest_finite_exponent()
        low = _last_that_holds(lambda power: not self.at(2**power).healthy, -1, high, guess=0) + 1
        return 2.0**low, 2.0**high

    def _largest_finite_exponent(self) -> int:
        events = self.at(1).trace.events
        peaks = [e.values.peak for e in events if e.backward and e.values.finite]
        room = torch.finfo(self.precision.dtype).max / max([*peaks, 1e-30])
        guess = min(max(math.floor(math.log2(room)), 0), _LARGEST_EXPONENT)
        return _last_that_holds(
            lambda power: self.at(2**power).trace.finite, 0, _LARGEST_EXPONENT + 1, guess
        )


def _last_that_holds(holds: Callable[[int], bool], low: int, high: int, guess: int) -> int:
    """Return the largest integer in `[low, high)` for which `holds` is true, by bisection.

    `holds` is taken to be true at `low` and false at `high`. Each call costs a pass, so `guess` and
    its neighbours are tried first.
    """
    tries = [guess, guess + 1, guess - 1]
    while high - low > 1:
        middle = next((number for number in tries if low < number < high), (low + high) // 2)
        low, high = (middle, high) if holds(middle) else (low, middle)
    return low


def find_black_list(
    network: nn.Module, with_entries: Callable[[list[str]], PrecisionTrial]
) -> tuple[list[str], Fault | None] | None:
    """Search for `amp_black_list` entries with which the batch runs well in half precision.

    Each round adds an entry that moves the first failing operation to fp32. Then entries that prove
    unneeded are dropped, since an overflow can be harmless, as in a mask.

    Args:
        with_entries: Returns a `PrecisionTrial` of the batch, with these entries added to the black
            list.

    Returns:
        The entries, and the fault that called for the first of them. None if no list was found.
    """
    faults_by_entry: dict[str, Fault] = {}

    def entries(without: str | None = None) -> list[str]:
        return _shortened([name for name in faults_by_entry if name != without], network)

    while not (outcome := with_entries(entries()).best()).healthy:
        if outcome.fault is None or len(faults_by_entry) == _MAX_ROUNDS:
            return None
        entry = _entry_to_add(outcome.fault.event, outcome.trace, entries(), network)
        if entry is None:
            return None
        faults_by_entry[entry] = outcome.fault
    for name in list(faults_by_entry)[:-1]:
        still_listed = _covered_modules([name], network) & _covered_modules(
            entries(without=name), network
        )
        if not still_listed and with_entries(entries(without=name)).best().healthy:
            del faults_by_entry[name]
    return entries(), next(iter(faults_by_entry.values()), None)


def _entry_to_add(event: Event, trace: Trace, entries: list[str], network: nn.Module) -> str | None:
    """Return the black-list entry that moves the operation of `event` to fp32.

    That is its module's path, or the operation's name if the network's own `forward` calls it. If
    it is already listed, or can't be, return the entry for the latest earlier operation that gave a
    half result. Return None if there is no such entry.
    """
    listed = _covered_modules(entries, network)
    modules = dict(network.named_modules())

    def entry_for(event: Event) -> str | None:
        path, operation, _ = event.site
        if path is None or modules[path] in listed:
            return None
        if path:
            return path
        usable = event.key and operations.look_up(operation) and not operation.endswith("_")
        return operation if usable and operation not in entries else None

    forward = [earlier for earlier in trace.events if not earlier.backward]
    end = next((n for n, earlier in enumerate(forward) if earlier.site == event.site), None)
    halves = [earlier for earlier in forward[:end] if earlier.values.dtype in HALVES]
    return next(filter(None, map(entry_for, [event, *reversed(halves)])), None)


def _shortened(paths: list[str], network: nn.Module) -> list[str]:
    """Shorten a black list of more than two module paths, where that is possible.

    If all paths but the first share a glob, a class or a parent module, one entry replaces them.
    Otherwise three or more paths are replaced by their parent. The result may cover more modules.
    """
    modules = dict(network.named_modules())
    if len(paths) <= 2 or not all(path in modules for path in paths):
        return paths
    first, *rest = paths
    shared = set.intersection(*({*enclosing_paths(p)[1:], type(modules[p]).__name__} for p in rest))
    if len({path[:-1] for path in rest}) == 1:
        shared.add(f"{rest[0][:-1]}[{''.join(sorted(path[-1] for path in rest))}]")
    if not shared:
        parents = collections.Counter(
            parent for path in paths for parent in enclosing_paths(path)[1:-1]
        )
        parent = max((p for p, count in parents.items() if count > 2), key=len, default=None)
        if parent is None:
            return paths
        merged = dict.fromkeys(
            parent if parent in enclosing_paths(path) else path for path in paths
        )
        return _shortened(list(merged), network)
    covers = {entry: _covered_modules([entry], network) for entry in sorted(shared)}
    # A custom layer class that failed three times is likely to fail in its other instances too.
    first_class = type(modules[first]).__name__
    if first_class in shared and not hasattr(nn, first_class):
        return [first_class]
    entry = min(covers, key=lambda text: len(covers[text]))
    return [entry] if modules[first] in covers[entry] else [first, entry]


def _covered_modules(entries: list[str], network: nn.Module) -> set[nn.Module]:
    """Return the modules that these black-list entries put in fp32, with their descendants."""
    matches = lists.match_list("amp_black_list", entries, network)
    return {inner for match in matches for module in match.modules for inner in module.modules()}
