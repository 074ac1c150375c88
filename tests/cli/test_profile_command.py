"""`truestep profile`."""

import json
import re
import sys
import types

import pytest
import torch

import truestep as ts
from support.command import refusal, truestep
from support.profiled import only_sleeps_take_time
from truestep.devices import Device
from truestep.explain.advice import advice

CODE = """
import time

import torch
from torch import nn
from torch.utils.data import DataLoader

import truestep as ts
from support.profiled import Sleeps


class Keys(ts.Settings):
    slow: str = "layer"


class Planted(ts.Recipe):
    settings_class = Keys

    def prepare(self):
        self.files.keep_json("kept.json", 1)

    def build_network(self, *, pretrained):
        return nn.Sequential(nn.Linear(1, 1), Sleeps(self.settings.slow == "layer" and "backward"))

    def build_loss(self):
        return nn.MSELoss()

    def build_optimizer(self, network):
        return torch.optim.SGD(network.parameters(), self.settings.lr)

    def train_data(self):
        def load(_):
            time.sleep(0.03 * (self.settings.slow == "loader"))
            return torch.ones(2, 1), torch.ones(2, 1)

        return DataLoader(range(4), self.settings.batch_size, collate_fn=load)

    def validation_data(self):
        return ["It is never read."]
"""
RECIPE = "planted.py:Planted"


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    (tmp_path / "planted.py").write_text(CODE)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    yield tmp_path
    sys.modules.pop("planted", None)


@only_sleeps_take_time()
def test_a_slow_layer_is_named_and_only_the_profile_is_written(home):
    shown = truestep("profile", RECIPE, "peak_tflops=1e-9", "--steps", 2).out
    assert shown.startswith("Steps 6 to 7 on cpu: 20.00 ms a step\n200 samples/s, 8 FLOP a step, ")
    assert "MFU 40.0%" in shown
    assert re.search(r"\n  backward +20.00 ms 100%", shown)
    assert re.search(r"backward\n  1 \(Sleeps\) +0.00 ms +20.00 ms 100%", shown)
    assert "The layer 1 alone takes 100%" in shown
    trace = home / re.search(r"Trace: +(\S+)", shown)[1]
    assert json.loads(trace.read_text())["traceEvents"]
    written = {path for path in home.rglob("*") if path.is_file()} - {home / "planted.py"}
    assert written == {trace, trace.with_name("profile.json")}


@only_sleeps_take_time()
def test_a_slow_loader_is_named_even_in_a_short_run():
    shown = truestep("profile", RECIPE, "slow=loader", "epochs=3", "--out", "here").out
    assert shown.startswith("Steps 2 to 3 ")
    assert re.search(r"help: workers=\d+\n  The step waits for its data 100%", shown)
    assert "only one step" in refusal("profile", RECIPE, "epochs=1")


def test_a_runs_folder_is_refused(home):
    (home / "config.yaml").write_text("recipe: demo\nformat_version: 2\n")
    assert "is a run's folder" in refusal("profile", RECIPE, "--out", home)


@pytest.mark.parametrize(
    ("longest", "operators", "has_half", "given", "expected"),
    [
        ("data", 1, False, {"workers": 1024}, "data that is cheaper to load"),
        ("reduce", 1, False, {"samples_per_step": 64}, "samples_per_step=256"),
        ("update", 0, False, {}, "gradient_accumulation_steps=4"),
        ("forward", 10**5, False, {}, "sink=true"),
        ("forward", 1, True, {}, "amp_level=O1"),
        ("forward", 1, False, {"amp_level": "O1"}, "amp_level=O0"),
        ("forward", 1, False, {"activation_checkpointing": True}, "activation_checkpointing=false"),
        ("forward", 1, False, {}, "compile=true"),
        ("forward", 1, False, {"compile": True}, "batch_size=128"),
    ],
)
def test_the_advice_follows_the_profile(longest, operators, has_half, given, expected, monkeypatch):
    monkeypatch.setattr(Device, "has_half_units", lambda *_: has_half)
    settings = ts.Settings(**given)
    seconds = dict.fromkeys(["data", "forward", "backward", "reduce", "update", "hooks"], 0)
    profile = {"seconds": seconds | {longest: 1}, "step_seconds": 1, "layers": []}
    profile |= {"operators_per_step": operators, "replayed_steps": 0}
    profile |= {"is_compiled": settings.compile}
    trainer = types.SimpleNamespace(
        device=torch.device("cpu"), world_size=1, optimizers=[], settings=dict(settings)
    )
    assert advice(profile, settings, trainer).splitlines()[0] == expected
