import pytest
from torch import nn

import truestep as ts
from support.command import refusal, summary, truestep
from support.picture_folders import write_splits
from truestep.recipes.common.files import RunFiles
from truestep.recipes.config.given import Given
from truestep.recipes.runner.plan import make_plan
from truestep.recipes.thor import Thor

SMALL = ("image_size=8", "batch_size=8", "pad=1", "thor.refresh_steps=2", "thor.damping_decay=0.1")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_splits(tmp_path_factory.mktemp("colours"))


def test_learns_and_resumes_to_the_same_scores(data, tmp_path):
    command = ("train", "thor", *SMALL, "epochs=4", "--data", data, "--out")
    truestep(*command, tmp_path / "whole")
    truestep(*command, tmp_path / "stopped", "--max-steps", 5)
    truestep(*command, tmp_path / "stopped")
    assert summary(tmp_path / "whole")["eval"]["top_1_accuracy"] == 1
    assert summary(tmp_path / "stopped")["eval"] == summary(tmp_path / "whole")["eval"]
    assert "\tred\t" in truestep("predict", tmp_path / "whole", data / "val/red/0.png").out


def test_the_damping_decays_by_epochs_after_a_change_of_size(data, tmp_path, monkeypatch):
    dampings, read = [], ts.THOR._current_damping
    monkeypatch.setattr(
        ts.THOR, "_current_damping", lambda self: dampings.append(read(self)) or dampings[-1]
    )
    command = ("train", "thor", *SMALL, "epochs=2", "--data", data, "--out", tmp_path / "run")
    truestep(*command, "--max-steps", 1)
    truestep(*command, "batch_size=2")
    assert dampings[-1] == pytest.approx(0.003 * 0.1 ** (2 / 10), rel=0.1)


def test_the_preset_has_the_published_schedules(tmp_path):
    recipe = Thor(Thor.resolve(Given({"preset": "resnet50"})), RunFiles(tmp_path))
    optimizer = recipe.build_optimizer(nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)))
    rate = recipe.build_schedule(5004, 50 * 5004)
    assert rate(50039) == pytest.approx(0.0178456, abs=1e-7)
    assert optimizer.damping(50039) == pytest.approx(0.0261)
    assert optimizer.refresh_steps == 834
    assert [group["weight_decay"] for group in optimizer.param_groups] == [5e-4, 0]


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ([], 0.01),
        (["optimizer=adamw"], 0.001),
        (["optimizer=SGD"], 0.001),
        (["optimizer=sgd", "lr=0.01"], 0.01),
        (["preset=resnet50"], 0.045),
    ],
)
def test_only_thor_gets_the_recipes_rate(keys, rate):
    assert make_plan("thor", keys).settings.lr == rate


def test_a_released_run_keeps_its_blocks_and_the_rate_that_another_optimizer_got(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text(
        "{recipe: thor, format_version: 1, edition: 4, optimizer: sgd, lr: 0.01, "
        "thor: {block_size: 128}}"
    )
    settings = make_plan("thor", ["optimizer=sgd"], run_config=config).settings
    assert (settings.lr, settings.thor.block_size) == (0.01, 128)


def test_another_optimizer_is_told_that_thors_keys_are_idle():
    outcome = truestep("train", "thor", "optimizer=sgd", "thor.damping=0.1", "--dry-run")
    assert "optimizer=thor" in outcome.err


def test_thresholds_out_of_order_are_refused():
    assert "must not exceed" in refusal("train", "thor", "thor.freeze_below=0.5", "--dry-run")
