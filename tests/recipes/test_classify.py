import io
import shutil
import struct

import numpy as np
import pytest
import torch
import torchvision
from PIL import Image
from safetensors.torch import load_file, save_file

import truestep as ts
from support.command import refusal, summary, truestep
from support.foreign_files import write_image_records
from support.picture_folders import COLOURS, TINY, write_classes, write_splits
from truestep.recipes.classify import Classify, models
from truestep.recipes.common.files import RunFiles
from truestep.recipes.runner.plan import make_plan


@pytest.fixture
def opened(tmp_path):
    def open_recipe(data, *overrides, name="classify"):
        plan = make_plan(name, overrides, data)
        recipe = plan.recipe_class(plan.settings, RunFiles(tmp_path / "files"))
        recipe.read_data()
        return recipe

    return open_recipe


def labels(pictures):
    return [pictures[index][1] for index in range(len(pictures))]


@pytest.mark.parametrize("val", ["val", "valid", "Validation", "test"])
def test_the_validation_folder_has_many_names(tmp_path, opened, val):
    write_classes(tmp_path / "data/unpacked/Train", 2)
    write_classes(tmp_path / "data/unpacked" / val, 1, {k.title(): v for k, v in COLOURS.items()})
    splits = opened(tmp_path / "data").splits
    assert splits.classes == ["blue", "green", "red"]
    assert (labels(splits.train), labels(splits.val)) == ([0, 0, 1, 1, 2, 2], [0, 1, 2])


@pytest.mark.parametrize("other", ["car", "train", "test"])
def test_without_a_split_some_of_each_class_are_held_out(tmp_path, opened, caplog, other):
    data = write_classes(tmp_path / "data", 10, {"bus": (200, 40, 40), other: (40, 40, 200)})
    keys = ["holdout=0.2"]
    if other == "test":  # It may as well hold unlabelled test pictures.
        with pytest.raises(ts.InputError, match=r"With train_split=\. it is trained on"):
            opened(data, *keys)
        keys.append("train_split=.")
    with caplog.at_level("INFO", "truestep"):
        splits = opened(data, *keys).splits
    assert "4 of the 20 pictures are held out" in caplog.text
    assert labels(splits.val) == [0, 0, 1, 1]
    assert len({*splits.train.paths, *splits.val.paths}) == 20
    assert opened(data, *keys, "seed=5").splits.val.paths == splits.val.paths


def test_cifar_binaries_are_read_as_planes(tmp_path, opened):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 3, 32, 32), dtype=np.uint8)
    rows = [bytes([number % 2]) + picture.tobytes() for number, picture in enumerate(pixels)]
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    for name, part in (
        ("data_batch_1", rows[:2]),
        ("data_batch_2", rows[2:4]),
        ("test_batch", rows[4:]),
    ):
        (folder / f"{name}.bin").write_bytes(b"".join(part))
    (folder / "batches.meta.txt").write_text("airplane\nautomobile\n\n")
    splits = opened(tmp_path).splits
    assert (splits.classes, labels(splits.train)) == (["airplane", "automobile"], [0, 1, 0, 1])
    assert np.array_equal(splits.val[0][0], pixels[4].transpose(1, 2, 0))
    (folder / "test_batch.bin").write_bytes(rows[4][:-1])
    with pytest.raises(ts.InputError, match=r"test_batch\.bin is not whole rows"):
        opened(tmp_path)


def test_idx_files_are_read_and_checked(tmp_path, opened):
    images = tmp_path / "train-images.idx3-ubyte"
    images.write_bytes(struct.pack(">4I", 0x803, 4, 2, 3) + bytes(range(24)))
    (tmp_path / "train-labels.idx1-ubyte").write_bytes(struct.pack(">2I4B", 0x801, 4, 2, 2, 2, 2))
    splits = opened(tmp_path).splits
    assert (splits.classes, len(splits.train), len(splits.val)) == (["0", "1", "2"], 3, 1)
    assert splits.train[0][0].size == (3, 2)
    for shape, fault in [((5, 2, 3), "does not hold the 30 bytes"), ((2**31, 28, 28), "the limit")]:
        images.write_bytes(struct.pack(">4I", 0x803, *shape) + bytes(24))
        with pytest.raises(ts.InputError, match=fault):
            opened(tmp_path)


def test_it_learns_from_mindrecord(tmp_path):
    def rows(count):
        for label, colour in list(enumerate(COLOURS.values())) * count:
            file = io.BytesIO()
            Image.new("RGB", (9, 9), colour).save(file, "png")
            yield label, file.getvalue()

    write_image_records(tmp_path / "train.mindrecord", rows(8))
    write_image_records(tmp_path / "val.mindrecord", rows(1))
    truestep("train", "classify", *TINY, "epochs=4", "--data", tmp_path, "--out", tmp_path / "run")
    assert summary(tmp_path / "run")["eval"]["top_1_accuracy"] == 1


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "data does not exist"),
        (lambda d: [shutil.rmtree(split) for split in list(d.iterdir())], "no class folders"),
        (lambda d: (d / "train/teal").mkdir(), "teal holds no pictures"),
        (lambda d: (d / "val/red").rename(d / "val/rose"), "val: 'rose'"),
        (lambda d: (d / "train").rename(d / "learn"), "train_split=NAME"),
        (lambda d: (d / "val/red/0.png").write_text("gone"), "red/0.png is not a picture"),
    ],
)
def test_bad_data_is_refused_and_leaves_nothing(tmp_path, spoil, message):
    data = write_splits(tmp_path / "data", 1, 1)
    spoil(data)
    assert message in refusal("train", "classify", "--data", data, "--out", tmp_path / "runs/a")
    assert not (tmp_path / "runs").exists()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("num_classes=2", "the data has 3 classes"),
        ("auto_augment=randy", "no policy of timm's"),
        ("model_args.depth=3", "unexpected keyword argument 'depth'"),
        ("model=alexnet", "alexnet can't take image_size=8"),
        ("pretrained=true", "cnn has no published weights"),
        ("pretrained=nowhere.pt", "nowhere.pt"),
        ("loss_scale=0.5", "loss_scale"),
    ],
)
def test_bad_settings_are_refused_and_leave_nothing(tmp_path, override, message):
    places = ("--data", write_splits(tmp_path / "data", 1, 1), "--out", tmp_path / "run")
    assert message in refusal("train", "classify", *TINY, override, *places)
    assert not (tmp_path / "run").exists()


def test_it_learns_under_every_augmentation(tmp_path):
    extras = ("auto_augment=rand-m3", "color_jitter=0.1", "erase=0.2", "mixup=0.2", "cutmix=1")
    places = ("--data", write_splits(tmp_path / "data", 9), "--out", tmp_path / "run")
    truestep("train", "classify", *TINY, *extras, "mix_prob=0.5", "epochs=6", *places)
    assert summary(tmp_path / "run")["eval"]["top_1_accuracy"] == 1


def test_mixed_labels_say_how_the_pictures_were_mixed(tmp_path, opened):
    collate = opened(write_splits(tmp_path, 1, 1), "mixup=1", "cutmix=1").train_collate()
    torch.manual_seed(0)
    for _ in range(8):
        images, soft = collate([(torch.full((3, 8, 8), float(label)), label) for label in range(3)])
        torch.testing.assert_close(images.mean((1, 2, 3)), soft @ torch.arange(3.0))


@pytest.mark.parametrize("channels", [1, 3])
def test_whole_batches_hold_the_pictures_that_predict_sees(tmp_path, opened, channels):
    recipe = opened(write_splits(tmp_path, 1, 1), *TINY, "crop=pad", f"channels={channels}")
    loader = recipe.validation_data()
    assert isinstance(loader.dataset, ts.data.Transformed)
    one_by_one = [recipe.eval_transform()(recipe.splits.val[index][0]) for index in range(3)]
    torch.testing.assert_close(next(iter(loader))[0], torch.stack(one_by_one))


def test_pretrained_weights_load_beside_a_new_head(tmp_path):
    donor = models.small_cnn(7, image_size=8).state_dict()
    save_file(donor, tmp_path / "donor.safetensors")
    places = ("--data", write_splits(tmp_path / "data"), "--out", tmp_path / "run")
    pretrained = f"pretrained={tmp_path / 'donor.safetensors'}"
    said = truestep("train", "classify", *TINY, "lr=1e-9", pretrained, "--max-steps", 1, *places)
    assert "head.weight is [7, 256] in the file and [3, 256]" in said.text
    (tmp_path / "donor.safetensors").unlink()
    truestep("export", tmp_path / "run", tmp_path / "out.safetensors")
    trained = load_file(tmp_path / "out.safetensors")
    torch.testing.assert_close(trained["conv2.weight"], donor["conv2.weight"])


def test_mindspores_stem_padding_outlives_the_file_it_came_from(tmp_path, opened):
    path = tmp_path / "donor.safetensors"
    save_file(models.build_model("resnet10t", 3).state_dict(), path, {"stem_pool": "same"})
    data = write_splits(tmp_path / "data", 1, 1)
    recipe = opened(data, "model=resnet10t", "image_size=32", f"pretrained={path}")
    assert recipe.build_network(pretrained=False).maxpool.padding == 1
    assert recipe.build_network(pretrained=True).maxpool.padding == 0
    path.unlink()
    assert recipe.build_network(pretrained=False).maxpool.padding == 0


def test_torchvisions_weights_fill_all_but_the_head(monkeypatch):
    published = torchvision.models.squeezenet1_1().state_dict()
    weights = torchvision.models.SqueezeNet1_1_Weights
    monkeypatch.setattr(weights, "get_state_dict", lambda *_, **__: published)
    state = models.build_model("squeezenet1_1", 3, pretrained=True).state_dict()
    assert state["features.0.weight"].equal(published["features.0.weight"])
    assert len(state["classifier.1.weight"]) == 3


def test_a_transformer_is_built_for_the_picture_size():
    network = models.build_model("test_vit", 3, image_size=32)
    assert network(torch.zeros(1, 3, 32, 32)).shape == (1, 3)


@pytest.mark.parametrize(
    ("preset", "parameters", "rates"),
    [
        ("resnext50", 25_028_904, {0: 0.04, 9: 0.4, 755: 0.2}),
        ("vgg16", 138_357_544, {0: 0.04, 9: 0.04, 450: 0.02}),
        ("vgg16-cifar10", 138_365_992, {0: 0.01, 50: 0.1, 375: 0.025}),
        ("dpn92", 37_668_392, {0: 0.01, 25: 0.055, 925: 0.025}),
        ("resnet50", 25_557_032, {49: 0.8, 450: 0.4}),
    ],
)
def test_presets_have_the_published_networks_and_rates(tmp_path, preset, parameters, rates):
    settings = make_plan("classify", [f"preset={preset}", "num_classes=1000"]).settings
    recipe = Classify(settings, RunFiles(tmp_path))
    with torch.device("meta"):
        network = recipe.build_model(download=False)
    assert sum(parameter.numel() for parameter in network.parameters()) == parameters
    schedule = recipe.build_schedule(10, 10 * settings.epochs)
    assert {step: schedule(step) for step in rates} == pytest.approx(rates)


def test_the_demo_ships_with_its_data(opened):
    splits = opened(None, name="demo").splits
    assert (len(splits.train), len(splits.val)) == (6000, 2000)
    assert splits.classes[splits.train[0][1]] == "Ankle boot"
