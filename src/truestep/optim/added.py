"""Resuming a run whose optimizers gained or lost parameters during training."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError, InputError
from truestep.optim.update import held_groups


@dataclasses.dataclass(eq=False)
class _RestoredGroup:
    """A parameter group that a checkpoint added to `optimizer.param_groups`, at `index`.

    While it is taken out of the optimizer, `group` has its dict and `state` its parameters'
    optimizer state.
    """

    optimizer: Optimizer
    index: int
    parameters: set[Tensor]
    group: dict[str, Any] | None = None
    state: dict[Tensor, Any] = dataclasses.field(default_factory=dict)


class RestoredGroups:
    """The parameter groups that a checkpoint has added, and that the script may add again.

    A resumed script runs its set-up again: `add_param_group` in `on_train_begin`, or after a call
    of `train` that the checkpoint is already past. PyTorch refuses a parameter that the optimizer
    already holds, so the restored groups are taken out of the optimizer while that code runs. A
    group that the script adds in the meantime then gets the saved options and state.
    """

    def __init__(self) -> None:
        self._groups: list[_RestoredGroup] = []

    def record(self, optimizer: Optimizer, added: Mapping[int, list[Tensor]]) -> None:
        """Remember the groups, by index, that loading a checkpoint has added to `optimizer`."""
        self._groups += [_RestoredGroup(optimizer, i, set(group)) for i, group in added.items()]

    def withhold(self) -> None:
        """Take the groups that a checkpoint added out of their optimizers, along with their state.

        The resumed script can then call `add_param_group` for the same parameters without an error.
        """
        for each in reversed(self._groups):
            if each.group is None:
                each.group = each.optimizer.param_groups.pop(each.index)
                state = each.optimizer.state
                each.state = {p: state.pop(p) for p in each.group["params"] if p in state}

    def put_back(self) -> None:
        """Undo `withhold`: return each group that a checkpoint added to its index in the optimizer.

        If the script has meanwhile added the same parameters, its group gets the saved options and
        state. One that only overlaps a saved group raises `InputError`.
        """
        for each in list(self._groups):
            if each.group is None:
                continue
            groups, group = each.optimizer.param_groups, each.group
            for index, held in enumerate(map(set, held_groups(each.optimizer))):
                if held == each.parameters:
                    group = groups.pop(index)  # The script may still refer to this dict.
                    group.update(each.group)
                    self._groups.remove(each)
                    break
                if held & each.parameters:
                    raise InputError(
                        f"The optimizer was given a group of {len(held)} tensors that overlaps "
                        f"the checkpoint's parameter group {each.index}, which has "
                        f"{len(each.parameters)}. Pass add_param_group the same parameters as "
                        "before, or start a new run in another folder."
                    )
            groups.insert(each.index, group)
            each.optimizer.state.update(each.state)
            each.group, each.state = None, {}

    def keep(self) -> None:
        """Return the checkpoint's added groups to their optimizers for good, as training begins."""
        self.put_back()
        self._groups = []

    @contextlib.contextmanager
    def withheld(self) -> Iterator[None]:
        """Take the checkpoint's added groups out of their optimizers for the length of the block.

        The script's `add_param_group` for the same parameters then raises no error.
        """
        self.withhold()
        try:
            yield
        finally:
            self.put_back()

    @contextlib.contextmanager
    def present(self) -> Iterator[None]:
        """Return the checkpoint's added groups to their optimizers for the length of the block.

        If `withhold` had taken them out, they are taken out again on exit.
        """
        were_withheld = any(each.group is not None for each in self._groups)
        self.put_back()
        try:
            yield
        finally:
            if were_withheld:
                self.withhold()


class ParameterGroups(Stateful):
    """Saves which parameters each optimizer group has, if that has changed during training.

    On resume it rebuilds those groups, so that the optimizers' saved state can be loaded.
    """

    def __init__(
        self, optimizers: Sequence[Optimizer], model: nn.Module, restored: RestoredGroups
    ) -> None:
        self._optimizers, self._model, self._restored = optimizers, model, restored
        self._first_sizes = [_sizes(optimizer.param_groups) for optimizer in optimizers]

    def shared_state(self) -> dict[str, Any]:
        if [_sizes(optimizer.param_groups) for optimizer in self._optimizers] == self._first_sizes:
            return {}
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        groups = [[list(map(names.get, g)) for g in held_groups(o)] for o in self._optimizers]
        return {"parameter_groups": {"first_sizes": self._first_sizes, "names": groups}}

    def _to_regroup(self, saved: SavedState) -> Iterable[tuple[Optimizer, list[list[Tensor]]]]:
        """Yield each optimizer whose group sizes differ from the saved ones, with its saved groups.

        Raises `CheckpointError` unless the difference comes from changes made during that run.
        """
        parameters = dict(self._model.named_parameters())
        states, entry = saved.entries["optimizers"], saved.entries.get("parameter_groups")
        for index, (optimizer, state) in enumerate(zip(self._optimizers, states, strict=False)):
            then, now = _sizes(state["state_dict"]["param_groups"]), _sizes(optimizer.param_groups)
            if then == now:
                continue
            began_alike = entry and entry["first_sizes"][index] == self._first_sizes[index]
            names = entry["names"][index] if entry and began_alike else []
            if len(names) < len(now) or any(n not in parameters for each in names for n in each):
                raise CheckpointError(
                    f"its optimizer has parameter groups of {then} tensors, and this run's of {now}"
                )
            yield optimizer, [[parameters[name] for name in group] for group in names]

    def changes(self, saved: SavedState) -> Iterable[Change]:
        list(self._to_regroup(saved))
        return ()

    def restore(self, saved: SavedState) -> None:
        for optimizer, groups in self._to_regroup(saved):
            masters = vars(optimizer).get("_truestep_masters", {})
            present = len(optimizer.param_groups)
            # The new groups get their options when the optimizer's state is loaded.
            optimizer.param_groups += [{"params": []} for _ in groups[present:]]
            for group, parameters in zip(optimizer.param_groups, groups, strict=True):
                group["params"][:] = [masters.get(p, p) for p in parameters]
            self._restored.record(optimizer, dict(enumerate(groups[present:], present)))


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
