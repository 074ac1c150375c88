"""Which linear layers `TensorParallel(plan="auto")` splits. A doubtful layer stays whole."""

import contextlib
import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch import nn

from truestep._support.loading import without_garbage_collection
from truestep._support.stand_ins import stand_ins
from truestep.devices.randomness import Seeds, preserved
from truestep.parallel.linear_pairs import Group, find_groups, is_plain_linear, on_meta
from truestep.state.user_state import UserState

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads")
_HEAD_WIDTHS = ("head_dim", "head_size")


class SplitSearch:
    """A search for the linear layers that tensor parallelism can split, by tracing each module.

    Attention is split as a Hugging Face model's plan says, since a trace can't see that heads are
    independent. All other groups come from a trace, which also checks those that a model declares:
    some declare a split across which their code takes a mean.

    Attributes:
        callers: For each traced group, the modules in whose `forward` it was found.
    """

    def __init__(self, network: nn.Module) -> None:
        self._network, self._holders = network, _holders(network)
        self._whole: dict[nn.Module, str] = {}
        self._untraced: dict[nn.Module, str] = {}
        found: dict[Group, list[nn.Module]] = defaultdict(list)
        with _isolated(network):
            for path, module in network.named_modules():
                for group in self._trace(module, path or "the network"):
                    found[group].append(module)
        for layer, count in Counter(layer for group in found for layer in group.layers).items():
            if count > 1:
                self._whole[layer] = "is used with other layers on another path"
        self.callers = {g: each for g, each in found.items() if g.layers.isdisjoint(self._whole)}

    def _trace(self, module: nn.Module, path: str) -> set[Group]:
        """Return the groups of linear layers in `module.forward` that can be split.

        If `forward` can't be traced, there are none, and the cause is recorded for `reasons`.
        """
        layers = [each for each in module.modules() if each is not module and is_plain_linear(each)]
        forward = type(module).forward
        if not layers or forward is nn.Module.forward:
            return set()
        if forward.__module__.startswith("torch.") and forward is not nn.Sequential.forward:
            # Its transformer layers have a fused path that reads weights, and is off in a trace.
            obstacle = f"is PyTorch's {type(module).__name__}"
        elif "forward" in vars(module):
            obstacle = "has had its forward replaced"
        else:
            try:
                return find_groups(module, self._whole)
            except Exception as error:
                obstacle = f"raised {error!r} on made-up inputs"
        self._untraced |= dict.fromkeys(layers, f"was not traced, since {path} {obstacle}")
        return set()

    def plan(self, size: int) -> dict[str, str]:
        """Return "columns" or "rows" for the path of each layer to split over `size` ranks.

        A rank holds some outputs of a "columns" layer, and the matching inputs of the "rows" layer
        that follows it.
        """
        styles: dict[nn.Module, str] = {}
        for group in (*_declared_attention(self._network, size), *self.callers):
            if not self._obstacles(group, size) and group.layers.isdisjoint(styles):
                styles |= {m: "rows" if m in group.rows else "columns" for m in group.layers}
        return {path: styles[m] for path, m in self._network.named_modules() if m in styles}

    def _obstacles(self, group: Group, size: int) -> dict[nn.Module, str]:
        """Return the group's layers that can't be split over `size` ranks, each with the reason."""
        found: dict[nn.Module, str] = {}
        for layer in group.layers:
            width = layer.in_features if layer in group.rows else layer.out_features
            if any(self._holders[parameter] > 1 for parameter in layer.parameters()):
                found[layer] = "is tied to another layer"
            elif width % size:
                found[layer] = f"has {width} features to split, which {size} doesn't divide"
        return found

    def reasons(self, size: int) -> list[str]:
        """Return sentences that say why linear layers can't be split over `size` ranks.

        There is one for each distinct reason, which names the first layer that it applies to.
        """
        paths = {m: p for p, m in self._network.named_modules() if isinstance(m, nn.Linear)}
        reasons: dict[nn.Module, str]
        reasons = {m: "is a subclass, or has hooks" for m in paths if not is_plain_linear(m)}
        reasons |= self._untraced | self._whole
        for group in self.callers:
            reasons = {m: reason for m, reason in reasons.items() if m not in group.layers}
            reasons |= self._obstacles(group, size)
        sentences: dict[str, str] = {}
        for layer in filter(reasons.__contains__, paths):
            sentences.setdefault(reasons[layer], f"{paths[layer]} {reasons[layer]}")
        return list(sentences.values())


@contextlib.contextmanager
def _isolated(network: nn.Module) -> Iterator[None]:
    """Put the network on `meta` tensors with a fixed seed, and restore all state on exit.

    Traces in this context are the same on every rank, and leave the network unchanged.
    """
    with (
        warnings.catch_warnings(action="ignore"),
        torch.compiler.set_stance("force_eager"),
        without_garbage_collection(),  # A trace asks which tensors are alive.
        preserved(),
        stand_ins(network.modules(), on_meta),
        UserState([("network", network)], logs=False).undone(),
    ):
        Seeds("split").apply(0)
        yield


def _holders(network: nn.Module) -> Counter[nn.Parameter]:
    """Count the layers that hold each parameter, so that a count above 1 means a tied weight.

    A layer inside a block that the network uses twice is counted once.
    """
    places = {
        (network.get_submodule(".".join(path.split(".")[:-2])), *path.split(".")[-2:]): parameter
        for path, parameter in network.named_parameters(remove_duplicate=False)
    }
    return Counter(places.values())


def _declared_attention(network: nn.Module, size: int) -> Iterator[Group]:
    """Yield a group for each attention module whose layers are all split by its model's plan."""
    styles: dict[nn.Module, dict[Any, Any]] = defaultdict(dict)
    configs = {}
    for model in network.modules():  # An inner model's plan and config win over an outer one's.
        plan = _declared_plan(model)
        for path, layer in model.named_modules() if plan else ():
            if style := plan.get(path) or plan.get(re.sub(r"(?<![^.])\d+(?![^.])", "*", path)):
                parent = model.get_submodule(path.rpartition(".")[0])
                styles[parent][layer], configs[parent] = style, getattr(model, "config", None)
    for parent, style_of in styles.items():
        columns = frozenset(layer for layer, style in style_of.items() if style == "colwise")
        rows = frozenset(layer for layer, style in style_of.items() if style == "rowwise")
        group = Group(columns, rows)
        # Any other parameter, such as a norm's on the queries, would get a part of its gradient.
        split = {parameter for layer in group.layers for parameter in layer.parameters()}
        if (
            columns
            and rows
            and group.layers == style_of.keys()
            and all(map(is_plain_linear, group.layers))
            and split.issuperset(parent.parameters())
            and _heads_divide(parent, getattr(parent, "config", configs[parent]), group, size)
        ):
            yield group


def _declared_plan(model: nn.Module) -> Mapping[str, Any]:
    """Return a Hugging Face model's tensor-parallel plan, as a style for each pattern of paths."""
    for holder, name in (
        (model, "tp_plan"),
        (model, "_tp_plan"),
        (vars(model).get("config"), "base_model_tp_plan"),
    ):
        if isinstance(plan := getattr(holder, name, None), Mapping) and plan:
            return plan
    return {}


def _heads_divide(attention: nn.Module, config: Any, group: Group, size: int) -> bool:
    """Return whether the module is attention, and each of `size` ranks would get whole heads."""

    def numbers(holders: list[Any], names: tuple[str, ...]) -> list[int]:
        values = (getattr(holder, name, None) for holder in holders for name in names)
        return [value for value in values if isinstance(value, int) and value > 0]

    widths = numbers([attention], _HEAD_WIDTHS)
    if not widths and not numbers([attention], _HEAD_COUNTS):
        return False
    return all(count % size == 0 for count in numbers([attention, config], _HEAD_COUNTS)) and all(
        layer.out_features % (size * width) == 0 for layer in group.columns for width in widths
    )
