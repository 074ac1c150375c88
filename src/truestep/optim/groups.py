"""Parameter groups: what is exempt from weight decay, and which layers learn at which rate."""

from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

from truestep._support.checks import check_number
from truestep.errors import InputError, did_you_mean

KINDS = ("biases", "norms", "declared")


def parameter_groups(
    network: nn.Module,
    weight_decay: float,
    *,
    no_decay: Iterable[str] = KINDS,
    lr: float | None = None,
    layer_decay: float | None = None,
    lr_factors: Mapping[str, float] | None = None,
) -> list[dict[str, Any]]:
    """The network's trainable parameters, in groups that any `torch.optim` optimizer takes.

    A name is a parameter's, a module's (for all inside it), or a glob such as `"*.gamma"`.
    The groups at `lr` itself come first, since a trainer's schedule gives the first group's rate.

    Args:
        weight_decay: The decay of every parameter that is not exempt.
        no_decay: Names, and the kinds `"biases"`, `"norms"` (a normalisation layer's parameters)
            and `"declared"` (what the network's own `no_weight_decay()` lists).
        lr: The base rate, which `layer_decay` and `lr_factors` need.
        layer_decay: The last layer learns at `lr`, and each other at this times the next's rate.
            A timm model says what its layers are. In any other network they are its children,
            with `Sequential` and `ModuleList` opened.
        lr_factors: Names, each with a factor on the rate of what it matches.
    """
    check_number("weight_decay", weight_decay, least=0)
    if lr is not None:
        check_number("lr", lr, least=0)
    elif layer_decay is not None or lr_factors:
        raise InputError("layer_decay and lr_factors scale the base rate, so pass lr= as well.")

    exempt: set[nn.Parameter] = set()
    for entry in [no_decay] if isinstance(no_decay, str) else no_decay:
        exempt |= _of_kind(network, entry) if entry in KINDS else _named(network, entry, "no_decay")

    factors = dict.fromkeys(network.parameters(), 1.0)
    if layer_decay is not None:
        check_number("layer_decay", layer_decay, above=0)
        depths = _depths(network)
        last = max(depths.values(), default=0)
        factors = {p: layer_decay ** (last - depths[p]) for p in factors}
    for name, factor in (lr_factors or {}).items():
        check_number(f"lr_factors[{name!r}]", factor, least=0)
        for parameter in _named(network, name, "lr_factors"):
            factors[parameter] *= factor

    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for parameter, factor in factors.items():
        if parameter.requires_grad:
            decay = 0.0 if parameter in exempt else weight_decay
            groups.setdefault((factor, decay), []).append(parameter)
    return [
        {"params": groups[factor, decay], "weight_decay": decay}
        | ({} if lr is None else {"lr": lr * factor})
        for factor, decay in sorted(groups, key=lambda key: (key[0] != 1, -key[0], -key[1]))
    ]


def _matching(network: nn.Module, pattern: str) -> set[nn.Parameter]:
    return {
        parameter
        for name, parameter in network.named_parameters(remove_duplicate=False)
        if fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")
    }


def _named(network: nn.Module, pattern: str, option: str) -> set[nn.Parameter]:
    if found := _matching(network, pattern):
        return found
    known = [*dict(network.named_parameters()), *dict(network.named_modules())]
    hint = did_you_mean(pattern, [*known, *KINDS] if option == "no_decay" else known)
    raise InputError(
        f"{option} has {pattern!r}, which matches no parameter."
        + (hint or " Use names from network.named_parameters(), or globs over them.")
    )


def _of_kind(network: nn.Module, kind: str) -> set[nn.Parameter]:
    if kind == "declared":
        names: Iterable[str] = getattr(network, "no_weight_decay", tuple)()
        return {parameter for name in names for parameter in _matching(network, name)}
    return {
        parameter
        for module in network.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if (_is_norm(module) if kind == "norms" else "bias" in name.split("_"))
    }


def _is_norm(module: nn.Module) -> bool:
    # By name, because timm and transformers define norms that share no base class with PyTorch's.
    names = (base.__name__.removesuffix("2d") for base in type(module).__mro__)
    return any(name.endswith(("Norm", "NormBase")) for name in names)


def _depths(network: nn.Module) -> dict[nn.Parameter, int]:
    """The number of each parameter's layer, from 0 at the input."""
    if callable(matcher := getattr(network, "group_matcher", None)):
        from timm.models import group_parameters

        by_name = group_parameters(network, matcher(coarse=False), reverse=True)
        return {parameter: by_name[name] for name, parameter in network.named_parameters()}
    # What no layer owns, such as a class token, goes with the first.
    depths = dict.fromkeys(network.parameters(), 0)
    for depth, layer in enumerate(_layers(network)):
        depths |= dict.fromkeys(layer.parameters(), depth)
    return depths


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _layers(child)
        elif next(child.parameters(), None) is not None:
            yield child
