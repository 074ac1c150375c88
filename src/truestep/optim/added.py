"""Parameters that were added to the optimizers, or taken from them, as training went on."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from truestep._support.stateful import Change, SavedState, Stateful
from truestep.errors import CheckpointError
from truestep.optim.update import held_groups


class ParameterGroups(Stateful):
    """Gives each optimizer the groups that it had when it was saved, as by `add_param_group`."""

    def __init__(self, optimizers: Sequence[Optimizer], model: nn.Module) -> None:
        self._optimizers, self._model = optimizers, model
        self._first_sizes = [_sizes(optimizer.param_groups) for optimizer in optimizers]

    def shared_state(self) -> dict[str, Any]:
        if [_sizes(optimizer.param_groups) for optimizer in self._optimizers] == self._first_sizes:
            return {}
        names: dict[Tensor, str] = {p: name for name, p in self._model.named_parameters()}
        groups = [[list(map(names.get, g)) for g in held_groups(o)] for o in self._optimizers]
        return {"parameter_groups": {"first_sizes": self._first_sizes, "names": groups}}

    def _to_regroup(self, saved: SavedState) -> Iterable[tuple[Optimizer, list[list[Tensor]]]]:
        parameters = dict(self._model.named_parameters())
        states, entry = saved.entries["optimizers"], saved.entries.get("parameter_groups")
        for place, (optimizer, state) in enumerate(zip(self._optimizers, states, strict=False)):
            then, now = _sizes(state["state_dict"]["param_groups"]), _sizes(optimizer.param_groups)
            if then == now:
                continue
            began_alike = entry and entry["first_sizes"][place] == self._first_sizes[place]
            names = entry["names"][place] if entry and began_alike else []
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
            for group, parameters in zip(optimizer.param_groups, groups, strict=False):
                group["params"][:] = [masters.get(p, p) for p in parameters]
            # Their options come with the optimizer's state.
            optimizer.param_groups += [{"params": list(each)} for each in groups[present:]]
            if groups[present:]:
                vars(optimizer)["add_param_group"] = _UnlessRestored(optimizer, groups[present:])


class _UnlessRestored:
    """`add_param_group`, for a script that is run again, and adds a group that is back already."""

    def __init__(self, optimizer: Optimizer, groups: list[list[Tensor]]) -> None:
        self._add, self._restored = optimizer.add_param_group, [set(group) for group in groups]

    def __call__(self, group: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else list(group["params"])
        parameters = {each[1] if isinstance(each, tuple) else each for each in given}
        if parameters in self._restored:
            self._restored.remove(parameters)
        else:
            group["params"] = given
            self._add(group)


def _sizes(groups: list[dict[str, Any]]) -> list[int]:
    return [len(group["params"]) for group in groups]
