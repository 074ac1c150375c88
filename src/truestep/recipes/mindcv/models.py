"""MindCV's model names, and their counterparts in timm and torchvision."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from timm.models.efficientnet import _gen_mobilenet_v1
from torch import nn

from truestep.errors import InputError
from truestep.recipes.classify import models

# Rows are (regex for MindCV's name, counterpart's name, its arguments). The first match is used.
_RENAMES: tuple[tuple[str, str, dict[str, Any]], ...] = (
    (r"timm/([\w.]+)", r"\1", {}),
    (r"mobilenet_v1_025", "mobilenetv1_100", {"channel_multiplier": 0.25}),
    (r"mobilenet_v1_050", "mobilenetv1_100", {"channel_multiplier": 0.5}),
    (r"mobilenet_v1_075", "mobilenetv1_100", {"channel_multiplier": 0.75}),
    (r"mobilenet_v(\d_\w*?\d{3})(_224)?", r"mobilenetv\1", {}),
    (r"regnet_([xy])_(\d)00mf", r"regnet\1_00\2", {}),
    (r"regnet_([xy])_(\d)_(\d)gf", r"regnet\1_0\2\3", {}),
    (r"regnet_([xy])_(\d\d)gf", r"regnet\1_\g<2>0", {}),
    (r"(pit_[a-z]+|volo_d\d)", r"\1_224", {}),
    (r"(crossvit_\d+)", r"\1_240", {"img_size": 240}),  # it resizes its input for each branch
    (r"vit_b_(\d+_\d+)", r"vit_base_patch\1", {}),
    (r"vit_l_(\d+_\d+)", r"vit_large_patch\1", {}),
    (r"BiT_resnet(\d+)", r"resnetv2_\1x1_bit", {}),
    (r"BiT_resnet(\d+x\d)", r"resnetv2_\1_bit", {}),
    (r"(res2net\d+)", r"\1_26w_4s", {}),
    (r"(res2net\d+)_v1b", r"\1d", {}),
    (r"resnest50", "resnest50d", {}),
    (r"resnest101", "resnest101e", {}),
    (r"rexnet_09", "rexnet_100", {"width_mult": 0.9}),
    (r"(rexnet_\d\d)", r"\g<1>0", {}),
    (r"mobilevit_(?:(x+)_)?small", r"mobilevit_\1s", {}),
    (r"swin_tiny", "swin_tiny_patch4_window7_224", {}),
    (r"swinv2_tiny_window8", "swinv2_tiny_window8_256", {}),
    (r"halonet_50t", "halonet50ts", {}),
    (r"(xception|seresnext26_32x4d)", r"legacy_\1", {}),
    (r"mnasnet_130", "mnasnet1_3", {}),
    (r"inception_v3", "inception_v3", {"aux_logits": True}),
    (r"(convit_[a-z]+)_plus", r"\1", {"embed_dim": 64}),
    (r"resnext152_64x4d", "resnext101_64x4d", {"layers": (3, 8, 36, 3)}),
)

# MindCV's models that neither timm nor torchvision has, with the nearest alternatives. The last two
# names do exist in those libraries, but for networks of another size.
_NEAREST = {
    "cmt_small": ("coat_lite_small", "pvt_v2_b2"),
    "nasnet_a_4x1056": ("mnasnet_140", "nasnetalarge"),
    "pvt_tiny": ("pvt_v2_b1", "pvt_v2_b0"),
    "pvt_small": ("pvt_v2_b2",),
    "pvt_medium": ("pvt_v2_b3",),
    "pvt_large": ("pvt_v2_b4",),
    "repmlp_t224": ("resmlp_24_224", "mixer_s16_224"),
    "repvgg_b1g2": ("repvgg_b1", "repvgg_b1g4"),
    "shufflenet_v1_g3_05": ("shufflenet_v2_x0_5",),
    "shufflenet_v1_g3_10": ("shufflenet_v2_x1_0",),
    "visformer_tiny_v2": ("visformer_tiny",),
    "visformer_small_v2": ("visformer_small",),
    "googlenet": ("torchvision/googlenet", "inception_v3"),
    "skresnext50_32x4d": ("timm/skresnext50_32x4d", "skresnet34"),
}

# These MindCV models have dropout or drop path by default, while timm's counterparts do not.
_DEFAULT_RATES: tuple[tuple[str, dict[str, float]], ...] = (
    (r"vgg\d+|xception|squeezenet1_\d", {"drop_rate": 0.5}),
    (r"efficientnet_b[01]", {"drop_rate": 0.2, "drop_path_rate": 0.2}),
    (r"(ghostnet|inception|mixnet|mnasnet|mobilenet_v[23]|rexnet)_\w+", {"drop_rate": 0.2}),
    (r"convit_\w+|swinv2_tiny_window8|visformer_small", {"drop_path_rate": 0.1}),
    (r"visformer_tiny", {"drop_path_rate": 0.03}),
    (r"swin_tiny", {"drop_path_rate": 0.2}),
)


@dataclass(frozen=True)
class Counterpart:
    """The model of timm or torchvision that has the same layers as one of MindCV's."""

    library: str
    name: str
    arguments: dict[str, Any]

    def __str__(self) -> str:
        arguments = "".join(f", {key}={value}" for key, value in self.arguments.items())
        return f"{self.library}'s {self.name}{arguments}"


def find_counterpart(model: str) -> Counterpart:
    """Return the timm or torchvision model that corresponds to the MindCV name `model`.

    A name that MindCV lacks is looked up as in `classify`, and `timm/NAME` selects timm's NAME.
    """
    if model in _NEAREST:
        raise InputError(
            f"MindCV's model {model!r} has no counterpart in timm or torchvision. "
            f"The nearest: {' or '.join(f'model={name}' for name in _NEAREST[model])}."
        )
    renamed = (
        (match.expand(replacement), arguments)
        for pattern, replacement, arguments in _RENAMES
        if (match := re.fullmatch(pattern, model))
    )
    name, arguments = next(renamed, (model, {}))
    return Counterpart(models.library_of(name), name, arguments)


def drop_arguments(model: str, rates: Mapping[str, float | None]) -> dict[str, float]:
    """Return the counterpart's keyword arguments for `drop_rate` and `drop_path_rate`.

    A rate that is None in `rates` gets MindCV's default for `model`.
    """
    defaults = next(
        (defaults for pattern, defaults in _DEFAULT_RATES if re.fullmatch(pattern, model)), {}
    )
    # Many models have no argument for a rate that is always 0 in them.
    given = {key: rate for key, rate in rates.items() if rate or (rate == 0 and key in defaults)}
    arguments = defaults | given
    if find_counterpart(model).library == "torchvision" and "drop_rate" in arguments:
        arguments["dropout"] = arguments.pop("drop_rate")
    return arguments


def build_model(
    model: str,
    num_classes: int,
    *,
    channels: int = 3,
    image_size: int | None = None,
    pretrained: bool = False,
    arguments: Mapping[str, Any] | None = None,
) -> nn.Module:
    """Build the timm or torchvision counterpart of the MindCV model named `model`."""
    found = find_counterpart(model)
    arguments = {**found.arguments, **(arguments or {})}
    if pretrained and found.arguments.keys() - {"img_size", "aux_logits"}:
        raise InputError(f"timm has no weights for {model}. Give pretrained=PATH, or false.")
    if "channel_multiplier" in arguments:  # timm registers no narrow MobileNetV1
        try:
            return _gen_mobilenet_v1(
                found.name, num_classes=num_classes, in_chans=channels, **arguments
            )
        except TypeError as error:
            raise InputError(f"{model} can't be built with {arguments}: {error}") from error
    network = models.build_model(
        found.name,
        num_classes,
        channels=channels,
        image_size=image_size or models.model_input(found.name).size,
        pretrained=pretrained,
        arguments=arguments,
    )
    if arguments.get("aux_logits"):
        network.register_forward_hook(_drop_auxiliary_in_eval)
    return network


def _drop_auxiliary_in_eval(network: nn.Module, _: object, output: Any) -> Any:
    return output[0] if isinstance(output, tuple) and not network.training else output
