"""Drawing predicted labels as coloured masks and overlays."""

import colorsys
from collections.abc import Sequence

import numpy as np
from PIL import Image

from truestep.recipes.segment.published import CITYSCAPES_CLASSES

_GOLDEN_RATIO = 0.618034


def class_colours(classes: Sequence[str]) -> np.ndarray:
    """Return (classes, 3) uint8 colours: the standard ones for Cityscapes, else distinct hues."""
    if list(classes) == [label.name for label in CITYSCAPES_CLASSES]:
        return np.array([label.color for label in CITYSCAPES_CLASSES], dtype=np.uint8)
    colours = [
        colorsys.hsv_to_rgb((0.55 + i * _GOLDEN_RATIO) % 1, (1, 0.5)[i // 5 % 2], (1, 0.7)[i % 2])
        for i in range(len(classes))
    ]
    return (255 * np.array(colours)).astype(np.uint8)


def palette_mask(labels: np.ndarray, colours: np.ndarray) -> Image.Image:
    """Return a palette image whose pixel values are `labels` and which displays in `colours`."""
    mask = Image.fromarray(labels.astype(np.uint8))
    mask.putpalette(colours.tobytes())
    return mask


def overlay(picture: Image.Image, mask: Image.Image) -> Image.Image:
    return Image.blend(picture, mask.convert("RGB"), 0.5)


def legend(labels: np.ndarray, classes: Sequence[str], colours: np.ndarray) -> str:
    """Return a line that lists the classes in `labels`, largest first, with colour and share."""
    shares = np.bincount(labels.ravel()) / labels.size
    return ", ".join(
        f"{classes[i]} (#{colours[i].tobytes().hex()}) {shares[i]:.1%}"
        for i in np.argsort(-shares, kind="stable")
        if shares[i]
    )
