"""PyTorch's private names are used only in `_support/private*.py`, so an upgrade checks those."""

import ast
import functools
import re
from pathlib import Path

import pytest
import torch
from torch import nn

import truestep

SOURCE = Path(truestep.__file__).parent
PRIVATE = re.compile(r"_[A-Za-z]\w*")
BY_NAME = ("getattr", "hasattr", "setattr", "delattr", "attrgetter")
OF_OTHER_LIBRARIES = {
    *("_asdict", "_fields", "_replace", "_exit", "_Unpickler"),  # The standard library
    "_current_frames",  # The standard library, too
    *("_init_weights", "_no_split_modules", "_gradient_checkpointing_func"),  # transformers
    "_new_buffer",  # torchao
}
OURS_BY_THE_SAME_NAME = {("step/step.py", "_apply")}  # A clip's method


@functools.cache
def of_pytorch():
    """The private attributes of the objects that the trainer handles most."""
    layer = nn.LSTM(1, 1)
    optimizer = torch.optim.SGD(layer.parameters())
    scheduler = torch.optim.lr_scheduler.ChainedScheduler(
        [step := torch.optim.lr_scheduler.StepLR(optimizer, 1)]
    )
    objects = (
        layer,
        layer.weight_ih_l0,
        optimizer,
        step,
        scheduler,
        torch.utils.data.DataLoader([]),
    )
    return {name for each in objects for name in dir(each)}


def nodes_in(source):
    kinds = (ast.Attribute, ast.Constant, ast.Call, ast.Import, ast.ImportFrom)
    kinds += (ast.FunctionDef, ast.ClassDef)
    return [
        node
        for node in ast.walk(ast.parse(source))
        if type(node) in kinds or (type(node) is ast.Name and type(node.ctx) is ast.Store)
    ]


def is_on_self(node):
    return isinstance(node.value, ast.Name) and node.value.id in ("self", "cls")


def defined_in(nodes):
    """The names of a file's functions, classes and variables, and of the attributes of `self`."""
    names = {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    for node in nodes:
        if isinstance(getattr(node, "ctx", None), ast.Store):
            if isinstance(node, ast.Name):
                names.add(node.id)
            elif isinstance(node, ast.Attribute) and is_on_self(node):
                names.add(node.attr)
    return names


def stray_names(nodes, ours):
    """The private names that a file takes from PyTorch, or from a library that is not listed."""
    accessed, mentioned, imported = set(), set(), set()
    for node in nodes:
        match node:
            case ast.Attribute(attr=name):
                (mentioned if is_on_self(node) else accessed).add(name)
            case ast.Constant(value=str(text)):
                mentioned.add(text)
                imported.update(re.findall(r"^(?:torch\.|aten::)(\w+)", text))
            case ast.Call(func=ast.Name(id=name) | ast.Attribute(attr=name)) if name in BY_NAME:
                accessed |= {str(a.value) for a in node.args[:2] if isinstance(a, ast.Constant)}
            case ast.Import() | ast.ImportFrom():
                paths = (f"{getattr(node, 'module', '')}.{each.name}" for each in node.names)
                for parts in (path.strip(".").split(".") for path in paths):
                    imported.update(parts if parts[0] == "torch" else ())
    unknown = accessed - ours - OF_OTHER_LIBRARIES
    known = ((accessed | mentioned) & of_pytorch()) - defined_in(nodes)
    return sorted(filter(PRIVATE.fullmatch, unknown | known | imported))


@functools.cache
def source_files():
    """The syntax nodes of each source file, by its path in the package."""
    return {
        path.relative_to(SOURCE).as_posix(): nodes_in(path.read_bytes())
        for path in SOURCE.rglob("*.py")
    }


def test_only_the_private_files_use_pytorchs_private_names():
    files = {k: v for k, v in source_files().items() if not k.startswith("_support/private")}
    ours = set().union(*map(defined_in, files.values()))
    strays = {(path, name) for path, nodes in files.items() for name in stray_names(nodes, ours)}
    assert not strays - OURS_BY_THE_SAME_NAME


@pytest.mark.parametrize(
    "line",
    [
        "torch._foreach_add(a, b)",
        "from torch.utils._pytree import tree_map",
        "import torch._dynamo",
        "'torch._dynamo' in sys.modules",
        "getattr(tensor, '_local_tensor', None)",
        "vars(module)['_parameters']",
    ],
)
def test_each_kind_of_use_is_found(line):
    assert stray_names(nodes_in(line), ours={"_parameters"})


def test_our_callbacks_use_only_public_hooks_and_members():
    hooks = {*vars(truestep.Callback), *vars(truestep.Callback.__base__)}
    assert not list(filter(PRIVATE.fullmatch, hooks))
    for path, nodes in source_files().items():
        if path.startswith("callbacks/"):
            taken = {n.attr for n in nodes if isinstance(n, ast.Attribute) and not is_on_self(n)}
            foreign = taken - defined_in(nodes) - OF_OTHER_LIBRARIES
            assert not list(filter(PRIVATE.fullmatch, foreign)), path
