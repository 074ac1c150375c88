"""Pictures a second on one core: the `classify` recipe's loader, beside timm's.

Both decode the same JPEG files, take random crops of the same areas, mirror them, and make batches
of uint8, which is a loader process's whole share when a GPU does the rest. "With floats" adds the
normalising on the same core, as when the CPU also trains. The clock is the process's CPU time.
"""

import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm.data
import torch
from PIL import Image
from timm.data.loader import fast_collate
from torch.utils.data import DataLoader

from benchmarks.measuring import argument_parser, interleave, print_table, save, scaled
from truestep.recipes.classify import Classify
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.plan import make_plan

PICTURES = {(500, 375): 128, (2000, 1500): 32}
BATCH_SIZE = 32
IMAGE_SIZE = 224
LEAST_AREAS = (0.5, 0.08)
"""The recipe's default, and that of timm and of the ImageNet presets."""


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=5)
    parser.add_argument("--photos", type=Path, help="a folder of large JPEGs to cut pictures from")
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    photos = sorted(options.photos.rglob("*.jpg")) if options.photos else []

    rates, kilobytes = {}, {}
    for (width, height), count in PICTURES.items():
        with tempfile.TemporaryDirectory() as name:
            root, size = Path(name), f"{width}x{height}"
            files = write_pictures(root, (width, height), scaled(count, options.scale, 2), photos)
            kilobytes[size] = round(np.mean([file.stat().st_size for file in files]) / 1000)
            for area in LEAST_AREAS:
                trials = {
                    name: partial(pictures_a_second, loader)
                    for name, loader in loaders(root, area).items()
                }
                rates[f"{size}, crops from {area:.0%}"] = interleave(trials, options.repeats)

    rows = [
        [case, *own.values(), *(f"{ratio(own, kind):.2f}x" for kind in ("", ", with floats"))]
        for case, own in rates.items()
    ]
    names = next(iter(rates.values()))
    print_table(["Pictures a second", *names, "Ratio", "Ratio with floats"], rows)
    source = f"parts of {len(photos)} photographs" if photos else "noise with a photo's spectrum"
    results = {"data": source, "kilobytes": kilobytes, "pictures_a_second": rates}
    save(options.out, "pictures", results, whole=options.scale >= 1)


def ratio(rates: dict[str, Any], kind: str) -> float:
    return rates[f"truestep{kind}"].median / rates[f"timm{kind}"].median


def loaders(root: Path, least_area: float) -> dict[str, Callable[[], Iterable[Any]]]:
    keys = [f"scale=[{least_area},1]", f"batch_size={BATCH_SIZE}", f"image_size={IMAGE_SIZE}"]
    recipe = Classify(make_plan("classify", [*keys, "workers=0"], root).settings, RunFiles(root))
    recipe.read_data()
    data, pipeline = recipe.train_data(), recipe.train_pipeline()
    ours = DataLoader(data.dataset.dataset, BATCH_SIZE, shuffle=True, collate_fn=data.collate_fn)

    transform = timm.data.create_transform(
        IMAGE_SIZE,
        is_training=True,
        scale=(least_area, 1),
        color_jitter=None,
        interpolation=recipe.settings.interpolation,
        use_prefetcher=True,
    )
    pictures = timm.data.ImageDataset(str(root / "train"), transform=transform)
    theirs = DataLoader(pictures, BATCH_SIZE, shuffle=True, collate_fn=fast_collate)
    cpu = torch.device("cpu")
    return {
        "truestep": lambda: ours,
        "timm": lambda: theirs,
        "truestep, with floats": lambda: (pipeline.finish(batch, cpu) for batch in ours),
        "timm, with floats": lambda: timm.data.loader.PrefetchLoader(theirs, device=cpu),
    }


def pictures_a_second(loader: Callable[[], Iterable[Any]]) -> float:
    began = time.process_time()
    count = sum(len(images) for images, _ in loader())
    return count / (time.process_time() - began)


def write_pictures(root: Path, size: tuple[int, int], count: int, photos: list[Path]) -> list[Path]:
    """Two classes of training pictures, and one of each for validation."""
    random = np.random.default_rng(0)
    files = [root / "train" / str(number % 2) / f"{number}.jpg" for number in range(count)]
    sources = [Image.open(path).convert("RGB") for path in photos[:count]] or [noise(random)]
    for number, file in enumerate([*files, root / "val/0/0.jpg", root / "val/1/0.jpg"]):
        source = sources[number % len(sources)]
        zoom = random.uniform(0.6, 1) * min(source.width / size[0], source.height / size[1])
        box = (0, 0, size[0] * zoom, size[1] * zoom)
        file.parent.mkdir(parents=True, exist_ok=True)
        source.resize(size, Image.Resampling.BICUBIC, box, reducing_gap=2).save(file, quality=90)
    return files


def noise(random: np.random.Generator, side: int = 2048) -> Image.Image:
    """A picture whose amplitudes fall as 1 / frequency, so that it compresses like a photograph."""
    frequency = np.hypot(np.fft.fftfreq(side)[:, None], np.fft.rfftfreq(side)) + 1 / side
    planes = np.fft.irfft2(np.exp(2j * np.pi * random.random((3, *frequency.shape))) / frequency)
    colours = planes[0] + 0.3 * planes
    levels = (128 + 50 * colours / colours.std()).clip(0, 255).astype(np.uint8)
    return Image.fromarray(levels.transpose(1, 2, 0))


if __name__ == "__main__":
    main()
