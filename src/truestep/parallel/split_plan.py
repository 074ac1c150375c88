"""Which linear layers `TensorParallel(plan="auto")` splits. Where in doubt, a layer stays whole."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import nn

from truestep.devices.base import HOST
from truestep.devices.randomness import preserved
from truestep.parallel.linear_pairs import Group, is_plain_linear, trace
from truestep.parallel.untraced_uses import may_reach

_HEAD_COUNTS = ("num_attention_heads", "num_key_value_heads", "num_heads")
_HEAD_WIDTHS = ("head_dim", "head_size")


def find_plan(network: nn.Module, size: int) -> dict[str, str]:
    """For the path of each `nn.Linear` to split over `size` ranks: "columns" or "rows".

    A rank holds some outputs of a "columns" layer, and the matching inputs of the "rows" layer
    after it. Attention is split as the model's own plan says, since a trace can't see that heads
    are independent. All other pairs are found in a trace, which also checks those that a model
    declares: some declare a split across which their code takes a mean.
    """
    holders = _holders(network)
    styles: dict[nn.Module, str] = {}
    for group in (*_declared_attention(network, size), *_traced_groups(network)):
        widths = [layer.out_features for layer in group.columns]
        widths += [layer.in_features for layer in group.rows]
        is_tied = any(holders[p] > 1 for layer in group.layers for p in layer.parameters())
        is_taken = not group.layers.isdisjoint(styles)
        if not is_tied and not is_taken and all(width % size == 0 for width in widths):
            styles |= dict.fromkeys(group.columns, "columns") | dict.fromkeys(group.rows, "rows")
    return {path: styles[module] for path, module in network.named_modules() if module in styles}


def _holders(network: nn.Module) -> Counter[nn.Parameter]:
    """In how many places each parameter is. A block that is used twice is still one place."""
    places = {
        (network.get_submodule(".".join(path.split(".")[:-2])), *path.split(".")[-2:]): parameter
        for path, parameter in network.named_parameters(remove_duplicate=False)
    }
    return Counter(places.values())


def _traced_groups(network: nn.Module) -> list[Group]:
    """The groups that some module's trace shows, and whose layers nothing else uses."""
    groups: dict[Group, None] = {}
    whole: set[nn.Module] = set()
    with preserved(HOST):
        for module in network.modules():
            below = {path: m for path, m in module.named_modules() if path and is_plain_linear(m)}
            traces = trace(module) if below else None
            for each in traces or ():
                groups |= dict.fromkeys(each.groups)
                whole |= each.whole
            for path, layer in below.items():
                if may_reach(module, path, forward_is_traced=traces is not None):
                    whole.add(layer)
    memberships = Counter(layer for group in groups for layer in group.layers)
    whole |= {layer for layer, count in memberships.items() if count > 1}
    return [group for group in groups if group.layers.isdisjoint(whole)]


def _declared_attention(network: nn.Module, size: int) -> Iterator[Group]:
    """The attention modules that hold nothing but layers which their model's plan splits."""
    styles: dict[nn.Module, dict[Any, Any]] = defaultdict(dict)
    configs = {}
    for model in network.modules():  # An inner model's plan and config win over an outer one's.
        plan = _own_plan(model)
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


def _own_plan(model: nn.Module) -> Mapping[str, Any]:
    """Hugging Face's, by patterns of paths. Its models gather those of their parts."""
    for holder, name in (
        (model, "tp_plan"),
        (model, "_tp_plan"),
        (vars(model).get("config"), "base_model_tp_plan"),
    ):
        if isinstance(plan := getattr(holder, name, None), Mapping) and plan:
            return plan
    return {}


def _heads_divide(attention: nn.Module, config: Any, group: Group, size: int) -> bool:
    """Whether this is attention, and each rank would get whole heads of it."""

    def numbers(holders: list[Any], names: tuple[str, ...]) -> list[int]:
        values = (getattr(holder, name, None) for holder in holders for name in names)
        return [value for value in values if isinstance(value, int) and value > 0]

    widths = numbers([attention], _HEAD_WIDTHS)
    if not widths and not numbers([attention], _HEAD_COUNTS):
        return False
    return all(count % size == 0 for count in numbers([attention, config], _HEAD_COUNTS)) and all(
        layer.out_features % (size * width) == 0 for layer in group.columns for width in widths
    )
