"""Building networks by name: truestep's small CNN, timm's, torchvision's, or the user's."""

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.models import _hub
from torch import nn

from truestep.errors import InputError, did_you_mean
from truestep.recipes.config.code import describe_failure, is_code, load_code

_SMALL = {"cnn": True, "cnn_nobn": False}
_TORCHVISION = "torchvision/"
_TIMM_SOURCES = ("hf-hub:", "hf_hub:", "local-dir:")


class ModelInput(NamedTuple):
    """The input that a model was designed for: its image size and normalisation statistics."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    framing: Mapping[str, Any] = {}
    """The `crop_pct`, `interpolation` and `squash` used to score the model's published weights."""


def small_cnn(
    num_classes: int, channels: int = 3, image_size: int = 32, *, batchnorm: bool = True
) -> nn.Sequential:
    """Build a CNN of two blocks (3x3 conv, BatchNorm, 2x2 max-pool, ReLU) and a linear head."""
    layers: OrderedDict[str, nn.Module] = OrderedDict()
    for block, (before, after) in enumerate([(channels, 32), (32, 64)], 1):
        layers[f"conv{block}"] = nn.Conv2d(before, after, 3, padding=1, bias=not batchnorm)
        if batchnorm:
            layers[f"norm{block}"] = nn.BatchNorm2d(after)
        # Pooling before the ReLU gives the same values, on a quarter of the elements.
        layers[f"pool{block}"] = nn.MaxPool2d(2)
        layers[f"relu{block}"] = nn.ReLU()
    layers["flatten"] = nn.Flatten()
    layers["head"] = nn.Linear(64 * (image_size // 4) ** 2, num_classes)
    return nn.Sequential(layers)


def is_published(name: str) -> bool:
    """Return whether `name` is a timm model with weights on the Hub or in a local folder."""
    return name.startswith(_TIMM_SOURCES)


def library_of(name: str) -> str:
    """Return the source of the model `name`: "truestep", "timm", "torchvision" or "user"."""
    if is_published(name):
        return "timm"
    if is_code(name):
        return "user"
    torchvision_names = torchvision.models.list_models(torchvision.models)
    if name in _SMALL:
        return "truestep"
    if name.removeprefix(_TORCHVISION) in torchvision_names and not timm.is_model(name):
        return "torchvision"
    if timm.is_model(name):
        return "timm"
    nearest = did_you_mean(name.lower(), {*timm.list_models(), *torchvision_names, *_SMALL})
    raise InputError(
        f"unknown model {name!r}.{nearest} "
        "Any name of timm.list_models() or torchvision.models.list_models() will do, "
        "and so will hf-hub:OWNER/NAME, or file.py:Class for a network of your own."
    )


def model_input(name: str) -> ModelInput:
    """Return the input that the model `name` expects, or ImageNet's defaults if it is unknown."""
    library = library_of(name)
    if library == "timm" and (config := _timm_config(name)):
        framing = {
            "crop_pct": config.crop_pct,
            "interpolation": config.interpolation,
            "squash": config.crop_mode == "squash",
        }
        return ModelInput(config.input_size[-1], tuple(config.mean), tuple(config.std), framing)
    if library == "torchvision":
        name = name.removeprefix(_TORCHVISION)
        preset = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        framing = {
            "crop_pct": round(preset.crop_size[0] / preset.resize_size[0], 4),
            "interpolation": preset.interpolation.value,
        }
        if name in ("googlenet", "inception_v3"):  # These statistics replace `transform_input`.
            return ModelInput(preset.crop_size[0], (0.5,) * 3, (0.5,) * 3, framing)
        return ModelInput(preset.crop_size[0], tuple(preset.mean), tuple(preset.std), framing)
    size = 32 if library == "truestep" else 224
    return ModelInput(size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


@functools.cache
def _published_config(name: str) -> timm.models.PretrainedCfg:
    source, _, place = name.partition(":")
    load = (
        _hub.load_model_config_from_path
        if source == "local-dir"
        else _hub.load_model_config_from_hf
    )
    try:
        config = load(place)[0]
    except Exception as error:  # The Hub's client raises many types of exception.
        cause = str(error).strip().partition("\n")[0]
        raise InputError(
            f"{name} has no config of timm's that can be read ({type(error).__name__}: {cause}). "
            "Check the name and the network."
        ) from error
    known = {field.name for field in dataclasses.fields(timm.models.PretrainedCfg)}
    return timm.models.PretrainedCfg(**{key: config[key] for key in known & config.keys()})


def _timm_config(name: str) -> Any:
    if is_published(name):
        return _published_config(name)
    try:
        return timm.models.get_pretrained_cfg(name)
    except RuntimeError:
        tagged = timm.list_pretrained(f"{name.partition('.')[0]}.*")
        raise InputError(
            f"timm has no weights called {name!r}. It has: {', '.join(tagged) or 'none'}."
        ) from None


def build_model(
    name: str,
    num_classes: int,
    *,
    channels: int = 3,
    image_size: int = 224,
    pretrained: bool = False,
    arguments: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build the model `name` with `num_classes` outputs. `pretrained` downloads its weights."""
    library, arguments = library_of(name), dict(arguments or {})
    if pretrained:
        check_has_weights(name)
    if library == "user":
        return _users_model(name, num_classes, arguments)
    try:
        if library == "truestep":
            return small_cnn(num_classes, channels, image_size, batchnorm=_SMALL[name], **arguments)
        if library == "timm":
            config = _timm_config(name)
            if config and config.fixed_input_size and image_size != config.input_size[-1]:
                arguments.setdefault("img_size", image_size)
            return timm.create_model(
                name, pretrained, num_classes=num_classes, in_chans=channels, **arguments
            )
        return _torchvision_model(
            name.removeprefix(_TORCHVISION), num_classes, pretrained, arguments
        )
    except (TypeError, AssertionError, RuntimeError) as error:
        raise InputError(
            f"{name} can't be built for image_size={image_size}, model_args={arguments}: {error}"
        ) from error
    except OSError as error:
        raise InputError(
            f"the weights of {name} could not be downloaded ({type(error).__name__}: {error}). "
            "Check the network, or give a file with pretrained=PATH."
        ) from error


def check_has_weights(name: str) -> None:
    library = library_of(name)
    config = library == "timm" and _timm_config(name)
    if not (library == "torchvision" or is_published(name) or (config and config.has_weights)):
        raise InputError(f"{name} has no published weights. Give pretrained=PATH, or false.")


def _users_model(name: str, num_classes: int, arguments: dict[str, Any]) -> nn.Module:
    build, arguments = load_code(name), {"num_classes": num_classes} | arguments
    try:
        network = build(**arguments)
    except Exception as error:
        call = ", ".join(f"{key}={value!r}" for key, value in arguments.items())
        raise InputError(f"{name}({call}) raised {describe_failure(error)}") from error
    if not isinstance(network, nn.Module):
        raise InputError(f"{name} must give a torch.nn.Module, but gave {type(network).__name__}.")
    return network


def _torchvision_model(
    name: str, num_classes: int, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    network = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if pretrained:
        # torchvision ties its weights to 1,000 classes, so all but the heads are copied over.
        state = network.state_dict()
        published = torchvision.models.get_model(name, weights="DEFAULT").state_dict()
        fitting = {k: v for k, v in published.items() if k in state and v.shape == state[k].shape}
        network.load_state_dict(fitting, strict=False)
    return network


def check_fits(
    network: nn.Module, name: str, shape: Sequence[int], output_shape: Sequence[int]
) -> None:
    """Run one blank image through the network, so that a wrong size fails before training."""
    modes = {module: module.training for module in network.modules()}
    network.eval()
    try:
        with torch.no_grad():
            output = network(torch.zeros(1, *shape))
    except (RuntimeError, AssertionError, ValueError) as error:
        raise InputError(
            f"{name} can't take image_size={shape[-1]} with channels={shape[0]}: {error} "
            "Change one of them, or the model."
        ) from error
    for module, training in modes.items():
        module.training = training
    logits = output[0] if isinstance(output, list | tuple) and output else output
    found = list(logits.shape) if isinstance(logits, torch.Tensor) else type(logits).__name__
    if found != [1, *output_shape]:
        raise InputError(
            f"{name} must give logits of shape {[1, *output_shape]} for one picture, but gave "
            f"{found}. Its last layer needs num_classes outputs."
        )


def freeze_backbone(network: nn.Module, name: str, num_classes: int) -> list[str]:
    """Freeze all but the classifier head. Return the names of frozen norms with running stats."""
    heads = [
        module
        for module in network.modules()
        if isinstance(module, nn.Linear | nn.Conv2d) and len(module.weight) == num_classes
    ][-1:]
    if callable(get_classifier := getattr(network, "get_classifier", None)):
        classifier = get_classifier()
        heads = list(classifier) if isinstance(classifier, tuple) else [classifier]
    if not heads:
        raise InputError(f"freeze_backbone: {name} has no layer with {num_classes} outputs.")
    network.requires_grad_(False)
    for head in heads:
        head.requires_grad_(True)
    return [
        path
        for path, module in network.named_modules()
        if getattr(module, "track_running_stats", False)
        and not any(parameter.requires_grad for parameter in module.parameters())
    ]
