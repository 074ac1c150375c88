"""The linear layers that a trace of one module shows to be safe to split.

In `down(f(gate(x)) * up(x))`, with `f` elementwise, each feature between the layers depends on one
output of `gate` and one of `up`. So ranks can divide those features, and add up their results of
`down` (Shoeybi et al., 2019, Megatron-LM, section 3).
"""

import inspect
import operator
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import fx, nn

from truestep._support.stand_ins import is_plain, stand_ins
from truestep._support.tree import leaves_in

_MOST_CONDITIONS = 4
_ELEMENTWISE_LAYERS = (
    *(nn.Identity, nn.Dropout, nn.AlphaDropout, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.CELU),
    *(nn.SELU, nn.GELU, nn.SiLU, nn.Mish, nn.Tanh, nn.Sigmoid, nn.LogSigmoid, nn.Softplus),
    *(nn.Softsign, nn.Hardtanh, nn.Hardsigmoid, nn.Hardswish, nn.Tanhshrink, nn.Threshold),
)
_ELEMENTWISE_NAMES = {
    *("add", "sub", "mul", "div", "truediv", "neg", "pow", "square", "sqrt", "abs", "exp", "erf"),
    *("sin", "cos", "clamp", "clip", "float", "contiguous", "dropout", "relu", "relu6", "elu"),
    *("leaky_relu", "celu", "selu", "gelu", "silu", "mish", "tanh", "sigmoid", "logsigmoid"),
    *("softplus", "softsign", "hardtanh", "hardsigmoid", "hardswish"),
}
_ELEMENTWISE_FUNCTIONS = {
    getattr(home, name)
    for home in (operator, torch, F)
    for name in _ELEMENTWISE_NAMES
    if callable(getattr(home, name, None))
}


class Group(NamedTuple):
    """Layers that are split together: some by their outputs, and those after by their inputs."""

    columns: frozenset[nn.Linear]
    rows: frozenset[nn.Linear]

    @property
    def layers(self) -> frozenset[nn.Linear]:
        return self.columns | self.rows


class Traced(NamedTuple):
    """One way through a module's `forward`.

    Attributes:
        groups: The layers in it that can be split.
        whole: The other modules that it calls, and those whose tensors it reads.
    """

    groups: list[Group]
    whole: set[nn.Module]


def is_plain_linear(module: nn.Module) -> bool:
    names = {name for name, _ in module.named_parameters()}
    return type(module) is nn.Linear and is_plain(module) and names <= {"weight", "bias"}


def trace(module: nn.Module) -> list[Traced] | None:
    """In training and evaluation, with its optional arguments and without. None if that fails."""
    if "forward" in vars(module):  # The tracer would follow the class's.
        return None
    try:
        parameters = inspect.signature(module.forward).parameters.values()
        absent = {each.name: None for each in parameters if each.default is None}
        return [
            _groups_in(graph, module)
            for training in (True, False)
            for left_out in ([{}, absent] if absent else [{}])
            for graph in _graphs_of(module, training, left_out)
        ] or None
    except Exception:  # User code fails in any way on the tracer's symbols.
        return None


class _Tracer(fx.Tracer):
    """Enters only the modules without parameters, such as handwritten activations.

    So no slice leaves a module that has parameters, which a user's code might call on its own.

    Attributes:
        answers: To the conditions that were met so far: first those `given`, and then True.
    """

    def __init__(self, given: list[bool]) -> None:
        super().__init__()
        self._given, self.answers = iter(given), list[bool]()

    def is_leaf_module(self, m: nn.Module, module_qualified_name: str) -> bool:
        has_parameters = next(m.parameters(), None) is not None
        return has_parameters or not is_plain(m) or super().is_leaf_module(m, module_qualified_name)

    def to_bool(self, obj: fx.Proxy) -> bool:
        if len(self.answers) == _MOST_CONDITIONS:
            return super().to_bool(obj)  # Raises.
        self.answers.append(next(self._given, True))
        return self.answers[-1]


def _graphs_of(module: nn.Module, training: bool, left_out: dict[str, Any]) -> Iterator[fx.Graph]:
    """One for each way through the conditions on its arguments, unless that ends in a refusal."""
    pending: list[list[bool]] = [[]]
    while pending:
        tracer = _Tracer(given := pending.pop())
        try:
            yield _graph_of(module, tracer, training, left_out)
        except (AssertionError, ValueError) as error:
            if not tracer.answers or type(error) not in (AssertionError, ValueError):
                raise
        pending += [[*tracer.answers[:n], False] for n in range(len(given), len(tracer.answers))]


def _graph_of(
    module: nn.Module, tracer: fx.Tracer, training: bool, left_out: dict[str, Any]
) -> fx.Graph:
    with (
        stand_ins(module.modules(), lambda tensor: torch.empty_like(tensor, device="meta")),
        warnings.catch_warnings(action="ignore"),
    ):
        for each in module.modules():
            each.training = training
        graph = tracer.trace(module, left_out)
        # A value that is kept in an attribute has left the module, as one that is returned has.
        held = leaves_in([vars(each) for each in module.modules()])
        graph.output([value.node for value in held if isinstance(value, fx.Proxy)])
    return graph


def _groups_in(graph: fx.Graph, module: nn.Module) -> Traced:
    called = {
        node: module.get_submodule(node.target) for node in graph.nodes if node.op == "call_module"
    }
    read = {
        module.get_submodule(node.target.rpartition(".")[0])
        for node in graph.nodes
        if node.op == "get_attr"
    }
    calls = Counter(called.values())
    free: dict[fx.Node, Any] = {
        node: layer
        for node, layer in called.items()
        if is_plain_linear(layer) and calls[layer] == 1 and layer not in read
    }
    groups = []
    for node, row in list(free.items()):
        sources = _sources_of(node, called, free)
        if sources and all(free[source].out_features == row.in_features for source in sources):
            columns = frozenset(map(free.pop, sources))
            groups.append(Group(columns, frozenset([free.pop(node)])))
    split = {layer for group in groups for layer in group.layers}
    return Traced(groups, (read | calls.keys()) - split)


def _sources_of(
    row: fx.Node, called: dict[fx.Node, nn.Module], free: dict[fx.Node, nn.Linear]
) -> set[fx.Node]:
    """The `free` layers from which `row` gets its input elementwise, and nothing else gets any."""
    between, pending = set(), list(row.all_input_nodes)
    while pending:
        if (node := pending.pop()) in between:
            continue
        between.add(node)
        if node not in free:
            if not _is_elementwise(node, called.get(node)):
                return set()
            pending += node.all_input_nodes
    sources = between & free.keys()
    allowed = (between - sources) | {row}
    return sources if all(allowed.issuperset(node.users) for node in between) else set()


def _is_elementwise(node: fx.Node, layer: nn.Module | None) -> bool:
    if layer is not None:
        return type(layer) in _ELEMENTWISE_LAYERS and is_plain(layer)
    if node.op == "call_method":
        return node.target in _ELEMENTWISE_NAMES
    return node.op == "call_function" and node.target in _ELEMENTWISE_FUNCTIONS
