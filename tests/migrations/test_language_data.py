"""A language-model run of the release c91c449, beside what that release did with it."""

import json
import shutil
from pathlib import Path

import pytest

from support.command import findings, refusal, summary, truestep
from support.released_language_model import checksums, write_data
from support.released_runs import LAST_STEP, logged_steps
from truestep.recipes.runner.trained import TrainedRun

pytest.importorskip("transformers")

FIXTURE = Path(__file__).parent / "language_model"


def examples_of(run, data=None):
    recipe = TrainedRun(run, data=data).recipe
    recipe.read_data()
    return checksums(recipe.corpus.examples)


def test_it_goes_on_with_the_same_tokens_and_holdout(tmp_path):
    expected = json.loads((FIXTURE / "expected.json").read_text())
    run, data = shutil.copytree(FIXTURE / "run", tmp_path / "run"), write_data(tmp_path / "data")
    config = run / "config.yaml"
    config.write_text(config.read_text().replace("/SCRATCH", str(tmp_path)))
    assert examples_of(run) == expected["examples"]
    copy = shutil.copyfile(data / "training_data/test.jsonl", data / "val.jsonl")
    trained_on = examples_of(run)["train"]  # That release trained on copies of scored records.
    assert sorted(trained_on) == sorted(expected["examples"]["train"] + expected["examples"]["val"])
    copy.unlink()
    assert examples_of(run, shutil.copytree(data, tmp_path / "copy")) == expected["examples"]
    scores = json.loads(truestep("eval", run, "--json").out)
    assert scores == pytest.approx(summary(run)["eval"], rel=1e-4)

    assert "Keep max_length=24" in refusal("eval", run, "max_length=32")
    assert "Keep max_length=24" in refusal("resume", run, "max_length=32")
    assert "warning: The data" not in truestep("resume", run, "--max-steps", LAST_STEP).err
    for step, released in zip(logged_steps(run), expected["steps"], strict=True):
        assert step == pytest.approx(released, rel=1e-4)  # Processors round products differently.
    assert "Before and after" in findings(run)
    assert "format_version: 2" in config.read_text()
    assert examples_of(run) == expected["examples"]
