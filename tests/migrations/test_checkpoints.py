"""Checkpoints that older releases wrote, in `checkpoints/<commit>/`, open and resume."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import truestep as ts
from support import jobs, released_jobs, stateful_jobs
from support.command import truestep
from support.jobs import Job
from support.picture_folders import write_splits
from support.tiny import assert_identical, assert_near
from truestep.checkpoint import read_weights
from truestep.migrations.checkpoints import FORMAT, migrate_state
from truestep.recipes.config.yaml_file import read_yaml
from truestep.training.settings import Settings

pytestmark = pytest.mark.filterwarnings("ignore:Validating sparse")

FIXTURES = Path(__file__).parent / "checkpoints"
RELEASES = ["37e05b0", "c91c449"]
SHALLOW_DATA, FIRST_TENSOR = "left alone what is inside the data", "length of its first tensor"


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / "run")


def warnings_in(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


def saved_state_dict(release):
    return torch.load(FIXTURES / release / "ready-batches/state_dict.pt", weights_only=True)


@pytest.mark.parametrize(
    ("name", "notices"),
    [
        ("37e05b0/ready-batches", [SHALLOW_DATA, FIRST_TENSOR]),
        ("c91c449/begun-by-37e05b0", [SHALLOW_DATA]),
        ("c91c449/ready-batches", []),
    ],
)
def test_an_unchanged_program_is_told_once_and_only_of_old_rules(name, notices, tmp_path, caplog):
    folder = copy_of(name, tmp_path)
    for max_steps in (7, 10):
        trainer, data = released_jobs.ready_batches()
        trainer.train(2, data, max_steps=max_steps, callbacks=[ts.Checkpoint(folder, keep=1)])
    for warning, notice in zip(warnings_in(caplog), notices, strict=True):
        assert notice in warning
    unbroken = load_file(FIXTURES / name[:7] / "ready-batches/weights-10.safetensors")
    assert_near(read_weights(folder), unbroken)
    (kept,) = folder.glob("step-*")
    assert json.loads((kept / "manifest.json").read_text())["format"] == FORMAT


@pytest.mark.parametrize("release", RELEASES)
def test_a_state_dict_from_torch_save_resumes(release):
    trainer, data = released_jobs.ready_batches()
    trainer.load_state_dict(state := saved_state_dict(release))
    trainer.train(2, data)
    unbroken = load_file(FIXTURES / release / "ready-batches/weights-10.safetensors")
    assert_near(trainer.network.state_dict(), unbroken)
    assert "format" not in state


@pytest.mark.parametrize("release", RELEASES)
def test_reading_weights_writes_and_logs_nothing(release, tmp_path, caplog):
    def files():
        return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}

    folder = copy_of(f"{release}/ready-batches", tmp_path)
    before, saved = files(), saved_state_dict(release)["network"]
    assert_identical(read_weights(folder), dict(saved))
    network = released_jobs.Lookup()
    network.seen = torch.zeros_like(saved["seen"])
    assert not ts.load_weights(network, folder).problems()
    assert_identical(network.state_dict(), saved)
    assert files() == before
    assert not warnings_in(caplog)


@pytest.mark.parametrize("release", RELEASES)
def test_a_migrated_state_has_the_keys_and_settings_of_a_new_one(release):
    new = released_jobs.ready_batches()[0].state_dict()
    migrated = migrate_state(saved_state_dict(release))
    assert new.keys() <= migrated.keys()
    assert new["ledger"].keys() == migrated["ledger"].keys()
    assert migrated["settings"] | {"split_on_oom": "auto"} == new["settings"]


@pytest.mark.parametrize("release", RELEASES)
def test_an_option_that_the_user_has_changed_is_still_logged(release, caplog):
    trainer, _ = released_jobs.ready_batches(clip_grad=[ts.ClipNorm(2.0)], samples_per_step=6)
    trainer.load_state_dict(saved_state_dict(release))
    assert "clip_grad was ['ClipNorm(limit=0.5)'] and is now ['ClipNorm(limit=2.0)']" in caplog.text
    assert "samples_per_step was None and is now 6" in caplog.text


@pytest.mark.parametrize(
    ("text", "strategy"),
    [
        ("DataParallel(fuse=True, split_indices=(1, 2))", ts.DataParallel(split_indices=[1, 2])),
        (
            "TensorParallel(size=2, plan='auto', data='Sharded(block_parameters=60)')",
            ts.TensorParallel(2, data=ts.Sharded(block_parameters=60)),
        ),
    ],
)
def test_a_strategy_is_read_from_its_text(text, strategy):
    state = saved_state_dict("c91c449")
    state["settings"]["strategy"] = text
    settings = migrate_state(state)["settings"]
    assert not Settings({"strategy": strategy}).changed_since(settings)
    assert Settings({"strategy": ts.DataParallel()}).changed_since(settings)


def test_a_state_dict_of_a_newer_format_is_refused():
    trainer, _ = released_jobs.ready_batches()
    with pytest.raises(ts.CheckpointError, match="Upgrade truestep"):
        trainer.load_state_dict(trainer.state_dict() | {"format": FORMAT + 1})


def test_a_checkpoint_with_a_measured_count_resumes_with_its_seed(tmp_path):
    """It was saved after step 3, by a release whose seed was 0 whatever the script had set."""
    resumed = stateful_jobs.with_a_measured_count(copy_of("c91c449/measured-count", tmp_path))
    assert_near(resumed, stateful_jobs.with_a_measured_count(seed=0))
    assert not torch.allclose(resumed["4.bias"], stateful_jobs.with_a_measured_count()["4.bias"])


@pytest.mark.parametrize("name", ["one-process", "sharded", "local-sgd"])
def test_checkpoints_of_each_strategy_resume(name, tmp_path):
    """Each was saved after step 4 of this job, the last two on two ranks."""
    folder = copy_of(f"37e05b0/{name}", tmp_path)
    job = Job(optimizer="AdamW", epochs=1)
    resumed = jobs.train_one(dataclasses.replace(job, checkpoint={"directory": folder}))
    expected = jobs.train_one(job)
    assert resumed["seen"] == expected["seen"][8:]
    if name == "local-sgd":
        assert resumed["scores"][0]["loss"] == pytest.approx(
            expected["scores"][0]["loss"], abs=0.02
        )
    else:
        assert_near(resumed["weights"], expected["weights"])
        assert_near(resumed["ema"], expected["ema"])


def test_thor_goes_on_as_the_release_did_through_two_resumes(tmp_path):
    folder = copy_of("37e05b0/thor/checkpoints", tmp_path)
    released_jobs.thor(folder, 15)
    expected = load_file(FIXTURES / "37e05b0/thor/weights-25.safetensors")
    # Products round differently on another processor, and inversion magnifies that.
    torch.testing.assert_close(released_jobs.thor(folder, 25), expected, rtol=1e-3, atol=1e-5)


def test_its_first_command_leaves_a_released_thor_run_its_values(tmp_path):
    released = FIXTURES / "37e05b0/thor"
    (run := tmp_path / "run").mkdir()
    shutil.copy(released / "config.yaml", run)
    keys = ["image_size=8", "batch_size=8", "pad=1", "epochs=8", "--max-steps", "1"]
    truestep("train", "thor", *keys, "--data", write_splits(tmp_path / "pictures"), "--out", run)
    then, now = (read_yaml(folder / "config.yaml").values for folder in (released, run))
    assert (now["lr"], now["thor"]) == (then["lr"], then["thor"])
