"""Cut the demo's pictures out of the full Fashion-MNIST.

python scripts/make_demo_data.py /usr/share/datasets/fashion-mnist
"""

import gzip
import struct
import sys
from pathlib import Path

from truestep.recipes.classify.packed import read_idx
from truestep.recipes.demo.recipe import SHIPPED

COUNTS = {"train": 6000, "t10k": 2000}


def main(source: Path) -> None:
    for split, count in COUNTS.items():
        for kind, dimensions in (("images", 3), ("labels", 1)):
            name = f"{split}-{kind}-idx{dimensions}-ubyte.gz"
            first = read_idx(source / name, dimensions)[:count]
            header = struct.pack(f">{1 + dimensions}I", 0x800 + dimensions, *first.shape)
            (SHIPPED / name).write_bytes(gzip.compress(header + first.numpy().tobytes(), mtime=0))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
