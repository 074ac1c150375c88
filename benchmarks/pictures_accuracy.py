"""Whether `classify`'s reduced decoding costs accuracy, beside whole decoding on the host.

With --data, both train from several seeds on class folders of JPEGs. With --photos, a pretrained
ResNet-18 names parts of unlabelled photographs, and each way to make its pixels is compared with
whole decoding. Storing a picture once more as a JPEG shows what a harmless change does.
"""

import json
import statistics
import tempfile
from pathlib import Path

import timm
import torch
from PIL import Image

from benchmarks.measuring import argument_parser, print_table, save, scaled
from benchmarks.pictures import write_pictures
from truestep.cli import main as truestep
from truestep.recipes.classify import Classify
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.plan import make_plan

MODEL = "resnet18.a1_in1k"
PARTS = 120
TRAINING = ("model=cnn", "image_size=24", "epochs=2", "batch_size=32", "erase=0.25", "mixup=0.2")


class WholeDecoding(Classify):
    """`classify` with torchvision's transforms on whole pictures, which an override selects."""

    def train_transform(self):
        return super().train_transform()

    def eval_transform(self):
        return super().eval_transform()


RECIPES = {"whole": "benchmarks.pictures_accuracy:WholeDecoding", "reduced": "classify"}


def main(arguments: list[str] | None = None) -> None:
    parser = argument_parser(__doc__, repeats=3)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--data", type=Path, help="train/ and val/, with a folder for each class")
    source.add_argument("--photos", type=Path, help="a folder of large JPEGs")
    options = parser.parse_args(arguments)
    with tempfile.TemporaryDirectory() as folder:
        if options.data:
            name, results = "trained", trained(options.data, Path(folder), options.repeats)
        else:
            photos, count = sorted(options.photos.rglob("*.jpg")), scaled(PARTS, options.scale, 2)
            name, results = "pretrained", pretrained(photos, Path(folder), count)
    save(options.out, f"pictures-{name}", results, whole=options.scale >= 1)


def trained(data: Path, folder: Path, seeds: int) -> dict[str, list[float]]:
    def top_1(name: str, seed: int) -> float:
        run = folder / f"{name}-{seed}"
        places = ["--data", str(data), "--out", str(run)]
        if truestep(["train", RECIPES[name], *TRAINING, f"seed={seed}", *places]):
            raise SystemExit(1)
        return json.loads((run / "summary.json").read_text())["eval"]["top_1_accuracy"]

    scores = {name: [top_1(name, seed) for seed in range(seeds)] for name in RECIPES}
    rows = [
        [name, f"{statistics.mean(own):.1%}", ", ".join(f"{score:.1%}" for score in own)]
        for name, own in scores.items()
    ]
    print_table(["Top-1", "Mean", "By seed"], rows)
    return scores


@torch.no_grad()
def pretrained(photos: list[Path], folder: Path, count: int) -> dict[str, dict[str, float]]:
    network = timm.create_model(MODEL, pretrained=True).eval()
    files = write_pictures(folder, (2000, 1500), count, photos)

    def chances(name: str) -> torch.Tensor:
        plan = make_plan(RECIPES[name], [f"model={MODEL}", "pretrained=true"], folder)
        recipe = plan.recipe_class(plan.settings, RunFiles(folder))
        pipeline, rows = recipe.eval_pipeline(), []
        for file in files:
            pixels = pipeline.on_host(recipe.reader.open(file, choose=pipeline.choose))
            rows.append(network(*pipeline.finish([pixels[None]], torch.device("cpu"))))
        return torch.cat(rows).softmax(1)

    whole, others = chances("whole"), {"reduced": chances("reduced")}
    for file in files:
        Image.open(file).save(file, quality=75)
    others["whole, stored again at quality 75"] = chances("whole")
    results = {
        name: {
            "same top-1": (own.argmax(1) == whole.argmax(1)).double().mean().item(),
            "total variation": (own - whole).abs().sum(1).mean().item() / 2,
        }
        for name, own in others.items()
    }
    rows = [[name, *(f"{value:.3f}" for value in own.values())] for name, own in results.items()]
    print_table([f"{count} pictures, beside whole decoding", *results["reduced"]], rows)
    return results


if __name__ == "__main__":
    main()
