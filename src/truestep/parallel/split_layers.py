"""Splitting a network's layers over the ranks that share a batch, with `parallelize_module`."""

import contextlib
import fnmatch
import functools
import inspect
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.module_tracker import ModuleTracker

from truestep._support import private
from truestep.errors import InputError
from truestep.parallel.linear_pairs import Group
from truestep.parallel.ranks import Ranks
from truestep.parallel.split_plan import SplitSearch
from truestep.parallel.split_randomness import SplitRandomness

_MOST_REASONS = 8


class SplitPlan(NamedTuple):
    """The layers that `TensorParallel` splits, and how it splits each.

    Attributes:
        styles: The `ParallelStyle` of each module that has one, by its exact path.
        callers: For each group of linear layers that `plan="auto"` found by tracing, the modules
            whose `forward` calls it.
    """

    styles: dict[str, Any]
    callers: dict[Group, list[nn.Module]]


def resolve_plan(network: nn.Module, plan: str | Mapping[str, Any], size: int) -> SplitPlan:
    """Turn the `plan` option of `TensorParallel` into a `ParallelStyle` for each module's path.

    "auto" searches for linear layers to split, and a dict has its patterns expanded. Raises
    `InputError` if nothing is found, or if `size` doesn't divide a layer's width. The network is
    not changed.
    """
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

    if isinstance(plan, str):
        kinds, search = {"columns": ColwiseParallel, "rows": RowwiseParallel}, SplitSearch(network)
        if found := search.plan(size):
            return SplitPlan({path: kinds[kind]() for path, kind in found.items()}, search.callers)
        reasons = search.reasons(size)[:_MOST_REASONS] or ["No forward calls an nn.Linear"]
        raise InputError(
            f"TensorParallel({size}) found no layers to split. It looks for two nn.Linear with "
            "only elementwise operations between them. Pass a plan, or use Sharded()."
            + "".join(f"\n- {reason}." for reason in reasons)
        )
    modules = dict(network.named_modules())
    styles: dict[str, Any] = {}
    for pattern, style in plan.items():
        if not (paths := [path for path in modules if _matches(path, pattern)]):
            raise InputError(f"{pattern!r} in the plan of TensorParallel matches no module.")
        styles |= dict.fromkeys(paths, style)
    for path, style in styles.items():
        side = "out_features" if _gives_slices(style) else "in_features"
        width = getattr(modules[path], side, size)
        if (_gives_slices(style) or _takes_slices(style)) and width % size:
            raise InputError(f"{path} has {side}={width}, which {size} ranks can't share evenly.")
    return SplitPlan(styles, {})


def _matches(path: str, pattern: str) -> bool:
    """Return whether a module's path fits a pattern, in which `*` stands for any one name."""
    names, wanted = path.split("."), pattern.split(".")
    return len(names) == len(wanted) and all(map(fnmatch.fnmatchcase, names, wanted))


def _gives_slices(style: Any) -> bool:
    """Return whether a layer under this `ParallelStyle` returns only a slice of its output."""
    from torch.distributed.tensor.parallel import ColwiseParallel

    is_local = isinstance(style, ColwiseParallel) and style.use_local_output
    return is_local and style.output_layouts[0].is_shard()


def _takes_slices(style: Any) -> bool:
    """Return whether a layer under this `ParallelStyle` takes only a rank's slice of its input."""
    from torch.distributed.tensor.parallel import RowwiseParallel

    return isinstance(style, RowwiseParallel) and style.input_layouts[0].is_shard()


class _TracedCalls:
    """Hooks that keep tensor-parallel layers correct when they are called from unexpected code.

    A column-parallel layer may pass its slice straight to a row-parallel one only inside the
    `forward` of `callers`, where a trace has shown that to be safe. Called from anywhere else, such
    as a method that returns features, the layers take and return whole tensors. They also do if
    `forward` gets extra `**kwargs`, which may select a path that was not traced.
    """

    def __init__(self, callers: list[nn.Module], mesh: Any) -> None:
        self._mesh, self._running, self._has_other_callers = mesh, set[nn.Module](), False
        self._names = {m: inspect.signature(m.forward).parameters.keys() for m in callers}
        self._passes = ModuleTracker()
        for caller in callers:
            caller.register_forward_pre_hook(self._enter, with_kwargs=True)
            caller.register_forward_hook(self._leave, always_call=True)

    @private.never_compiled
    def _enter(self, caller: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        if kwargs.keys() <= self._names[caller]:
            self._running.add(caller)

    @private.never_compiled
    def _leave(self, caller: nn.Module, *_: Any) -> None:
        self._running.discard(caller)

    def _is_traced(self) -> bool:
        """Return whether the layer is being called from a traced `forward`, where slices are safe.

        Activation checkpointing may recompute it in backward without that module's hooks. Such a
        call counts as traced, unless other code has ever called the layer.
        """
        self._has_other_callers |= not (self._running or self._passes.is_bw)
        return bool(self._running) or not self._has_other_callers

    @private.never_compiled
    def gather(self, randomness: SplitRandomness, layer: Any, args: Any, output: Tensor) -> Tensor:
        """All-gather a column-parallel layer's output, unless a traced `forward` called the layer.

        This is a forward hook. Only such a `forward` is known to work on one rank's slice.
        """
        from torch.distributed.tensor import DTensor, Shard

        if self._is_traced():
            return output
        randomness.leave()
        return DTensor.from_local(output, self._mesh, [Shard(output.ndim - 1)]).full_tensor()

    @private.never_compiled
    def cut(self, layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        """Slice a row-parallel layer's input for this rank, unless a traced `forward` called it.

        This is a forward pre-hook. In such a `forward`, the input is a slice already.
        """
        from torch.distributed.tensor import DTensor, Replicate, Shard

        if self._is_traced():
            return args
        whole = DTensor.from_local(args[0], self._mesh, [Replicate()])
        return (whole.redistribute(placements=[Shard(whole.ndim - 1)]).to_local(),)


class SplitLayers:
    """The split layers of a network. The constructor makes their parameters DTensors on `mesh`.

    Attributes:
        needs_check: True until a step has shown that ranks which share a batch get the same
            gradients for the parameters that are not split.
        are_whole: Whether the layers are put together at present, by `whole`.
    """

    def __init__(self, network: nn.Module, plan: SplitPlan, mesh: Any, ranks: Ranks) -> None:
        from torch.distributed.tensor.parallel import parallelize_module

        self._network, self.needs_check, self.are_whole = network, True, False
        names = defaultdict(list)
        for name, parameter in network.named_parameters(remove_duplicate=False):
            names[parameter].append(name)
        earlier = {key for _, key in private.forward_hooks(network.modules())}
        randomness = SplitRandomness(ranks.device, ranks.peers.rank)
        modules = {network.get_submodule(path): style for path, style in plan.styles.items()}
        traced: dict[nn.Module, _TracedCalls] = {}
        for group, callers in plan.callers.items():
            if group.layers <= modules.keys():
                traced |= dict.fromkeys(group.layers, _TracedCalls(callers, mesh))
        for module, style in modules.items():
            parallelize_module(module, mesh, style, src_data_rank=None)
            if _gives_slices(style):
                module.register_forward_hook(randomness.enter)
            elif _takes_slices(style):
                module.register_forward_pre_hook(randomness.leave)
            if calls := traced.get(module):
                if _gives_slices(style):
                    module.register_forward_hook(functools.partial(calls.gather, randomness))
                else:
                    module.register_forward_pre_hook(calls.cut, prepend=True)
        network.register_forward_hook(randomness.leave)
        self._hooks = [h for h in private.forward_hooks(network.modules()) if h[1] not in earlier]
        for tied in names.values():
            self._tie_again(tied)

    def _tie_again(self, names: list[str]) -> None:
        """Make these names share one parameter again, as `parallelize_module` unties them."""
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
        """Gather the tensor-parallel layers' weights, within the context.

        A rank can then run them alone, without gradients.
        """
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
