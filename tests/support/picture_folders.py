"""Small folders of pictures whose class is their colour."""

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 30, 220), "green": (30, 220, 30), "red": (220, 30, 30)}
TINY = ("model=cnn", "image_size=8", "batch_size=8", "lr=0.01")


def write_classes(folder, count, colours=COLOURS, seed=0):
    random = np.random.default_rng(seed)
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for number in range(count):
            pixels = np.array(colour) + random.integers(-30, 30, (10, 12, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(folder / name / f"{number}.png")
    return folder


def write_splits(root, train=8, val=3):
    write_classes(root / "train", train)
    write_classes(root / "val", val, seed=1)
    return root
