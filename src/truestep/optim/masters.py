"""fp32 master weights, for a network whose parameters are in half precision."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support import private
from truestep._support.floats import to_fp32
from truestep._support.private import local
from truestep._support.stateful import SavedState, Stateful, Write


def rebind(optimizers: Sequence[Optimizer], replacements: Mapping[Tensor, Tensor]) -> None:
    """Swap parameters in the optimizers' groups for their `replacements`, keeping their state."""
    for optimizer in optimizers:
        for group in optimizer.param_groups:
            group["params"][:] = [replacements.get(p, p) for p in group["params"]]
        for old in [p for p in optimizer.state if p in replacements]:
            optimizer.state[replacements[old]] = optimizer.state.pop(old)


class Masters(Stateful):
    """The fp32 copies of half-precision parameters, which the optimizers update in their place.

    After each step, the masters are rounded and copied into the network.

    Attributes:
        of: The master of each half-precision parameter that has one.
    """

    def __init__(self, optimizers: Sequence[Optimizer], model: nn.Module) -> None:
        self.optimizers, self._model = optimizers, model
        self.of: dict[Tensor, Tensor] = {}
        self._versions: dict[Tensor, int] = {}
        for optimizer in optimizers:
            # An optimizer that an earlier trainer has used holds masters already.
            self.of |= vars(optimizer).setdefault("_truestep_masters", {})

    def follow_device(self) -> None:
        """Move masters that an earlier trainer created to their parameters' present device."""
        for parameter, master in self.of.items():
            if master.device != parameter.device:
                master.data = master.data.to(parameter.device)

    def adopt(self, frozen_too: Collection[Tensor] = ()) -> None:
        """Create an fp32 copy of each trainable half-precision parameter that an optimizer holds.

        That master weight replaces the parameter in the optimizer. The frozen parameters in
        `frozen_too` get one as well.
        """
        for optimizer in self.optimizers:
            fresh: dict[Tensor, Tensor] = {
                p: nn.Parameter(p.detach().float())
                for group in optimizer.param_groups
                for p in group["params"]
                if p.dtype in (torch.float16, torch.bfloat16)
                and (p.requires_grad or p in frozen_too)
            }
            for parameter in (p for p in fresh if p in optimizer.state):
                optimizer.state[parameter] = to_fp32(optimizer.state[parameter])
            rebind([optimizer], fresh)
            vars(optimizer)["_truestep_masters"] |= fresh
            self.of |= fresh

    @torch.no_grad()
    def follow_network(self) -> None:
        """Copy into the masters any weights that the user has changed since the last step.

        An element that still equals its rounded master keeps the master's precision.
        """
        for parameter, master in self.of.items():
            if self._versions.get(parameter) != private.version(parameter):
                unchanged = master.to(parameter.dtype) == parameter
                master.copy_(torch.where(unchanged, master, parameter))

    def take_gradients(self) -> None:
        """Give each master an fp32 copy of its parameter's gradient."""
        for parameter, master in self.of.items():
            master.grad = None if parameter.grad is None else parameter.grad.float()

    def writes(self) -> list[Write]:
        """Return the calls that copy the masters into the network, and free their gradients."""
        if not self.of:
            return []
        parameters, masters = list(map(local, self.of)), list(map(local, self.of.values()))
        return [functools.partial(private.foreach_copy_, parameters, masters), self._end_write]

    def _end_write(self) -> None:
        for master in self.of.values():
            master.grad = None
        self._versions = {parameter: private.version(parameter) for parameter in self.of}

    @torch.no_grad()
    def write_network(self) -> None:
        for write in self.writes():
            write()

    def replica_state(self) -> dict[str, Any]:
        self.follow_network()
        parameters = self._model.named_parameters()
        return {"masters": {name: self.of[p].detach() for name, p in parameters if p in self.of}}

    def restore(self, saved: SavedState) -> None:
        parameters = dict(self._model.named_parameters())
        self.adopt({parameters[name] for name in saved.entries["masters"]})
        for name, value in saved.placed("masters", parameters).items():
            if parameters[name] in self.of:
                self.of[parameters[name]].copy_(value)
