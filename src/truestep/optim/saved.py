"""Saving and restoring an optimizer whose options the user may have changed in between."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor
from torch.optim import Optimizer

from truestep._support.private import is_sharded
from truestep._support.quantised import is_quantised
from truestep._support.tensors import with_strides_of
from truestep._support.tree import map_leaves
from truestep.errors import CheckpointError
from truestep.optim.low_bit import is_low_bit, restored_moment

_NOT_OPTIONS = ("params", "param_names", "initial_lr")


def configuration(optimizer: Optimizer) -> list[dict[str, Any]]:
    """Return the options of each parameter group, with `lr` as it was before any schedule."""
    return [
        {key: _plain(value) for key, value in group.items() if key not in _NOT_OPTIONS}
        | {"lr": _plain(group.get("initial_lr", group.get("lr")))}
        for group in optimizer.param_groups
    ]


def _plain(value: Any) -> Any:
    return value.tolist() if isinstance(value, Tensor) else value


def comparable(value: Any) -> Any:
    """Return `value` with its tensors and arrays as lists, so that `==` gives a single bool."""
    return map_leaves(lambda v: v.tolist() if isinstance(v, Tensor | np.ndarray) else v, value)


class SavedOptimizer:
    """A wrapper that saves and restores one optimizer's state.

    It also saves the options that the optimizer was built with. An option that the script has
    changed since the save then overrides the saved value.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer, self._configuration = optimizer, configuration(optimizer)

    def state_dict(self) -> dict[str, Any]:
        return {
            "class": type(self._optimizer).__name__,
            "configuration": self._configuration,
            "state_dict": self._optimizer.state_dict(),
        }

    def changes(self, saved: dict[str, Any]) -> list[tuple[int, str, Any, Any]]:
        """Return (group index, option, saved value, present value) for each changed option.

        Raises `CheckpointError` if the state is that of another optimizer class.
        """
        name = type(self._optimizer).__name__
        if saved["class"] != name:
            raise CheckpointError(f"its optimizer is {saved['class']}, and this run's is {name}")
        return [
            (number, key, old[key], value)
            for number, (old, new) in enumerate(
                zip(saved["configuration"], self._configuration, strict=False)
            )
            for key, value in new.items()
            if key in old and comparable(old[key]) != comparable(value)
        ]

    def load_state_dict(self, saved: dict[str, Any], place: Callable[[Any, Any], Any]) -> None:
        """Load a copy of `saved`, keeping its tensors' dtypes and applying changed options.

        `place(value, parameter)` gives a saved tensor the sharding that the parameter has now.
        """
        optimizer, state_dict = self._optimizer, dict(saved["state_dict"])
        groups = [{**g, "params": _Indices(g["params"])} for g in state_dict["param_groups"]]
        for number, key, _, value in self.changes(saved):
            groups[number][key] = value
            if key == "lr" and "initial_lr" in groups[number]:
                groups[number]["initial_lr"] = value
                groups[number]["lr"] = value * groups[number].get("lr_scale", 1)
        parameters = {
            index: parameter
            for group, live in zip(groups, optimizer.param_groups, strict=True)
            for index, parameter in zip(group["params"], live["params"], strict=True)
        }
        states = {
            index: self._copy_of(state, parameters.get(index), place)
            for index, state in state_dict.pop("state").items()
        }
        rest = _placed(state_dict, None, place)
        optimizer.load_state_dict(rest | {"state": states, "param_groups": groups})

        # PyTorch has cast each tensor to its parameter's dtype, and kept the saved strides.
        for index, state in states.items():
            if (parameter := parameters.get(index)) is None:
                continue
            for key, value in state.items():
                if isinstance(value, Tensor) and not (is_sharded(value) or is_quantised(value)):
                    value = value.to(optimizer.state[parameter][key].device)
                    same_shape = value.shape == parameter.shape and not value.is_sparse
                    optimizer.state[parameter][key] = (
                        with_strides_of(value, parameter) if same_shape else value
                    )

    def _copy_of(
        self, state: Any, parameter: Tensor | None, place: Callable[[Any, Any], Any]
    ) -> Any:
        """Return a copy of one parameter's saved state, sharded and quantised for this run."""
        if parameter is None or not is_low_bit(self._optimizer):
            return _placed(state, parameter, place)
        return {
            key: _placed(value, None, place)
            if key == "step"
            else restored_moment(self._optimizer, parameter, key, value, place)
            for key, value in state.items()
        }


class _Indices(list[int]):
    """A list of indices with a constant-time `in`.

    `Optimizer.load_state_dict` tests each state tensor against such lists, which with a plain list
    takes quadratic time.
    """

    @functools.cached_property
    def _members(self) -> frozenset[int]:
        return frozenset(self)

    def __contains__(self, index: object) -> bool:
        return index in self._members


def _placed(value: Any, parameter: Tensor | None, place: Callable[[Any, Any], Any]) -> Any:
    """Return `value` with each tensor copied, and sharded as `parameter` is."""

    def copied(leaf: Any) -> Any:
        placed = place(leaf, parameter)
        return placed.clone() if placed is leaf and isinstance(leaf, Tensor) else placed

    return map_leaves(copied, value)
