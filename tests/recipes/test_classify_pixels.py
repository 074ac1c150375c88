"""The pixels that `classify` trains on, beside those of torchvision's plain transforms."""

import random

import numpy as np
import pytest
import torch
from PIL import Image, ImageFilter, ImageOps
from timm.data.transforms import RandomResizedCropAndInterpolation
from torchvision import transforms as T

import truestep as ts
from support.command import truestep
from support.picture_folders import TINY, write_splits
from support.readers import opened, unread
from truestep.checkpoint import read_weights
from truestep.recipes.classify import Classify
from truestep.recipes.classify.crops import RandomPart, ToSquare, Whole, as_picture
from truestep.recipes.classify.on_device import Erasing
from truestep.recipes.common.images import Part, open_image

CPU = torch.device("cpu")
PLAIN = ("model=cnn", "image_size=32", "mean=[0.5,0.4,0.3]", "std=[0.2,0.3,0.4]")
MEAN, STD = torch.tensor([[0.5, 0.4, 0.3], [0.2, 0.3, 0.4]])[..., None, None]


def photo(size, seed=0):
    """Patches of colour, about ten along the longer side, with soft edges."""
    patches = np.random.default_rng(seed).integers(0, 256, (8, 10, 3), dtype=np.uint8)
    return Image.fromarray(patches).resize(size, Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number, name in enumerate(["train/a/0", "train/a/1", "train/b/0", "val/a/0", "val/b/0"]):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        photo((403, 301), number).save(root / f"{name}.jpg", quality=95)
    return root


def seed():
    torch.manual_seed(0)
    random.seed(0)


def first_batch(loader):
    """What the trainer would give the network, with the generators seeded."""
    dataset = loader.dataset
    on_host = getattr(dataset, "dataset", dataset)
    seed()
    batch = loader.collate_fn([on_host[index] for index in range(len(dataset))])
    if dataset is on_host:
        return batch
    assert batch[0].dtype == torch.uint8
    return dataset.transform(batch, ts.data.Draws(0, len(dataset), CPU))


def by_torchvision(folder, *steps, last=()):
    transform = T.Compose([*steps, T.ToTensor(), T.Normalize(MEAN, STD), *last])
    seed()
    return torch.stack([transform(Image.open(path)) for path in sorted(folder.rglob("*.jpg"))])


def levels_apart(ours, theirs):
    return ((ours - theirs) * STD * 255).abs().mean().item()


@pytest.mark.parametrize("jitter", [0, 0.4])
def test_reduced_decoding_shows_the_same_parts(photos, jitter):
    recipe = opened("classify", photos, *PLAIN, "vflip=1", f"color_jitter={jitter}")
    steps = [
        RandomResizedCropAndInterpolation(32, (0.5, 1)),
        T.RandomHorizontalFlip(),
        T.RandomVerticalFlip(1),
        *([T.ColorJitter(jitter, jitter, jitter)] if jitter else []),
    ]
    for loader, expected in (
        (recipe.train_data(), by_torchvision(photos / "train", *steps)),
        (recipe.validation_data(), by_torchvision(photos / "val", T.Resize(36), T.CenterCrop(32))),
    ):
        # The box is widened to whole reduced pixels, which moves its content by under half of one.
        one_pixel = levels_apart(expected[..., 1:], expected[..., :-1])
        assert 0 < levels_apart(first_batch(loader)[0], expected) < one_pixel / 2


def test_the_metadata_is_enough_to_make_the_same_pixels(photos):
    recipe = opened("classify", photos, *PLAIN)
    steps = recipe.metadata()["preprocessing"]

    def draft(picture):
        picture.draft(None, (steps["draft"], steps["draft"]))
        return picture

    framing = T.Resize(steps["resize"]), T.CenterCrop(steps["center_crop"])
    expected = by_torchvision(photos / "val", draft, *framing)
    torch.testing.assert_close(first_batch(recipe.validation_data())[0], expected)


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
def test_a_part_is_cut_from_the_upright_picture(tmp_path, orientation, mode):
    (exif := Image.Exif())[0x0112] = orientation
    photo((400, 304)).convert(mode).save(tmp_path / "a.jpg", exif=exif, quality=95)
    upright, sizes = ImageOps.exif_transpose(Image.open(tmp_path / "a.jpg")).convert("RGB"), []

    def choose(size):
        sizes.append(size)
        return Part(left=40, top=80, width=200, height=120, least_side=25)

    part, expected = open_image(tmp_path / "a.jpg", choose=choose), upright.crop((40, 80, 240, 200))
    assert (sizes, part.size) == ([upright.size], (50, 30))
    assert np.abs(np.asarray(part, float) - np.asarray(expected.reduce(4))).mean() < 2


@pytest.mark.parametrize(
    ("side", "size"), [(400, (403, 301)), (151, (403, 301)), (150, (202, 151)), (4, (51, 38))]
)
def test_decoding_never_leaves_too_few_pixels(photos, side, size):
    assert open_image(photos / "val/a/0.jpg", choose=Whole(side)).size == size


def test_a_random_part_of_a_few_pixels_is_never_empty():
    seed()
    parts = [RandomPart(8, (0.01, 0.3), (0.75, 1.33))((2, 3)) for _ in range(30)]
    assert min(part.width * part.height for part in parts) == 1


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "nearest", "lanczos"])
@pytest.mark.parametrize("size", [(75, 41), (9, 7), (32, 32)])
def test_the_quick_resize_is_pillows_but_for_rounding(size, interpolation):
    picture = photo(size).filter(ImageFilter.SHARPEN)
    expected = picture.resize((32, 32), Image.Resampling[interpolation.upper()])
    resized = as_picture(ToSquare(32, interpolation)(picture))
    assert np.abs(np.asarray(resized, int) - np.asarray(expected)).max() <= 2


def test_erasing_draws_boxes_as_torchvision_does():
    rule, blank = T.RandomErasing(0.6, value="random"), torch.zeros(1500, 1, 20, 30)
    torch.manual_seed(0)
    erased = Erasing(rule)(blank, ts.data.Draws(0, len(blank), CPU))

    def figures(images):
        inside = images[:, 0] != 0
        inside = inside[inside.any((1, 2))]
        rows, columns = inside.any(2).float(), inside.any(1).float()
        assert inside.sum((1, 2)).equal((rows.sum(1) * columns.sum(1)).long())  # one solid box
        shares = len(inside) / len(images), rows.mean(), columns.mean(), images.square().mean()
        return torch.tensor([*shares, *rows.mean(0), *columns.mean(0)])

    # Each figure has a standard error of at most 0.017.
    expected = figures(torch.stack([rule(image) for image in blank]))
    torch.testing.assert_close(figures(erased), expected, atol=0.07, rtol=0)
    assert erased[erased != 0].std() == pytest.approx(1, abs=0.02)


@pytest.mark.parametrize("value", ["random", 2, (1, 2, 3)])
def test_a_picture_is_erased_alike_in_any_batch(value):
    erase, blank = Erasing(T.RandomErasing(1, value=value)), torch.zeros(5, 3, 9, 9)
    whole = erase(blank, ts.data.Draws(7, 5, CPU))
    assert whole[2:].equal(erase(blank[2:], ts.data.Draws(9, 3, CPU)))
    assert value == "random" or whole.amax((0, 2, 3)).tolist() == np.resize(value, 3).tolist()
    assert not whole[0].equal(whole[1])


def test_labels_say_how_the_device_mixed_the_pictures():
    keys = ("mean=[0,0,0]", "std=[1,1,1]", "mixup=1", "cutmix=1", "mix_prob=0.7", "num_classes=3")
    finish = unread("classify", *TINY, *keys).train_pipeline().on_device
    levels = torch.tensor([0, 100, 250], dtype=torch.uint8)
    batch, before = (
        [levels.view(3, 1, 1, 1).expand(3, 8, 8, 3), torch.eye(3)],
        torch.get_rng_state(),
    )
    shares = []
    for first in [*range(12), 0]:
        images, soft = finish(batch, ts.data.Draws(first, 3, CPU))
        torch.testing.assert_close(images.mean((1, 2, 3)), soft @ (levels / 255))
        shares.append(soft[0, 0].item())
    assert 1 in shares and len(set(shares)) > 5 and shares[0] == shares[-1]
    assert torch.get_rng_state().equal(before)


def test_the_devices_share_reads_nothing_on_the_host():
    keys = ("erase=0.5", "mixup=1", "cutmix=1", "num_classes=3")
    finish, meta = unread("classify", *TINY, *keys).train_pipeline().on_device, torch.device("meta")
    batch = [torch.zeros(4, 8, 8, 3, dtype=torch.uint8).to(meta), torch.zeros(4, 3).to(meta)]
    for first in range(6):
        images, soft = finish(batch, ts.data.Draws(first, 4, meta))
        assert (images.shape, images.device, soft.device) == ((4, 3, 8, 8), meta, meta)


@pytest.mark.parametrize("crop", ["resized", "pad"])
def test_a_sample_is_named_by_its_file(photos, crop):
    dataset = opened("classify", photos, *PLAIN, f"crop={crop}").train_data().dataset.dataset
    assert [dataset.sample_name(index) for index in (1, 2)] == ["train/a/1.jpg", "train/b/0.jpg"]


def test_a_subclass_keeps_its_own_transform(photos):
    class Own(Classify):
        def train_transform(self):
            return lambda picture: torch.tensor(picture.size)

    base = opened("classify", photos, *PLAIN)
    (recipe := Own(base.settings, base.files)).read_data()
    assert first_batch(recipe.train_data())[0].tolist() == [[403, 301]] * 3


def test_a_run_that_erases_and_mixes_resumes_exactly_with_other_workers(tmp_path):
    data = write_splits(tmp_path / "data", 6, 1)
    command = ("train", "classify", *TINY, "erase=0.5", "mixup=1", "epochs=2", "--data", data)
    truestep(*command, "--out", tmp_path / "whole")
    truestep(*command, "--out", tmp_path / "run", "--max-steps", 2)
    truestep(*command, "workers=1", "--out", tmp_path / "run")
    weights = [read_weights(tmp_path / run) for run in ("run", "whole")]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
