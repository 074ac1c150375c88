"""How MindCV's ResNet, ResNeXt, DPN and VGG differ from timm's and torchvision's."""

import re
from collections.abc import Container, Iterator
from dataclasses import dataclass

from torch import nn


@dataclass(frozen=True)
class ModelFamily:
    """A family of MindCV's models, and how its weights map to timm's and torchvision's.

    Attributes:
        identifying_names: Weight names that occur together only in this family's files.
        renames: Pairs of a regular expression for a layer's name in MindCV, and its name in
            PyTorch. MindCV's DPN splits some convolutions into halves named `_r` and `_d`. Both map
            to one layer, and are concatenated in that order.
        same_stem_pool: Whether the first max-pool must pad as MindSpore's `pad_mode="same"` does.
            See `use_same_stem_pool`.
        absent_biases: A regular expression for the biases that PyTorch's layers have and MindCV's
            lack. They are loaded as zeros.
    """

    identifying_names: tuple[str, ...]
    renames: tuple[tuple[str, str], ...]
    same_stem_pool: bool = False
    absent_biases: str | None = None

    def layer_names(self, layer: str) -> Iterator[str]:
        """Yield each name that the layer which MindCV calls `layer` may have in PyTorch."""
        for pattern, replacement in self.renames:
            if match := re.fullmatch(pattern, layer):
                yield match.expand(replacement)


_DPN_BLOCK = r"(features\.conv\d_\d+)"
_FAMILIES = (
    ModelFamily(
        identifying_names=("bn1.gamma", "layer1.0.conv1.weight", "layer2.0.down_sample.0.weight"),
        renames=((r"(.+)\.down_sample\.(\d)", r"\1.downsample.\2"), ("classifier", "fc")),
        same_stem_pool=True,
    ),
    ModelFamily(
        identifying_names=("features.conv1.norm.gamma", "features.conv2_1.c1x1_w_r.weight"),
        renames=(
            (r"features\.conv1\.conv", "features.conv1_1.conv"),
            (r"features\.conv1\.norm", "features.conv1_1.bn"),
            (rf"{_DPN_BLOCK}\.c1x1_w_bn", r"\1.c1x1_w_s1.bn"),
            (rf"{_DPN_BLOCK}\.c1x1_w_bn", r"\1.c1x1_w_s2.bn"),
            (rf"{_DPN_BLOCK}\.c1x1_w_[rd]", r"\1.c1x1_w_s1.conv"),
            (rf"{_DPN_BLOCK}\.c1x1_w_[rd]", r"\1.c1x1_w_s2.conv"),
            (rf"{_DPN_BLOCK}\.layers\.(bn|conv)1", r"\1.c1x1_a.\2"),
            (rf"{_DPN_BLOCK}\.layers\.(bn|conv)2", r"\1.c3x3_b.\2"),
            (rf"{_DPN_BLOCK}\.layers\.(bn|conv)3(_[rd])?", r"\1.c1x1_c.\2"),
            (r"conv5_x\.norm", "features.conv5_bn_ac.bn"),
        ),
        same_stem_pool=True,
    ),
    ModelFamily(
        identifying_names=("features.0.weight", "classifier.3.weight", "classifier.6.weight"),
        renames=(
            (r"classifier\.0", "pre_logits.fc1"),
            (r"classifier\.3", "pre_logits.fc2"),
            (r"classifier\.6", "head.fc"),
        ),
        absent_biases=r"features\.\d+\.bias",
    ),
)
_UNKNOWN_FAMILY = ModelFamily(identifying_names=(), renames=())


def recognise_family(names: Container[str]) -> ModelFamily:
    """Return the MindCV family that a file's weight names identify, or a family without rules."""
    fits = (
        family for family in _FAMILIES if all(name in names for name in family.identifying_names)
    )
    return next(fits, _UNKNOWN_FAMILY)


def use_same_stem_pool(network: nn.Module) -> str | None:
    """Make the first max-pool pad only on the right and at the bottom, as MindSpore's does.

    That equals MindSpore's `pad_mode="same"` for inputs of even height and width. MindCV's ResNet,
    ResNeXt and DPN weights need it, and `load_weights` calls this function for them. No
    `state_dict` holds the change, so call it wherever such weights are loaded by other means.

    Args:
        network: The module whose first `nn.MaxPool2d` is changed in place, to `padding=0` and
            `ceil_mode=True`.

    Returns:
        The layer's path. None, with nothing changed, if there is no max-pool, or if the first is
        not a 3x3 pool of stride 2.
    """
    pools = ((name, m) for name, m in network.named_modules() if isinstance(m, nn.MaxPool2d))
    name, pool = next(pools, (None, None))
    if pool is None or (pool.kernel_size, pool.stride) != (3, 2):
        return None
    pool.padding, pool.ceil_mode = 0, True
    return name
