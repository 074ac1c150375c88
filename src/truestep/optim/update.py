"""Checking the user's optimizers, and running their update within a step."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Muon, Optimizer

from truestep._support import shards
from truestep._support.stateful import Change, SavedState, Stateful, Write
from truestep.devices import Device
from truestep.errors import CheckpointError, InputError
from truestep.optim.backup import Backup
from truestep.optim.fused import fused_writes, is_fusable
from truestep.optim.gradients import Gradients
from truestep.optim.low_bit import is_low_bit, make_rates_tensors
from truestep.optim.saved import SavedOptimizer


def resolve_optimizers(optimizer: Any, owners: Sequence[nn.Module]) -> list[Optimizer]:
    """Return `optimizer`, which is one optimizer or several, as a checked list.

    Raises if an optimizer needs a closure, holds a parameter that no module in `owners` has, or
    shares a parameter with another optimizer.
    """
    optimizers = list(optimizer) if isinstance(optimizer, list | tuple) else [optimizer]
    if not optimizers or not all(isinstance(each, Optimizer) for each in optimizers):
        raise TypeError(
            f"optimizer must be a torch.optim.Optimizer or a list of them, got {optimizer!r}."
        )
    names: dict[Tensor, str] = {p: name for owner in owners for name, p in owner.named_parameters()}
    taken: set[Tensor] = set()
    for each in optimizers:
        closure = inspect.signature(type(each).step).parameters.get("closure")
        if closure is not None and closure.default is inspect.Parameter.empty:
            raise InputError(
                f"optimizer {type(each).__name__} needs a closure, to run the network several "
                "times in one step. Use one that needs only the gradient, such as SGD or AdamW."
            )
        held = set(held_parameters(each))
        if strangers := held - names.keys():
            raise InputError(
                f"optimizer {type(each).__name__} holds {len(strangers)} parameters that belong "
                "to neither the network nor the loss. Build it on network.parameters()."
            )
        if shared := held & taken:
            raise InputError(
                f"optimizer is a list in which two hold {min(names[p] for p in shared)!r}. "
                "Give each parameter to one of them."
            )
        taken |= held
    return optimizers


def held_groups(optimizer: Optimizer) -> list[list[Tensor]]:
    """Return the parameters in each of an optimizer's groups, as the network has them.

    Where the optimizer holds an fp32 master, the result has the half-precision parameter.
    """
    originals = {master: p for p, master in vars(optimizer).get("_truestep_masters", {}).items()}
    return [[originals.get(p, p) for p in group["params"]] for group in optimizer.param_groups]


def held_parameters(optimizer: Optimizer) -> list[Tensor]:
    """Return the network's parameters that an optimizer trains, over all of its groups."""
    return list(itertools.chain.from_iterable(held_groups(optimizer)))


@contextlib.contextmanager
def _without_foreach_on_mixed_groups(optimizer: Optimizer) -> Iterator[None]:
    """Inside the block, turn `foreach` off for groups whose parameters are on several meshes.

    On a GPU, optimizers default to one `foreach` call for a whole group. That call fails on a mix
    of plain tensors and DTensors, or of DTensors on different meshes.
    """
    mixed = [
        group
        for group in optimizer.param_groups
        if group.get("foreach", False) is None and len(shards.by_mesh(group["params"])) > 1
    ]
    for group in mixed:
        group["foreach"] = False
    try:
        yield
    finally:
        for group in mixed:
            group["foreach"] = None


class Update(Stateful):
    """The part of a step that runs the optimizers, unless the step is skipped.

    Fused SGD, Adam, AdamW and Muon take the skip flag on the device. For any other optimizer, the
    host reads the flag once a step and calls `step()` or not.

    Attributes:
        observers: The optimizers that watch the passes through `observe_batch`, such as THOR.
        is_fused: Whether the last step used the fused kernels. Before the first step, whether it is
            expected to.
    """

    def __init__(
        self, optimizers: list[Optimizer], device: Device, sum_over_ranks: Callable[[Tensor], Any]
    ) -> None:
        self.optimizers, self._sum_over_ranks = optimizers, sum_over_ranks
        self._device, self._saved = device, list(map(SavedOptimizer, optimizers))
        self.observers: list[Any] = [o for o in optimizers if hasattr(o, "observe_batch")]
        self._backup: Backup | None = None
        self.is_fused = self.is_fusable()

    def is_fusable(self) -> bool:
        """Return whether fused kernels on this device can stand in for every optimizer's `step`."""
        return self._device.has_fused_kernels and all(map(is_fusable, self.optimizers))

    def parameters(self) -> list[Tensor]:
        """Return the tensors in the optimizers' groups: parameters, or their fp32 masters."""
        return [p for o in self.optimizers for group in o.param_groups for p in group["params"]]

    def group_sizes(self) -> list[int]:
        return [len(group["params"]) for o in self.optimizers for group in o.param_groups]

    def observing(self, gradient_scale: Tensor) -> contextlib.ExitStack:
        """Return a context in which optimizers such as THOR record one batch's layer statistics.

        `gradient_scale` is the loss that goes backward, divided by the sum of the items' losses.
        """
        stack = contextlib.ExitStack()
        for observer in self.observers:
            stack.enter_context(observer.observe_batch(gradient_scale))
        return stack

    def writes(
        self, gradients: Gradients, rates: Tensor, skip: Tensor, items: Tensor | float
    ) -> list[Write]:
        """Return the calls that update the weights, without making them yet.

        Whatever may fail half-way is in the first call, which `undo` can take back.

        Args:
            rates: The learning rate of each parameter group, over all optimizers.
            skip: A scalar that is 1 if the step is skipped, and 0 otherwise.
            items: How many items the step's mean loss covers.
        """
        self.is_fused = gradients.dense_fp32 and self.is_fusable()
        if not self.is_fused:
            applied = not skip
            steps = [functools.partial(self._step_on_host, applied, gradients, items)]
            return self._with_backup(self.optimizers if applied else [], steps)

        divisor = None if gradients.divisor is None else gradients.divisor.float()
        remaining = iter((rates if rates.is_cpu else rates.float()).unbind())
        kernels: list[Write] = []
        muons: dict[Optimizer, list[Write]] = {}
        for optimizer in self.optimizers:
            group_rates = [next(remaining) for _ in optimizer.param_groups]
            into = muons.setdefault(optimizer, []) if isinstance(optimizer, Muon) else kernels
            into += fused_writes(optimizer, group_rates, divisor, skip)
        if muons:
            return self._with_backup(list(muons), itertools.chain(*muons.values())) + kernels
        return kernels

    def merged(self, writes: list[Write], gradients: Gradients) -> list[Write]:
        """Return the calls to make for all of a step's `writes`. A subclass merges kernels."""
        return writes

    def _step_on_host(self, applied: bool, gradients: Gradients, items: Tensor | float) -> None:
        """Run the optimizers' own `step` methods if `applied`, in place of the fused kernels.

        Optimizers that record the passes, such as THOR, get `end_step` first, even for a skipped
        step.
        """
        for observer in self.observers:
            observer.end_step(applied, self._sum_over_ranks, items)
        if applied:
            gradients.apply_divisor()
            with torch.enable_grad():
                for optimizer in self.optimizers:
                    if is_low_bit(optimizer):
                        make_rates_tensors(optimizer)
                    with _without_foreach_on_mixed_groups(optimizer):
                        optimizer.step()

    def _with_backup(self, optimizers: list[Optimizer], steps: Iterable[Write]) -> list[Write]:
        """Return two calls: one backs the optimizers up and runs `steps`, one frees the backup."""

        def run() -> None:
            self._backup = Backup(optimizers)
            for step in steps:
                step()

        return [run, functools.partial(setattr, self, "_backup", None)]

    @torch.no_grad()
    def undo(self) -> bool:
        """Drop the gradients and revert a partial update. Return False if it can't be reverted."""
        backup, self._backup = self._backup, None
        is_undone = backup is None or backup.restore()
        for observer in self.observers:
            observer.zero_grad()
        for parameter in self.parameters():  # These may be masters, which the network lacks.
            parameter.grad = None
        return is_undone

    def replica_state(self) -> dict[str, Any]:
        return {"optimizers": [optimizer.state_dict() for optimizer in self._saved]}

    def changes(self, saved: SavedState) -> Iterator[Change]:
        states = saved.entries["optimizers"]
        if len(states) != len(self._saved):
            raise CheckpointError(f"it has {len(states)} optimizers, not {len(self._saved)}")
        for optimizer, state in zip(self._saved, states, strict=True):
            for group, key, then, now in optimizer.changes(state):
                yield Change(f"{key} of parameter group {group}", then, now)

    def restore(self, saved: SavedState) -> None:
        for optimizer, state in zip(self._saved, saved.entries["optimizers"], strict=True):
            optimizer.load_state_dict(state, saved.place)
