"""The exponential moving average of a network's weights."""

import dataclasses
import functools
import itertools
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from truestep._support import private
from truestep._support.checks import check_count, check_number
from truestep._support.private import local
from truestep._support.stateful import SavedState, Stateful, Write
from truestep._support.tensors import (
    all_dense_fp32,
    all_local,
    is_finite,
    strides_of,
)
from truestep._support.write_stamps import LARGE, Stamp, write_stamp
from truestep.devices import Device
from truestep.optim.fused import fused_lerp


@dataclasses.dataclass(frozen=True)
class EMA:
    """An fp32 average of the parameters and float buffers.

    At update t its decay is `decay * (1 - exp(-t / ramp_updates))`, as in MindCV.

    Args:
        ramp_updates: How slowly the decay rises to `decay`. 0 means no ramp.
        start_updates: What t counts on from, for a run that continues another's average.
    """

    decay: float = 0.9999
    ramp_updates: int = 2000
    start_updates: int = 0

    def __post_init__(self) -> None:
        check_number("ema_decay", self.decay, least=0, below=1)
        check_count("ramp_updates", self.ramp_updates, least=0)
        check_count("start_updates", self.start_updates, least=0)


def resolve_ema(ema: bool | EMA, ema_decay: float) -> EMA | None:
    """The average that these options of `create_trainer` ask for."""
    from_decay = EMA(ema_decay)
    if ema is True:
        return from_decay
    if ema is not False and not isinstance(ema, EMA):
        raise TypeError(f"ema must be True, False or a truestep.EMA, got {ema!r}.")
    if ema_decay != EMA.decay:
        warnings.warn(f"ema_decay={ema_decay!r} has no effect without ema=True.", stacklevel=4)
    return ema or None


class MovingAverage(Stateful):
    """The average of whatever can change: frozen parameters and masks get no copy.

    With `settings=None` it is off, and holds nothing.

    Args:
        owned: For each phase, the parameters that it updates. A tensor's average moves with the
            updates of its phase, and a buffer belongs to that of the nearest parameters.
        left_out: Buffers that get no average.
    """

    def __init__(
        self,
        settings: EMA | None,
        network: nn.Module,
        masters: Mapping[Tensor, Tensor],
        device: Device,
        owned: Sequence[Collection[Tensor]],
        left_out: Collection[Tensor] = (),
    ) -> None:
        self.is_on, self._settings = settings is not None, settings or EMA()
        self._network, self._masters, self._device = network, masters, device
        first = self._settings.start_updates
        self._updates = [
            torch.tensor(first, dtype=device.widest, device=device.location) for _ in owned
        ]
        self._weight_without_ramp = torch.tensor(
            1 - self._settings.decay, dtype=torch.float32, device=device.location
        )
        # As tensors, since wrapping a Python number costs as much as a scalar operation does.
        decay = self._settings.decay
        constants = [-self._settings.ramp_updates, decay, 1 - decay]
        self._constants = self._updates[0].new_tensor(constants).unbind()
        self.tensors: dict[str, Tensor] = {}
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._constant: dict[str, Stamp | None] = {}
        self._phase_of = _phases_by_name(network, owned)
        self._names_by_phase: list[list[str]] = [[] for _ in owned]
        self._buffer_names = _averaged_buffers(network, left_out) if self.is_on else []

    def start(self) -> None:
        """Begin averaging, from its present value, each tensor that has no average yet."""
        trainable = [name for name, p in self._network.named_parameters() if p.requires_grad]
        for name in (*trainable, *self._buffer_names) if self.is_on else ():
            self._track(name)

    def _track(self, name: str) -> None:
        if name not in self.tensors:
            path, _, key = name.rpartition(".")
            module = self._network.get_submodule(path)
            buffers = private.buffer_table(module)
            self._slots[name] = buffers if key in buffers else private.parameter_table(module), key
            value = self.live(name)
            value = self._masters.get(value, value).detach()
            self.tensors[name] = value.to(
                torch.promote_types(value.dtype, torch.float32), copy=True
            )
            self._names_by_phase[self._phase_of.get(name, 0)].append(name)
            if key in buffers and value.numel() > LARGE and not value.is_meta:
                self._constant[name] = None

    def live(self, name: str) -> Tensor:
        """The network's own tensor of that name."""
        holder, key = self._slots[name]
        return holder[key]

    def writes(self, applied: Tensor, skip: Tensor, phase: int) -> list[Write]:
        """The move of that phase's averages, to be made once the weights have been updated."""
        if not self.is_on:
            return []
        writes: list[Write] = [functools.partial(self._updates[phase].add_, applied)]
        if self._settings.ramp_updates:
            minus_ramp, most, least = self._constants
            updates = self._updates[phase] + applied
            weight = updates.div_(minus_ramp).exp_().mul_(most).add_(least).float()
        else:
            weight = self._weight_without_ramp

        names = self._names_by_phase[phase]
        if self._constant:
            names = [name for name in names if not self._is_constant(name)]
        if reshaped := [name for name in self._buffer_names if self._is_reshaped(name)]:
            names = [name for name in names if name not in reshaped]
            writes.append(functools.partial(self._start_afresh, reshaped))
        for averages, values in self._operands(names, writes):
            if self._device.has_fused_kernels:
                writes.append(fused_lerp(averages, values, weight, skip))
            else:
                share = weight * applied
                pairs = zip(averages, values, strict=True)
                writes += [functools.partial(a.lerp_, value, share) for a, value in pairs]
        return writes

    def _is_constant(self, name: str) -> bool:
        """A large buffer needs no averaging for as long as it has always equalled its average."""
        if name not in self._constant:
            return False
        live, average = self.live(name), self.tensors[name]
        if self._is_reshaped(name) or (
            write_stamp(live) != self._constant[name] and not average.equal(live.to(average.dtype))
        ):
            del self._constant[name]
            return False
        self._constant[name] = write_stamp(live)
        return True

    def _is_reshaped(self, name: str) -> bool:
        return self.tensors[name].shape != getattr(self.live(name), "shape", None)

    def _start_afresh(self, names: list[str]) -> None:
        """A buffer that has changed its shape is averaged anew. One set to None no longer is."""
        for name in [name for name in names if name in self.tensors and self._is_reshaped(name)]:
            if self.live(name) is None:
                self._names_by_phase[self._phase_of.get(name, 0)].remove(name)
                self._buffer_names.remove(name)
                del self.tensors[name]
            else:
                self.tensors[name] = self.live(name).to(self.tensors[name].dtype, copy=True)

    def _operands(
        self, names: list[str], writes: list[Write]
    ) -> Iterable[tuple[list[Tensor], list[Tensor]]]:
        """Lists of averages and of the values that they follow, each pair in one dtype.

        A value of another dtype or layout gets a stand-in, and `writes` the copy that fills it.
        """
        values = [holder[key] for holder, key in map(self._slots.__getitem__, names)]
        averages = list(map(self.tensors.__getitem__, names))
        if all_dense_fp32(values) and strides_of(values) == strides_of(averages):
            return [(all_local(averages), all_local(values))] if values else []
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for average, value in zip(averages, values, strict=True):
            average, value = local(average), local(self._masters.get(value, value))
            if (value.dtype, value.stride()) != (average.dtype, average.stride()):
                value, source = torch.empty_like(average), value
                writes.append(functools.partial(value.copy_, source))
            pair = by_dtype.setdefault(average.dtype.to_real(), ([], []))
            for side, tensor in zip(pair, (average, value), strict=True):
                side.append(torch.view_as_real(tensor) if tensor.is_complex() else tensor)
        return by_dtype.values()

    def state_dict(self) -> dict[str, Tensor]:
        """The averages, under each of a tied tensor's keys."""
        averages = {id(self.live(name)): average for name, average in self.tensors.items()}
        live = self._network.state_dict(keep_vars=True)
        return {key: averages[id(value)] for key, value in live.items() if id(value) in averages}

    def replica_state(self) -> dict[str, Any]:
        return {"ema": self.state_dict() if self.is_on else None}

    def shared_state(self) -> dict[str, Any]:
        first, *others = map(int, self._updates) if self.is_on else [None]
        return {"ema_updates": first} | ({"ema_updates_of_other_phases": others} if others else {})

    def restore(self, saved: SavedState) -> None:
        if not self.is_on:
            return
        counts = [
            saved.entries["ema_updates"],
            *saved.entries.get("ema_updates_of_other_phases", ()),
        ]
        for updates, count in itertools.zip_longest(self._updates, counts):
            updates.fill_(self._settings.start_updates if count is None else count)  # type: ignore[union-attr]
        for names in self._names_by_phase:
            names.clear()
        self.tensors.clear()
        self._slots.clear()
        live = self._network.state_dict(keep_vars=True)
        by_tensor = {id(live[key]): value for key, value in saved.placed("ema", live).items()}
        self._buffer_names = [name for name in self._buffer_names if name in live]
        buffers = [(name, live[name]) for name in self._buffer_names]
        for name, tensor in (*self._network.named_parameters(), *buffers):
            if id(tensor) in by_tensor:
                self._track(name)
                self.tensors[name].copy_(by_tensor[id(tensor)])


def _averaged_buffers(network: nn.Module, left_out: Collection[Tensor]) -> list[str]:
    """The saved float buffers, but for masks and those whose average would not be valid."""
    saved = set(map(id, network.state_dict(keep_vars=True).values()))
    apart = {id(buffer) for module in network.modules() for buffer in _not_averaged(module)}
    saved -= apart | set(map(id, left_out))
    return [
        name
        for name, buffer in network.named_buffers()
        if id(buffer) in saved and buffer.is_floating_point() and buffer.layout == torch.strided
        if is_finite(buffer)
    ]


def _not_averaged(module: nn.Module) -> Iterable[Tensor]:
    """Spectral norm's vectors have length 1, and a quantiser's scale fits its zero point."""
    if type(module).__module__.startswith(("torch.ao.quantization", "torchao.")):
        return module.buffers(recurse=False)
    return private.spectral_norm_vectors(module)


def _phases_by_name(network: nn.Module, owned: Sequence[Collection[Tensor]]) -> dict[str, int]:
    """The phase of each parameter and buffer. One that no phase updates is its module's."""
    phase_of = {parameter: place for place, own in enumerate(owned) for parameter in own}
    phases: dict[str, int] = {}

    def visit(module: nn.Module, prefix: str, phase: int) -> None:
        phase = next((phase_of[p] for p in module.parameters() if p in phase_of), phase)
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        phases.update({prefix + name: phase_of.get(tensor, phase) for name, tensor in tensors})
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", phase)

    if len(owned) > 1:
        visit(network, "", 0)
    return phases
