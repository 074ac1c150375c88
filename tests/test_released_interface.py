"""A program, command or settings file written against release 0.1.0 keeps working.

`released_interface.txt` lists what that release offered. Additions pass: new names, new keys, and
new arguments that have a default and don't displace a positional one. A removal, a renaming,
another order or another default fails, but for `NEW_DEFAULTS`.
"""

import ast
import dataclasses
import functools
import importlib
import inspect
import json
import typing
from inspect import Parameter
from pathlib import Path

import pydantic
import pydantic_core
import pytest
import torch
import typer

import truestep as ts
from truestep.cli.app import app
from truestep.recipes.mindcv.keys import MindCVKeys
from truestep.recipes.runner.registry import find_recipe

TESTS = Path(__file__).parent
REQUIRED = "required"
POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# Runs that began with the old values keep them: see optim/test_thor_defaults.py, and
# checkpoint/test_resume.py for the seed.
NEW_DEFAULTS = {
    "truestep": {
        "Checkpoint: the default of every_minutes was None, and is 10",
        "create_trainer: the default of seed was 0, and is None",
        "THOR: the default of block_size was 128, and is 'auto'",
        "THOR: the default of damping was 0.003, and is 'auto'",
        "THOR: the default of factor_decay was 0.9, and is 'auto'",
        "THOR: the default of kl_clip was 0.001, and is 'auto'",
    },
    "every recipe": {"the default of checkpoint.every_minutes was null, and is 10"},
    "thor": {
        "the default of lr was 0.003, and is 0.01",
        'the default of thor.block_size was 128, and is "auto"',
        'the default of thor.damping was 0.003, and is "auto"',
        'the default of thor.factor_decay was 0.9, and is "auto"',
        'the default of thor.kl_clip was 0.001, and is "auto"',
    },
}


def released(kind):
    """The lines under each heading `[kind subject ...]`, by subject."""
    found, subjects = {}, []
    for line in (TESTS / "released_interface.txt").read_text(encoding="utf-8").splitlines():
        if line.startswith("["):
            heading, *names = line.strip("[]").split()
            subjects = names if heading == kind else []
        elif line and not line.startswith("#"):
            for subject in subjects:
                found.setdefault(subject, []).append(line)
    assert found, f"released_interface.txt has no heading [{kind} ...]"
    return found


def each(kind):
    cases = [pytest.param(*case, id=case[0]) for case in released(kind).items()]
    return pytest.mark.parametrize(("subject", "lines"), cases)


def same(old, new):
    """Equality that takes 600 for 600.0, but not 1 for True."""
    return old == new and isinstance(old, bool) == isinstance(new, bool)


# Python


@functools.cache
def instances():
    """An object of each class whose `__init__` sets documented attributes."""
    network = torch.nn.Linear(2, 2)
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    trainer = ts.create_trainer(network, torch.nn.MSELoss(), optimizer, device="cpu")
    made = [
        trainer,
        trainer.step((torch.ones(1, 2), torch.ones(1, 2))),
        ts.Checkpoint("never-written"),
        ts.interop.MindRecordDataset(TESTS / "reference/files/gru.mindrecord"),
    ]
    return {type(instance): instance for instance in made}


def has_attribute(owner, name):
    fields = getattr(owner, "__dataclass_fields__", ())
    return hasattr(owner, name) or name in fields or hasattr(instances().get(owner), name)


def parameters_of(function, is_method):
    parameters = list(inspect.signature(function).parameters.values())
    return parameters[1:] if is_method and inspect.isfunction(function) else parameters


def parse_parameters(text):
    """The parameters of "(a, *, b=1)". A default of `...` is one that a dataclass makes."""
    arguments = ast.parse(f"def f{text}: pass").body[0].args
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    kinds = [
        (Parameter.POSITIONAL_OR_KEYWORD, arguments.args, defaults),
        (Parameter.VAR_POSITIONAL, [arguments.vararg], [None]),
        (Parameter.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
        (Parameter.VAR_KEYWORD, [arguments.kwarg], [None]),
    ]
    return [
        Parameter(name.arg, kind, default=ast.literal_eval(value) if value else Parameter.empty)
        for kind, names, values in kinds
        for name, value in zip(names, values, strict=True)
        if name
    ]


def broken_calls(old, new):
    """Why a call that suits the parameters `old` could fail or differ with `new`."""
    by_name = {parameter.name: parameter for parameter in new}
    for place, was in enumerate(old):
        now = by_name.get(was.name)
        if was.kind in VARIADIC:
            kinds = [parameter.kind for parameter in new]
            if was.kind not in kinds:
                yield f"{was} is gone"
            elif was.kind is Parameter.VAR_POSITIONAL and kinds.index(was.kind) != place:
                yield f"{was} has moved"
        elif now is None or now.kind not in (was.kind, Parameter.POSITIONAL_OR_KEYWORD):
            yield f"{was.name} is gone, or is no longer {was.kind.description}"
        elif was.kind in POSITIONAL and new.index(now) != place:
            yield f"{was.name} has moved"
        elif was.default is ...:
            if now.default is Parameter.empty:
                yield f"{was.name} has lost its default"
        elif was.default is not Parameter.empty and not same(was.default, now.default):
            yield f"the default of {was.name} was {was.default!r}, and is {now.default!r}"
    for now in new:
        added = now.name not in {was.name for was in old} and now.kind not in VARIADIC
        if added and now.default is Parameter.empty:
            yield f"{now.name} is new, and has no default"


def broken_uses(module, line):
    path, bracket, arguments = line.partition("(")
    name, _, member = path.partition(".")
    if name not in module.__all__ or not hasattr(module, name):
        yield "it is not exported"
        return
    owner = getattr(module, name)
    if member and not has_attribute(owner, member):
        yield "it is gone"
    elif bracket:
        function = getattr(owner, member) if member else owner
        new = parameters_of(function, is_method=bool(member))
        yield from broken_calls(parse_parameters(bracket + arguments), new)
    elif member and inspect.isfunction(getattr(owner, member, None)):
        yield "it has become a method"


@each("module")
def test_names_and_arguments(subject, lines):
    module = importlib.import_module(subject)
    faults = [
        f"{line.partition('(')[0]}: {why}" for line in lines for why in broken_uses(module, line)
    ]
    assert set(faults) == NEW_DEFAULTS.get(subject, set())


@each("result")
def test_attributes_of_what_diagnose_returns(subject, lines):
    batch = torch.ones(1, 2), torch.ones(1, 2)
    diagnosis = ts.diagnose(torch.nn.Linear(2, 2), torch.nn.MSELoss(), batch, "O0")
    result = {"diagnosis": diagnosis, "diagnosis.modules": diagnosis.modules[""]}[subject]
    assert not [name for name in lines if not hasattr(result, name)]


def test_the_keys_of_a_trainers_settings():
    assert set(released("settings")["trainer"]) <= set(instances()[ts.Trainer].settings)


@pytest.mark.parametrize(
    ("new", "passes"),
    [
        ("(a, b=1.0, *, c=2)", True),
        ("(a, b=1, d=3, *, e=4, c=2)", True),
        ("(a=0, b=1, c=2)", True),
        ("(a, b=1)", False),
        ("(x, b=1, *, c=2)", False),
        ("(a, d=3, b=1, *, c=2)", False),
        ("(a, *, b=1, c=2)", False),
        ("(a, b=True, *, c=2)", False),
        ("(a, b=1, *, c)", False),
        ("(a, b=1, *, c=2, d)", False),
    ],
)
def test_only_additions_to_a_signature_pass(new, passes):
    faults = list(broken_calls(parse_parameters("(a, b=1, *, c=2)"), parse_parameters(new)))
    assert (not faults) == passes


# The command line


def command_inputs(name):
    """Each argument (by its place) and each flag of a command: what it takes, and its default."""
    root = typer.main.get_command(app)
    command = root if name == "truestep" else root.commands[name]
    inputs, place = {}, 0
    for parameter in command.params:
        default = REQUIRED if parameter.required else json.dumps(parameter.default)
        if parameter.param_type_name == "argument":
            place += 1
            inputs[f"argument {place}{'...' if parameter.nargs < 0 else ''}"] = default
        else:
            for flag in (*parameter.opts, *parameter.secondary_opts):
                value = "" if parameter.is_flag else " VALUE..." if parameter.multiple else " VALUE"
                inputs[flag + value] = default
    return inputs


def changed_defaults(lines, current):
    """Compare lines of "name = default" with `current`, whose defaults are JSON or `REQUIRED`."""
    old = dict(line.split(" = ", 1) for line in lines)
    for name, was in old.items():
        now = current.get(name)
        if now is None:
            yield f"{name} is gone"
        elif was != REQUIRED and (now == REQUIRED or not same(json.loads(was), json.loads(now))):
            yield f"the default of {name} was {was}, and is {now}"
    for name, now in current.items():
        if now == REQUIRED and name not in old:
            yield f"{name} is new, and has no default"


@each("command")
def test_arguments_and_flags(subject, lines):
    faults = list(changed_defaults(lines, command_inputs(subject)))
    assert not faults, "\n".join(faults)


# Recipes


def fields_of(section):
    """The name, annotation and default of each field of a pydantic model or a dataclass."""
    if dataclasses.is_dataclass(section):
        hints = typing.get_type_hints(section)
        for field in dataclasses.fields(section):
            made = field.default_factory is not dataclasses.MISSING
            yield field.name, hints[field.name], field.default_factory() if made else field.default
    else:
        for name, field in section.model_fields.items():
            default = field.get_default(call_default_factory=True)
            yield name, field.annotation, dataclasses.MISSING if field.is_required() else default


def sections_in(annotation):
    is_class = isinstance(annotation, type)
    if is_class and (
        issubclass(annotation, pydantic.BaseModel) or dataclasses.is_dataclass(annotation)
    ):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from sections_in(argument)


def keys_of(section, defaults=None):
    """Each dotted key with its default. `defaults` is an instance that overrides the class's."""
    keys = {}
    for name, annotation, default in fields_of(section):
        default = default if defaults is None else getattr(defaults, name)
        is_section = False
        for inner in sections_in(annotation):
            own = default if isinstance(default, inner) else None
            is_section |= own is not None
            keys |= {f"{name}.{key}": value for key, value in keys_of(inner, own).items()}
        if default is dataclasses.MISSING:
            keys[name] = REQUIRED
        elif is_section:
            keys[name] = "{}"
        else:
            keys[name] = json.dumps(pydantic_core.to_jsonable_python(default))
    return keys


@each("keys")
def test_keys_and_defaults(subject, lines):
    section = MindCVKeys if subject == "mindcv-file" else find_recipe(subject).settings_class
    faults = list(changed_defaults(lines, keys_of(section)))
    of_every_recipe = set() if subject == "mindcv-file" else NEW_DEFAULTS["every recipe"]
    assert set(faults) == NEW_DEFAULTS.get(subject, set()) | of_every_recipe


@each("presets")
def test_presets(subject, lines):
    assert set(lines) <= set(find_recipe(subject).presets)
