"""Networks, data sets and recipes from the user's own files, modules and packages."""

import json
import re
import sys
from pathlib import Path

import pytest
import timm
import torch
from safetensors.torch import load_file, save_file

from support.command import onnx_alone, refusal, summary, truestep
from support.picture_folders import COLOURS, TINY, write_classes, write_splits
from support.shapes import write_scenes
from truestep.checkpoint import read_weights

README = Path(__file__).parents[2] / "README.md"
CODE = """
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from torchvision.datasets import ImageFolder

import truestep as ts

Path(__file__).with_name("imported").touch()


def net(num_classes, width=2):
    return nn.Sequential(nn.Flatten(), nn.Linear(3 * 8 * 8, width), nn.Linear(width, num_classes))


def segmenter(num_classes):
    return nn.Conv2d(3, num_classes, 1)


def wide(num_classes):
    return net(num_classes + 1)


def broken(num_classes):
    return 1 / 0


def pictures(root, split):
    return ImageFolder(root / split)


class LineSettings(ts.Settings):
    slope: float = 2.0
    "Of the line to learn."


class Line(ts.Recipe):
    "Fits a line."

    settings_class = LineSettings

    def build_network(self, *, pretrained):
        return nn.Linear(1, 1, bias=False)

    def build_loss(self):
        return nn.MSELoss()

    def build_optimizer(self, network):
        return torch.optim.SGD(network.parameters(), self.settings.lr)

    def train_data(self):
        return DataLoader(TensorDataset(torch.ones(4, 1), torch.full((4, 1), self.settings.slope)))

    validation_data = train_data

    def predict(self, trainer, inputs, out):
        for text in inputs:
            yield f"{trainer.predict(torch.tensor([float(text)])).item():.1f}"
"""


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield tmp_path
    sys.modules.pop("mine", None)


def forget_import(home):
    del sys.modules["mine"]
    (home / "imported").unlink()


def test_a_network_and_a_data_set_from_a_file(home, monkeypatch):
    data, run = write_splits(home / "data"), home / "run"
    keys = ("model=mine.py:net", "model_args.width=5", "dataset=mine.py:pictures", "epochs=3")
    truestep("train", "classify", *TINY, *keys, "--data", data, "--out", run)
    assert read_weights(run)["2.weight"].shape == (3, 5)
    assert "Confusion matrix" in (run / "report.html").read_text()

    monkeypatch.chdir(data)
    forget_import(home)
    uses = ("eval", run), ("predict", run, "val"), ("export", run, "a.safetensors")
    for command in (*uses, ("resume", run, "epochs=4"), ("resume", run, "--out", "branch")):
        assert f"{home}/mine.py:net" in refusal(*command) and "--trust-code" in refusal(*command)
    truestep("report", run)
    assert not (home / "imported").exists()
    scored = truestep("eval", run, "--trust-code", "--json")
    assert json.loads(scored.out) == pytest.approx(summary(run)["eval"])
    assert f"Importing {home}/mine.py:net" in scored.err
    assert "\tred\t" in truestep("predict", run, "val/red/0.png", "--trust-code").out
    moved = (home / "mine.py").rename(home / "moved.py")
    truestep("export", run, "a.pt2", "--trust-code", "--set", f"model={moved}:net")


def test_a_segmenter_from_a_module(home):
    keys = ("model=mine:segmenter", "image_size=32", "lr=0.2", "epochs=8", "color_jitter=0")
    truestep("train", "segment", *keys, "--data", write_scenes(home / "data"), "--out", "run")
    assert summary(home / "run")["eval"]["miou"] > 0.9
    assert "--trust-code" in refusal("eval", "run")


def test_a_recipe_from_a_yaml_file(home):
    (home / "my.yaml").write_text("recipe: mine.py:Line\nslope: 3\nlr: 0.5\nepochs: 1\n")
    assert "# Of the line to learn." in truestep("train", "my.yaml", "--dry-run").out
    truestep("train", "my.yaml", "--out", "run")
    forget_import(home)
    assert "--trust-code" in refusal("predict", "run", "2")
    assert "is a run of" in refusal("train", "demo", "--out", "run")
    assert not (home / "imported").exists()
    assert truestep("predict", "run", "2", "--trust-code", "--json").out == '{"output": "6.0"}\n'
    assert truestep("eval", "run", "--trust-code").out == "loss  0.0000\n"
    truestep("export", "run", "line.safetensors", "--trust-code")
    assert load_file("line.safetensors")["weight"].item() == pytest.approx(3)
    assert "only its weights" in refusal("export", "run", "line.pt2", "--trust-code")
    (home / "mine.py").rename(home / "moved.py")
    assert "--trust-code" in refusal("eval", "run", "recipe=moved.py:Line")
    assert "can't be overridden" in refusal("eval", "run", "recipe=demo", "--trust-code")
    assert truestep("eval", "run", "recipe=moved.py:Line", "--trust-code").out == "loss  0.0000\n"


def test_the_manuals_recipe_learns(home):
    page = (README.parent / "docs/recipes/own-code.md").read_text()
    (home / "line.py").write_text(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1])
    truestep(*re.search(r"truestep (train line.*)", page)[1].split(), "--out", "run")
    assert read_weights(home / "run")["weight"].item() == pytest.approx(3, abs=0.01)


def test_a_recipe_that_does_not_apply_ignore_files_says_so():
    shown = truestep("train", "mine.py:Line", "ignore_files=[old]", "--dry-run")
    assert "ignore_files has no effect" in shown.err


def test_a_recipe_from_an_installed_package(home):
    (info := home / "mine-1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: mine\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[truestep.recipes]\nline = mine:Line\n")
    sys.path.append(str(home))
    assert "Fits a line." in truestep("recipes").out
    truestep("train", "line", "lr=0.5", "epochs=1", "--out", "run")
    assert truestep("predict", "run", "2").out == "4.0\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("classify model=none.py:net", "none.py does not exist"),
        ("classify model=mine.py:nett", "Did you mean 'net'?"),
        ("classify model=absent.module:net", "No module named 'absent'"),
        ("classify model=mine.py:broken", "ZeroDivisionError: division by zero (at "),
        ("classify model=mine.py:wide image_size=8", "logits of shape [1, 1000]"),
        ("mine.py:net", "no subclass of truestep.Recipe"),
        ("mine.py", "as in mine.py:MyRecipe"),
    ],
)
def test_a_mistake_in_the_code_is_named(arguments, message):
    assert message in refusal("train", *arguments.split(), "--dry-run")


def test_a_repository_of_timms_brings_weights_and_preprocessing(home, monkeypatch):
    """The hub's download is replaced by a folder of our own."""
    published = timm.create_model("test_resnet", num_classes=7).state_dict()
    save_file(published, home / "model.safetensors")
    config = {
        "input_size": [3, 32, 32],
        "crop_pct": 0.5,
        "classifier": "fc",
        "first_conv": "conv1.0",
    }
    described = {"architecture": "test_resnet", "num_classes": 7, "pretrained_cfg": config}
    (home / "config.json").write_text(json.dumps(described))

    def download(repo_id, filename, **_):
        return str(home / filename)

    monkeypatch.setattr("timm.models._hub.hf_hub_download", download)
    keys = ("model=hf-hub:owner/name", "lr=1e-9", "--max-steps", 1)
    truestep("train", "classify", *keys, "--data", write_splits(home / "data"), "--out", "run")
    assert "crop_pct: 0.5" in (home / "run/config.yaml").read_text()
    truestep("export", "run", "out.safetensors")
    torch.testing.assert_close(
        load_file("out.safetensors")["conv1.0.weight"], published["conv1.0.weight"]
    )


def test_a_prefix_cannot_hide_code_from_the_question_of_trust(home):
    (home / "their.yaml").write_text("model: timm/mine:net\nepoch_size: 1\n")
    assert "unknown model" in refusal("train", "their.yaml", "--dry-run")
    assert not (home / "imported").exists()


def test_the_readmes_three_commands_lead_to_a_confusion_matrix_and_an_onnx_file(home):
    section = README.read_text().partition("## Your own pictures")[2]
    (home / "nets.py").write_text(re.search(r"```py\n(.*?)```", section, re.DOTALL)[1])
    write_classes(home / "pictures/images", 4)
    rows = (f"{name}/{number}.png,{name}\n" for name in COLOURS for number in range(4))
    (home / "pictures/labels.csv").write_text("".join(["file,label\n", *rows]))
    commands = re.findall(r"(?m)^truestep ([^#\n]*)", section.partition("\n## ")[0])
    assert len(commands) == 3
    for command in commands:
        truestep(*command.split())
    assert "Confusion matrix" in (home / "runs/mine/report.html").read_text()
    assert onnx_alone(home / "model.onnx", [home / "pictures/images/red/0.png"])[0] == list(COLOURS)
