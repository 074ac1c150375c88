"""Networks by name: our small CNN, then timm's, then torchvision's."""

from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NamedTuple

import timm
import torch
import torchvision
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import nn

from truestep.errors import InputError, did_you_mean

_SMALL = {"cnn": True, "cnn_nobn": False}
_TORCHVISION = "torchvision/"


class ModelInput(NamedTuple):
    """The pictures that a model was designed for."""

    size: int
    mean: tuple[float, ...]
    std: tuple[float, ...]


def small_cnn(
    num_classes: int, channels: int = 3, image_size: int = 32, *, batchnorm: bool = True
) -> nn.Sequential:
    """Two blocks of 3x3 convolution, BatchNorm, ReLU and 2x2 max-pooling, then one Linear layer."""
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


def library_of(name: str) -> str:
    """Who builds this model: "truestep", "timm" or "torchvision"."""
    theirs = torchvision.models.list_models(torchvision.models)
    if name in _SMALL:
        return "truestep"
    if name.removeprefix(_TORCHVISION) in theirs and not timm.is_model(name):
        return "torchvision"
    if timm.is_model(name):
        return "timm"
    nearest = did_you_mean(name.lower(), {*timm.list_models(), *theirs, *_SMALL})
    raise InputError(
        f"unknown model {name!r}.{nearest} "
        "Any name of timm.list_models() or torchvision.models.list_models() will do."
    )


def model_input(name: str) -> ModelInput:
    library = library_of(name)
    if library == "timm" and (config := _timm_config(name)):
        return ModelInput(config.input_size[-1], config.mean, config.std)
    if library == "torchvision":
        name = name.removeprefix(_TORCHVISION)
        own = torchvision.models.get_model_weights(name).DEFAULT.transforms()
        if name in ("googlenet", "inception_v3"):  # in place of their `transform_input`
            return ModelInput(own.crop_size[0], (0.5,) * 3, (0.5,) * 3)
        return ModelInput(own.crop_size[0], tuple(own.mean), tuple(own.std))
    size = 32 if library == "truestep" else 224
    return ModelInput(size, IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD)


def _timm_config(name: str) -> Any:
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
    """A model with a head for `num_classes`. `pretrained` downloads its library's weights."""
    library, arguments = library_of(name), dict(arguments or {})
    if pretrained and library != "torchvision" and not _has_timm_weights(name):
        raise InputError(f"{name} has no published weights. Give pretrained=PATH, or false.")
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


def _has_timm_weights(name: str) -> bool:
    config = timm.is_model(name) and _timm_config(name)
    return bool(config and config.has_weights)


def _torchvision_model(
    name: str, num_classes: int, pretrained: bool, arguments: dict[str, Any]
) -> nn.Module:
    network = torchvision.models.get_model(name, num_classes=num_classes, **arguments)
    if pretrained:
        # torchvision ties its weights to 1,000 classes, so all but the heads are copied over.
        own = network.state_dict()
        published = torchvision.models.get_model(name, weights="DEFAULT").state_dict()
        fitting = {k: v for k, v in published.items() if k in own and v.shape == own[k].shape}
        network.load_state_dict(fitting, strict=False)
    return network


def check_fits(network: nn.Module, name: str, channels: int, image_size: int) -> None:
    """Run one blank picture through the network, so that a wrong size fails before training."""
    network.eval()
    try:
        with torch.no_grad():
            network(torch.zeros(1, channels, image_size, image_size))
    except (RuntimeError, AssertionError) as error:
        raise InputError(
            f"{name} can't take image_size={image_size} with channels={channels}: {error} "
            "Change one of them, or the model."
        ) from error
    network.train()
