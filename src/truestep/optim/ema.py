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
from truestep.optim.loads import LoadWatch


@dataclasses.dataclass(frozen=True)
class EMA:
    """The settings of an exponential moving average of the weights, given as `ema=EMA(...)`.

    The average is kept in fp32 and covers trainable parameters and floating-point buffers, except
    the buffers of spectral norm and of quantisers. At update t its decay is
    `decay * (1 - exp(-t / ramp_updates))`, as in MindCV. A skipped step doesn't move it. Weights
    that you load or copy into the network between calls of `train` replace their average. Changes
    between the steps of a run, such as clipping, are averaged as updates are.

    Args:
        decay: The share of the old average that an update keeps, once the ramp is over.
        ramp_updates: The time constant, in updates, with which the decay rises from 0 to `decay`. 0
            uses `decay` from the start.
        start_updates: The value of t before the first update, for a run that continues another
            run's average.
    """

    decay: float = 0.9999
    ramp_updates: int = 2000
    start_updates: int = 0

    def __post_init__(self) -> None:
        check_number("ema_decay", self.decay, least=0, below=1)
        check_count("ramp_updates", self.ramp_updates, least=0)
        check_count("start_updates", self.start_updates, least=0)


def resolve_ema(ema: bool | EMA, ema_decay: float) -> EMA | None:
    """Turn `create_trainer`'s `ema` and `ema_decay` into `EMA` settings, or None for no average."""
    from_decay = EMA(ema_decay)
    if ema is True:
        return from_decay
    if ema is not False and not isinstance(ema, EMA):
        raise TypeError(f"ema must be True, False or a truestep.EMA, got {ema!r}.")
    if ema_decay != EMA.decay:
        warnings.warn(f"ema_decay={ema_decay!r} has no effect without ema=True.", stacklevel=4)
    return ema or None


class MovingAverage(Stateful):
    """The moving average of a network's trainable parameters and floating-point buffers.

    Frozen parameters and attention masks can't change, so they get no copy.

    Args:
        settings: None turns the average off, and it then holds nothing.
        masters: The fp32 master of each half-precision parameter, which is averaged in its place.
        parameters_by_phase: The parameters that each phase (an objective with its own optimizers)
            updates. A parameter's average moves at its phase's updates, and a buffer's at those of
            the nearest parameters.
        left_out: Buffers that get no average.

    Attributes:
        tensors: The averages, by the name of the parameter or buffer.
        loads: Tells which of the network's tensors have been replaced since the last step.
    """

    def __init__(
        self,
        settings: EMA | None,
        network: nn.Module,
        masters: Mapping[Tensor, Tensor],
        device: Device,
        parameters_by_phase: Sequence[Collection[Tensor]],
        left_out: Collection[Tensor] = (),
    ) -> None:
        self.is_on, self._settings = settings is not None, settings or EMA()
        self._network, self._masters, self._device = network, masters, device
        first = self._settings.start_updates
        self._updates = [
            torch.tensor(first, dtype=device.widest, device=device.location)
            for _ in parameters_by_phase
        ]
        self._weight_without_ramp = torch.tensor(
            1 - self._settings.decay, dtype=torch.float32, device=device.location
        )
        # Kept as tensors: converting a Python number costs as much as the operation that uses it.
        decay = self._settings.decay
        constants = [-self._settings.ramp_updates, decay, 1 - decay]
        self._constants = self._updates[0].new_tensor(constants).unbind()
        self.tensors: dict[str, Tensor] = {}
        self._slots: dict[str, tuple[dict[str, Any], str]] = {}
        self._unchanged_buffers: dict[str, Stamp | None] = {}
        self._phase_of = _phases_by_name(network, parameters_by_phase)
        self._names_by_phase: list[list[str]] = [[] for _ in parameters_by_phase]
        self._buffer_names = _averaged_buffers(network, left_out) if self.is_on else []
        self.loads, self._is_in_users_loop = LoadWatch(), False

    def start(self) -> None:
        """Start an average, at the present value, for each tensor that needs one and has none."""
        trainable = [name for name, p in self._network.named_parameters() if p.requires_grad]
        for name in (*trainable, *self._buffer_names) if self.is_on else ():
            self._track(name)

    def values(self) -> dict[str, Tensor]:
        """Return the averages by name, except that a replaced tensor stands for its average.

        A forward pass in train mode changes buffers too. So a buffer that was not loaded counts as
        replaced only if a parameter does.
        """
        loads, slots = self.loads, self._slots
        changed = [name for name in self.tensors if loads.has_changed(*slots[name])]
        if set(changed) <= set(self._buffer_names):
            changed = [name for name in changed if loads.was_loaded(*slots[name])]
        return self.tensors | {
            name: self.live(name).detach().to(self.tensors[name].dtype) for name in changed
        }

    def begin_run(self) -> None:
        """Restart the average of each tensor that has been replaced since the last step."""
        if self.loads.before:
            for name, value in self.values().items():
                if not self._is_reshaped(name):
                    self.tensors[name].copy_(value)
        self.loads.forget()
        self._is_in_users_loop = False

    def begin_users_step(self) -> None:
        """Prepare for a call of `Trainer.step`. What has changed since the last call is an edit."""
        if self._is_in_users_loop:
            self.loads.forget(as_edits=True)
        else:
            self.begin_run()
            self._is_in_users_loop = True

    def end_run(self) -> None:
        """Let a change of any kind replace a tensor's average, from here until the next step."""
        # A large buffer that training has never changed would cost each run two reads of it.
        self.loads.note_all(but=[self._slots[name] for name in self._unchanged_buffers])
        self._is_in_users_loop = False

    def _track(self, name: str) -> None:
        """Start the average of the parameter or buffer `name`, unless it has one."""
        if name not in self.tensors:
            path, _, key = name.rpartition(".")
            module = nn.Module.get_submodule(self._network, path)  # TorchScript hides this method.
            buffers = private.buffer_table(module)
            self._slots[name] = buffers if key in buffers else private.parameter_table(module), key
            self.loads.add(module, *self._slots[name])
            value = self.live(name)
            value = self._masters.get(value, value).detach()
            self.tensors[name] = value.to(
                torch.promote_types(value.dtype, torch.float32), copy=True
            )
            self._names_by_phase[self._phase_of.get(name, 0)].append(name)
            if key in buffers and value.numel() > LARGE and not value.is_meta:
                self._unchanged_buffers[name] = None

    def live(self, name: str) -> Tensor:
        """Return the network's parameter or buffer of that name, as opposed to its average."""
        holder, key = self._slots[name]
        return holder[key]

    def writes(self, applied: Tensor, skip: Tensor, phase: int) -> list[Write]:
        """Return the calls that update the averages, to be made after the weights' update.

        They cover the tensors that objective number `phase` trains, which is all of them if there
        is only one. `applied` and `skip` are complementary 0-or-1 tensors. A skip changes nothing.
        """
        if not self.is_on:
            return []
        writes: list[Write] = [functools.partial(self._updates[phase].add_, applied)]
        if self._settings.ramp_updates:
            minus_ramp, decay, one_minus_decay = self._constants
            updates = self._updates[phase] + applied
            weight = updates.div_(minus_ramp).exp_().mul_(decay).add_(one_minus_decay).float()
        else:
            weight = self._weight_without_ramp

        names = self._names_by_phase[phase]
        if self._unchanged_buffers:
            names = [name for name in names if not self._is_unchanged(name)]
        if reshaped := [name for name in self._buffer_names if self._is_reshaped(name)]:
            names = [name for name in names if name not in reshaped]
            writes.append(functools.partial(self._restart_averages, reshaped))
        for averages, values in self._operands(names, writes):
            if self._device.has_fused_kernels:
                writes.append(fused_lerp(averages, values, weight, skip))
            else:
                share = weight * applied
                pairs = zip(averages, values, strict=True)
                writes += [functools.partial(a.lerp_, value, share) for a, value in pairs]
        return writes

    def _is_unchanged(self, name: str) -> bool:
        """Return whether `name` is a large buffer that has always equalled its average.

        Such a buffer, typically a constant table, is left out of the update.
        """
        if name not in self._unchanged_buffers:
            return False
        live, average = self.live(name), self.tensors[name]
        if self._is_reshaped(name) or (
            write_stamp(live) != self._unchanged_buffers[name]
            and not average.equal(live.to(average.dtype))
        ):
            del self._unchanged_buffers[name]
            return False
        self._unchanged_buffers[name] = write_stamp(live)
        return True

    def _is_reshaped(self, name: str) -> bool:
        """Return whether the tensor `name` has been set to None, or changed its shape."""
        return self.tensors[name].shape != getattr(self.live(name), "shape", None)

    def _restart_averages(self, names: list[str]) -> None:
        """Restart the averages of buffers whose shape has changed, and drop those set to None."""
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
        """Return, for each dtype, a list of averages and the list of values that they move to.

        A value whose dtype or strides differ from its average's is replaced by a temporary tensor,
        and the copy that fills the temporary is appended to `writes`.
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
        """Return the averages under the network's state-dict keys. A tied tensor has several."""
        averages = {id(self.live(name)): average for name, average in self.values().items()}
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
        self.loads.forget()
        self._is_in_users_loop = False
        live = self._network.state_dict(keep_vars=True)
        by_tensor = {id(live[key]): value for key, value in saved.placed("ema", live).items()}
        self._buffer_names = [name for name in self._buffer_names if name in live]
        buffers = [(name, live[name]) for name in self._buffer_names]
        for name, tensor in (*self._network.named_parameters(), *buffers):
            if id(tensor) in by_tensor:
                self._track(name)
                self.tensors[name].copy_(by_tensor[id(tensor)])


def _averaged_buffers(network: nn.Module, left_out: Collection[Tensor]) -> list[str]:
    """Return the names of the buffers to average: those that are saved, dense and floating-point.

    Buffers with infinities, such as attention masks, are left out, as are those in `left_out` and
    those from `_not_averaged`.
    """
    saved = set(map(id, network.state_dict(keep_vars=True).values()))
    excluded = {id(buffer) for module in network.modules() for buffer in _not_averaged(module)}
    saved -= excluded | set(map(id, left_out))
    return [
        name
        for name, buffer in network.named_buffers()
        if id(buffer) in saved and buffer.is_floating_point() and buffer.layout == torch.strided
        if is_finite(buffer)
    ]


def _not_averaged(module: nn.Module) -> Iterable[Tensor]:
    """Return the module's buffers whose average would not be a valid value.

    Spectral norm's vectors must have length 1, and a quantiser's scale must fit its zero point.
    """
    if type(module).__module__.startswith(("torch.ao.quantization", "torchao.")):
        return module.buffers(recurse=False)
    return private.spectral_norm_vectors(module)


def _phases_by_name(
    network: nn.Module, parameters_by_phase: Sequence[Collection[Tensor]]
) -> dict[str, int]:
    """Map each parameter's and buffer's name to the phase whose updates move its average.

    A phase is an objective with its own optimizers, and with only one the result is {}. A tensor
    that no phase updates gets the phase of the nearest module with trained parameters.
    """
    phase_of = {p: index for index, group in enumerate(parameters_by_phase) for p in group}
    phases: dict[str, int] = {}

    def visit(module: nn.Module, prefix: str, phase: int) -> None:
        phase = next((phase_of[p] for p in module.parameters() if p in phase_of), phase)
        tensors = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        phases.update({prefix + name: phase_of.get(tensor, phase) for name, tensor in tensors})
        for name, child in module.named_children():
            visit(child, f"{prefix}{name}.", phase)

    if len(parameters_by_phase) > 1:
        visit(network, "", 0)
    return phases
