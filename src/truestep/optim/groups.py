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
    """Sort the network's trainable parameters into groups by weight decay and learning rate.

    In `no_decay` and `lr_factors`, a name is a parameter's name, a module's name (for all its
    parameters), or a glob such as `"*.gamma"`. A name that matches nothing is an error.

    Args:
        network: The module whose parameters are grouped. Frozen parameters are left out.
        weight_decay: The decay of every parameter that is not exempt.
        no_decay: What is exempt from weight decay: names, and the kinds `"biases"`, `"norms"` (the
            parameters of normalisation layers) and `"declared"` (what the network's
            `no_weight_decay()` method lists). `()` decays everything.
        lr: The base rate, which `layer_decay` and `lr_factors` need.
        layer_decay: The ratio of each layer's rate to the next layer's. The last layer learns at
            `lr`. A timm model defines its layers. In any other network the layers are its children,
            with `Sequential` and `ModuleList` replaced by their contents.
        lr_factors: A dict of name to a factor on the rate of the matching parameters, such as
            `{"head": 10}`.

    Returns:
        Groups that any `torch.optim` optimizer takes. The groups at `lr` itself come first, because
        a trainer's schedule gives the first group's rate.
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
    """Return the parameters that `pattern` matches. If there are none, raise an `InputError`."""
    if found := _matching(network, pattern):
        return found
    known = [*dict(network.named_parameters()), *dict(network.named_modules())]
    hint = did_you_mean(pattern, [*known, *KINDS] if option == "no_decay" else known)
    raise InputError(
        f"{option} has {pattern!r}, which matches no parameter."
        + (hint or " Use names from network.named_parameters(), or globs over them.")
    )


def _of_kind(network: nn.Module, kind: str) -> set[nn.Parameter]:
    """Return the parameters of one of `KINDS`: "biases", "norms" or "declared"."""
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
    """Return the index of each parameter's layer, counted from 0 at the input."""
    if callable(matcher := getattr(network, "group_matcher", None)):
        from timm.models import group_parameters

        by_name = group_parameters(network, matcher(coarse=False), reverse=True)
        return {parameter: by_name[name] for name, parameter in network.named_parameters()}
    # A parameter outside all layers, such as a class token, counts as part of the first layer.
    depths = dict.fromkeys(network.parameters(), 0)
    for depth, layer in enumerate(_layers(network)):
        depths |= dict.fromkeys(layer.parameters(), depth)
    return depths


def _layers(module: nn.Module) -> Iterator[nn.Module]:
    """Yield the children that have parameters, descending into `Sequential` and `ModuleList`."""
    for child in module.children():
        if isinstance(child, nn.Sequential | nn.ModuleList):
            yield from _layers(child)
        elif next(child.parameters(), None) is not None:
            yield child
