"""Splitting a network's layers over the ranks that share a batch, by `parallelize_module`."""

import contextlib
import fnmatch
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from truestep._support import private
from truestep.errors import InputError
from truestep.parallel.ranks import Ranks
from truestep.parallel.split_plan import find_plan
from truestep.parallel.split_randomness import SplitRandomness

Styles = dict[str, Any]
"""The `ParallelStyle` of each module that has one, by its exact path."""


def resolve_plan(network: nn.Module, plan: str | Mapping[str, Any], size: int) -> Styles:
    """Checks the plan, and changes nothing."""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if isinstance(plan, str):
        kinds = {"columns": ColwiseParallel, "rows": RowwiseParallel}
        if found := find_plan(network, size):
            return {path: kinds[kind]() for path, kind in found.items()}
        raise InputError(
            f"TensorParallel({size}) found no layers to split: no pair of nn.Linear whose widths "
            f"and heads divide by {size}. Pass a plan, or use Sharded()."
        )
    modules = dict(network.named_modules())
    styles: Styles = {}
    for pattern, style in plan.items():
        if not (paths := [path for path in modules if _matches(path, pattern)]):
            raise InputError(f"{pattern!r} in the plan of TensorParallel matches no module.")
        styles |= dict.fromkeys(paths, style)
    for path, style in styles.items():
        side = "out_features" if _gives_slices(style) else "in_features"
        width = getattr(modules[path], side, size)
        if (_gives_slices(style) or _takes_slices(style)) and width % size:
            raise InputError(f"{path} has {side}={width}, which {size} ranks can't share evenly.")
    return styles


def _matches(path: str, pattern: str) -> bool:
    names, wanted = path.split("."), pattern.split(".")
    return len(names) == len(wanted) and all(map(fnmatch.fnmatchcase, names, wanted))


def _gives_slices(style: Any) -> bool:
    from torch.distributed.tensor.parallel import ColwiseParallel

    is_local = isinstance(style, ColwiseParallel) and style.use_local_output
    return is_local and style.output_layouts[0].is_shard()


def _takes_slices(style: Any) -> bool:
    from torch.distributed.tensor.parallel import RowwiseParallel

    return isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard()


class SplitLayers:
    """Splits the layers for good: their parameters become DTensors on `mesh`.

    Attributes:
        needs_check: Whether no step has yet shown that the ranks agree on what is not split.
        are_whole: Whether the layers are put together for now.
    """

    def __init__(self, network: nn.Module, styles: Styles, mesh: Any, ranks: Ranks) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        self._network, self.needs_check, self.are_whole = network, True, False
        names = defaultdict(list)
        for name, parameter in network.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        earlier = {key for _, key in private.forward_hooks(network.modules())}
        randomness = SplitRandomness(ranks.device, ranks.peers.rank)
        for path, style in styles.items():
            module = network.get_submodule(path)
            parallelize_module(module, mesh, style, src_data_rank=None)
            if _gives_slices(style):
                module.register_forward_hook(randomness.enter)
            elif _takes_slices(style):
                module.register_forward_pre_hook(randomness.leave)
        network.register_forward_hook(randomness.leave)
        self._hooks = [h for h in private.forward_hooks(network.modules()) if h[1] not in earlier]
        for tied in names.values():
            self._tie_again(tied)

    def _tie_again(self, names: list[str]) -> None:
        """`parallelize_module` gives each module parameters of its own."""
        first = self._network.get_parameter(names[0])
        for name in names[1:]:
            other = self._network.get_parameter(name)
            if getattr(other, "placements", None) != getattr(first, "placements", None):
                raise InputError(
                    f"{names[0]} and {name} are tied, but the plan of TensorParallel does not "
                    "split them alike. Split both along the same dimension, or neither."
                )
            path, _, key = name.rpartition(".")
            setattr(self._network.get_submodule(path), key, first)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, each rank has the layers as they were, so it can run them on its own."""
        tables = map(private.parameter_table, self._network.modules())
        parts = [(t, key, p) for t in tables for key, p in t.items() if private.is_sharded(p)]
        were_whole, self.are_whole = self.are_whole, True
        try:
            with torch.no_grad():
                for table, key, part in parts:
                    table[key] = nn.Parameter(part.full_tensor(), requires_grad=False)
            with private.without_hooks(self._hooks):
                yield
        finally:
            self.are_whole = were_whole
            for table, key, part in parts:
                table[key] = part
