"""Tiny data sets that the vision recipes can learn in seconds."""

import pickle

import numpy as np
from PIL import Image

COLOURS = np.array([[40, 40, 40], [220, 40, 40], [40, 200, 60]])


def scene(rng, height=32, width=40):
    """A red and a green square on a dark ground, and its mask, whose top row is ignored."""
    labels = np.zeros((height, width), np.uint8)
    for label in (1, 2):
        top, left = rng.integers(height - 14), rng.integers(width - 14)
        labels[top : top + 14, left : left + 14] = label
    pixels = (COLOURS[labels] + rng.normal(0, 8, (height, width, 3))).clip(0, 255)
    labels[0] = 255
    return Image.fromarray(pixels.astype(np.uint8)), Image.fromarray(labels)


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


def write_scenes(root, images="{}/images", masks="{}/masks", **counts):
    rng = np.random.default_rng(0)
    for split, count in (counts or {"train": 8, "val": 2, "test": 3}).items():
        for number in range(count):
            picture, mask = scene(rng)
            save(picture, root / images.format(split) / f"scene {number}.png")
            save(mask, root / masks.format(split) / f"scene {number}.png")
    (root / "classes.txt").write_text("ground\nred\ngreen\n")
    return root


def glyphs(classes, examples=6, seed=0):
    """(classes, examples, 16, 16) uint8: a pattern of blocks for each class, under noise."""
    rng = np.random.default_rng(seed)
    patterns = np.kron(rng.integers(2, size=(classes, 1, 4, 4)), np.ones((4, 4))) * 160 + 48
    return (patterns + rng.normal(0, 40, (classes, examples, 16, 16))).clip(0, 255).astype(np.uint8)


def write_glyphs(root, images, prefix="class"):
    for number, own in enumerate(images):
        for example, pixels in enumerate(own):
            save(Image.fromarray(pixels), root / f"{prefix} {number:02}" / f"{example}.png")
    return root


def clusters(classes, examples=6, width=12, seed=0):
    rng = np.random.default_rng(seed)
    centres = rng.normal(size=(classes, 1, width))
    return (centres + 0.3 * rng.normal(size=(classes, examples, width))).astype(np.float32)


def write_embeddings(folder, split, vectors):
    """As LEO's authors publish them, but with the classes interleaved."""
    classes, examples, width = vectors.shape
    keys = [
        f"1-{split}{c:03}-{split}{c:03}_{e}.JPEG" for e in range(examples) for c in range(classes)
    ]
    content = {"keys": np.array(keys, "S"), "embeddings": vectors.swapaxes(0, 1).reshape(-1, width)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / f"{split}_embeddings.pkl").write_bytes(pickle.dumps(content, protocol=2))
