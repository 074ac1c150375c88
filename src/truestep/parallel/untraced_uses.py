"""Which layers a module's methods may reach directly, judged from the names in their code."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Iterator
from types import CodeType, FunctionType

from torch import nn


def may_reach(module: nn.Module, path: str, *, forward_is_traced: bool) -> bool:
    """Whether a method that no trace has followed may use the layer at `path` below `module`.

    It may if it names the layer. For a numbered layer, it may if it does more with the container
    than to call it.
    """
    names = [part for part in path.split(".") if not part.isdigit()]
    kind: type = type(module)
    methods = _methods(kind, forward_is_traced)
    if not names:
        return bool(methods)
    is_numbered = not path.endswith(names[-1])
    return any(
        names[-1] in _names_in(method.__code__)
        and not (is_numbered and _only_calls(method, names[-1]))
        for method in methods
    )


@functools.cache
def _methods(kind: type, forward_is_traced: bool) -> list[FunctionType]:
    """Those that may run in a pass. A trace of `forward` has covered the private ones."""
    methods = []
    for base in kind.__mro__:
        for name, member in {} if base.__module__.startswith("torch.") else vars(base).items():
            sets_up = {"init", "initialize", "reset"} & set(name.split("_"))
            is_covered = forward_is_traced and (name == "forward" or name.startswith("_"))
            function = member.fget if isinstance(member, property) else member
            if inspect.isfunction(function) and not sets_up and not is_covered:
                methods.append(inspect.unwrap(function))
    return list(filter(inspect.isfunction, methods))


@functools.cache
def _names_in(code: CodeType) -> frozenset[str]:
    def names(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            if isinstance(constant, CodeType):
                yield from names(constant)
            elif isinstance(constant, str):  # For `getattr` and a `ModuleDict`.
                yield constant

    return frozenset(names(code))


@functools.cache
def _only_calls(method: FunctionType, attribute: str) -> bool:
    try:
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))))
    except (OSError, SyntaxError):
        return False
    callees = {node.func for node in nodes if isinstance(node, ast.Call)}
    uses = {node for node in nodes if isinstance(node, ast.Attribute) and node.attr == attribute}
    return bool(uses) and uses <= callees
